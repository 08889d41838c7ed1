"""Installs the chart into a real API server, and runs the pods that come of it as processes."""

import json
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml
from huggingface_hub import constants

from compaction import Client, UnauthenticatedError
from compaction.engines.vllm_process import _FLAGS
from tests.integration import test_real_vllm as real_vllm
from tests.support.engine import Say, ScriptedEngine
from tests.support.kubernetes import CHART, control_plane
from tests.support.models import ROOT
from tests.support.pods import Node
from tests.support.postgres import PASSWORD
from tests.support.stack import free_port, user, wait_until
from tests.support.tls import certificate

# Saves each pod its download.
CACHED = {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
CHECKOUT = {"programs": Path(sys.executable).parent, "PYTHONPATH": str(ROOT), **CACHED}


@pytest.fixture(scope="module")
def namespaces(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as make:
        yield make


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The programs that the Dockerfile's first stage installs, from only the files it copies."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("opt")
    stage = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "").split("\nFROM ")[1]
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    for *names, into in map(str.split, re.findall(r"^COPY (.*)", stage, re.M)):
        for name in names:
            assert name in admitted
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / into)
    (install,) = re.findall(r"^RUN (.*)", stage, re.M)
    install = install.replace("/opt/compaction", str(target)).replace("python", sys.executable, 1)
    script = f"unset PYTHONPATH; EXTRAS=postgres; {install}"
    subprocess.run(["sh", "-c", script], cwd=source, check=True, stdout=2)
    return target / "bin"


@pytest.fixture
def cluster(namespaces):
    return namespaces()


@pytest.fixture
def node(cluster, tmp_path):
    with ExitStack() as stack:
        yield Node(cluster, tmp_path, stack)


@pytest.fixture
def engine(models):
    with ScriptedEngine(models("qwen3")) as engine:
        yield engine


@pytest.fixture
def values(engine, tmp_path):
    """The scripted engine, and its model on a volume."""
    shutil.copytree(engine.model.folder, tmp_path / "claims/models/qwen")
    return {
        "model": "/models/qwen",
        "engines": [engine.url],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    }


def connect(node, **options):
    address = node.resolve(node.namespace.all("configmaps")["compaction"]["data"]["address"])
    token = options.pop("token") if "token" in options else node.secret("compaction-token")["token"]
    return node.stack.enter_context(Client(address, token=token, retry_seconds=30, **options))


def play(client, **options):
    rollout = client.start_rollout(**options)
    reply = rollout.generate([user("Name a fruit.")])
    rollout.finish(1.0)
    (trace,) = client.get_traces(rollout.rollout_id)
    assert list(trace.token_ids[trace.loss_mask == 1]) == list(reply.token_ids)
    return rollout, trace


def test_the_default_values_serve_a_model_behind_a_token(cluster, node):
    cluster.helm("lint", "--strict", CHART)
    notes = cluster.install()
    pod = node.run("compaction-0", **CHECKOUT).started()

    assert f'Client("compaction.{cluster.name}.svc:50051")' in notes
    assert node.secret("compaction-token")["token"] not in notes
    rollout, _ = play(connect(node), sampling={"max_tokens": 4})
    assert rollout.openai_base_url == f"http://{pod.ip}:8080/v1"
    with pytest.raises(UnauthenticatedError):
        connect(node, token="").start_rollout()
    metrics = httpx.get(f"http://{pod.ip}:{pod.ports['metrics']}/metrics").text
    assert 'compaction_calls_total{purpose="action"} 1.0' in metrics


def test_a_replaced_pod_drains_and_its_successor_has_the_traces(
    cluster, node, image, engine, values, threads
):
    cluster.install(**values)
    pod = node.run("compaction-0", image).started()
    client = connect(node)
    held = engine.say(Say("Pear.<|im_end|>", hold=threading.Event()))
    rollout = client.start_rollout()
    reply = threads.submit(rollout.generate, [user("Name a fruit.")])
    assert held.started.wait(30)

    pod.process.terminate()
    wait_until(lambda: not pod.passes("readiness"))
    held.hold.set()
    assert reply.result().content == "Pear."
    assert pod.process.wait(30) == 0
    assert pod.spec["terminationGracePeriodSeconds"] > 60 + 5

    node.run("compaction-0", image).started()
    rollout.finish(1.0)
    assert [trace.reward for trace in client.list_traces()] == [1.0]
    assert len(engine.log) == 1


def test_replicas_share_postgresql_and_stand_in_for_each_other(
    cluster, node, image, values, postgres
):
    cluster.secret("db", uri=postgres.database())
    cluster.install(**values, replicaCount=2, postgres={"existingSecret": "db"})
    pods = [node.run(f"compaction-{ordinal}", image) for ordinal in range(2)]
    for pod in pods:
        pod.started()
    client = connect(node)
    rollouts = [client.start_rollout(f"r{number}") for number in range(8)]
    for rollout in rollouts:
        rollout.generate([user("Name a fruit.")])
    assert {httpx.URL(one.openai_base_url).host for one in rollouts} == {pod.ip for pod in pods}

    pods[0].process.kill()
    for rollout in rollouts:
        rollout.generate([user("Another.")])
        rollout.finish(1.0)
    assert [len(trace.spans) for trace in client.list_traces()] == [2] * 8
    assert not cluster.all("persistentvolumeclaims")
    assert PASSWORD not in cluster.helm("get", "all", "compaction")


@pytest.mark.parametrize("tls", [False, True])
def test_a_late_or_paused_engine_fails_no_probe(cluster, node, image, values, models, threads, tls):
    port, (public, key) = free_port(), certificate(node.folder)
    cluster.secret("tls", **{file.name: file.read_text() for file in (public, key)})
    values |= {"engines": [f"http://127.0.0.1:{port}"], "tls": {"existingSecret": "tls" * tls}}
    cluster.install(**values)
    pod = node.run("compaction-0", image)
    with pytest.raises(subprocess.TimeoutExpired):
        pod.process.wait(3)
    assert not pod.passes("startup")
    startup = pod.container["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] > 3600

    with ScriptedEngine(models("qwen3"), port=port) as engine:
        pod.started()
        engine.paused = "hang"
        played = threads.submit(play, connect(node, tls=tls and public))
        metrics = f"http://{pod.ip}:9090/metrics"
        wait_until(lambda: "compaction_calls_in_flight 1.0" in httpx.get(metrics).text)
        assert pod.passes("liveness")
        assert pod.passes("readiness")
        engine.paused = None
        assert played.result()[0].openai_base_url.startswith("https" if tls else "http:")


def test_settings_and_secrets_reach_the_service_unchanged(cluster, node, image, engine, values):
    engine.key, token = "the-engines-key", "a-token-of-my-own-choice"
    cluster.secret("mine", bearer=token, vllm=engine.key)
    template = "{{- 'É \"<&>\\t\\n---\\n' }}\n---\n" + engine.model.source + "\n\n"
    config = {
        "strategy": {"trigger": {"tokens": 20_000}, "steps": [{"drop_turns": {"keep": 0}}]},
        "sampling": {"temperature": 0.7, "min_p": 1e-7, "stop": ["=", "no"]},
        "limits": {"cache_bytes": 2**33},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    cluster.install(
        **values,
        config=config,
        chatTemplate=template,
        ports={"grpc": 6000},
        token={"existingSecret": "mine", "key": "bearer"},
        engineKey={"existingSecret": "mine", "key": "vllm"},
        persistence={"existingClaim": "mine"},
    )
    node.run("compaction-0", image).started()
    rollout, _ = play(connect(node, token=token))

    assert cluster.all("configmaps")["compaction"]["data"]["chat_template.jinja"] == template
    assert engine.prompt().startswith('É "<&>\t\n---\n')
    assert json.loads(rollout.settings.chat_template_kwargs_json) == {"enable_thinking": False}
    assert rollout.settings.strategy.trigger.tokens == 20_000
    assert rollout.settings.strategy.steps[0].drop_turns.HasField("keep")
    assert config["sampling"].items() <= engine.log[-1].settings.items()
    assert (node.folder / "claims/mine/compaction.db").exists()
    assert not cluster.all("persistentvolumeclaims")
    assert not [name for name in cluster.all("secrets") if name.startswith("compaction")]


def test_the_charts_own_vllm_serves_processed_logprobs_behind_its_key(cluster, node, image):
    cluster.install(vllm={"enabled": True, "args": real_vllm.ON_CPU})
    ours = ("GLOO_", "OMP_", "TORCHDYNAMO_", "VLLM_CPU_", "VLLM_LOOPBACK_")
    on_cpu = {k: v for k, v in real_vllm.ENVIRONMENT.items() if k.startswith(ours)}
    vllm = node.run("compaction-vllm-0", real_vllm.BIN, **on_cpu, **CACHED)
    service = node.run("compaction-0", image, **CACHED)
    vllm.started(600)
    service.started()

    _, trace = play(connect(node), sampling={"temperature": 0.7, "max_tokens": 4})
    assert trace.spans[0].logprob_mode == "processed"
    assert vllm.passes("liveness")
    assert httpx.post(f"http://{vllm.ip}:8000/inference/v1/generate").status_code == 401
    assert set(_FLAGS) <= set(vllm.container["args"])


def test_upgrades_and_a_new_install_keep_the_secrets_and_the_volume(cluster, node):
    def state():
        claim = cluster.all("persistentvolumeclaims")["compaction"]["metadata"]["uid"]
        return claim, node.secret("compaction-token"), node.secret("compaction-engine-key")

    def templates():
        return {name: one["spec"]["template"] for name, one in cluster.all("statefulsets").items()}

    cluster.install(vllm={"enabled": True})
    kept, first = state(), templates()
    cluster.install(vllm={"enabled": True})
    assert (state(), templates()) == (kept, first)

    cluster.install(vllm={"enabled": True}, config={"strategy": "recommended"})
    assert [name for name, one in templates().items() if one != first[name]] == ["compaction"]
    cluster.install(vllm={"enabled": True}, replicaCount=2, postgres={"existingSecret": "db"})
    cluster.helm("uninstall", "compaction")
    cluster.install(vllm={"enabled": True})
    assert state() == kept


def test_budgets_policies_and_the_monitor_select_the_right_pods(cluster):
    define_service_monitors(cluster.api)
    prometheus = {"namespaceSelector": {"matchLabels": {"team": "metrics"}}}
    release = "a" * 36  # The longest that needs no fullnameOverride.
    cluster.install(
        release,
        replicaCount=2,
        postgres={"existingSecret": "db"},
        vllm={"enabled": True, "replicaCount": 2},
        networkPolicy={"enabled": True, "clients": [], "monitoring": [prometheus]},
        serviceMonitor={"enabled": True, "labels": {"release": "prometheus"}},
        service={"type": "LoadBalancer"},
    )
    name = f"{release}-compaction"
    wait_until(lambda: len(cluster.all("pods")) == 4)
    replicas, engines = ({f"{stem}-0", f"{stem}-1"} for stem in (name, f"{name}-vllm"))

    def pods(holder, key):
        return cluster.selected(holder[key]["matchLabels"])

    budgets = [one["spec"] for one in cluster.all("poddisruptionbudgets").values()]
    assert [pods(budget, "selector") for budget in budgets] == [replicas, engines]
    ours, theirs = (cluster.all("networkpolicies")[one]["spec"] for one in (name, f"{name}-vllm"))
    assert (pods(ours, "podSelector"), pods(theirs, "podSelector")) == (replicas, engines)
    metrics = [{"port": "metrics", "protocol": "TCP"}]
    assert ours["ingress"] == [{"from": [prometheus], "ports": metrics}]
    assert [pods(rule["from"][0], "podSelector") for rule in theirs["ingress"]] == [replicas]

    wanted = cluster.all("servicemonitors")[name]["spec"]["selector"]["matchLabels"].items()
    for service in cluster.all("services").values():
        scraped = wanted <= service["metadata"]["labels"].items()
        assert scraped == ("metrics" in [port["name"] for port in service["spec"]["ports"]])
        assert scraped == (service["metadata"]["name"] == f"{name}-pods")
    config = yaml.safe_load(cluster.all("configmaps")[name]["data"]["config.yaml"])
    assert {httpx.URL(url).host.split(".")[0] for url in config["engines"]} == engines


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"replicaCount": 2}, "Several replicas cannot share SQLite"),
        ({"replicas": 2}, "replicas"),
        ({"ports": {"grpc": 99999}}, "grpc"),
        ({"ports": {"http": 9090}}, "must differ"),
        ({"model": ""}, "model"),
        ({"config": {"token": "in-plain-sight-of-everyone"}}, "token"),
        ({"config": {"store": "postgresql://user:password@db"}}, "store"),
        ({"engines": ["http://user:password@vllm:8000"]}, "engines"),
        ({"postgres": {"existingSecret": "postgresql://db"}}, "existingSecret"),
        ({"serviceMonitor": {"enabled": True}, "networkPolicy": {"enabled": True}}, "Prometheus"),
        ({"release": "a" * 37}, "fullnameOverride"),
    ],
)
def test_bad_values_are_refused_before_anything_is_made(cluster, given, said):
    assert said in cluster.install(status=1, **given)
    assert not cluster.all("secrets")


def define_service_monitors(api):
    """The name only: the operator's own schema is not ours to copy."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    body = {"metadata": {"name": "servicemonitors.monitoring.coreos.com"}, "spec": spec}
    api.post("apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=body).raise_for_status()
    wait_until(lambda: "servicemonitors" in api.get("apis/monitoring.coreos.com/v1").text)
