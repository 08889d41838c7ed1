"""The docs' examples run as they are written, and their tables agree with the code.

A new example runs with no change here. A page that needs more than a `client` gets a test that
provides it, and an example that cannot run goes in NOT_RUN.
"""

import json
import os
import re
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from compaction import HistoryFlagError
from compaction import v1 as pb
from compaction.service.startup import check_config
from compaction.settings import to_config
from compaction.training import make_batch
from tests.support.docs import PAGES, fences
from tests.support.engine import ScriptedEngine
from tests.support.models import ROOT
from tests.support.reader import Reader
from tests.support.stack import free_port, user

# By a part of their text, the blocks and commands that are only parsed here, and why.
NOT_RUN = {
    "../README.md": {
        "make ": "it runs these tests; integration/test_install.py runs the demo",
        "serve --model HuggingFaceTB": "real weights: test_local_engine.py serves them",
    },
    "api.md": {"grpcurl": "integration/test_grpcurl.py runs it"},
    "deploy.md": {
        "docker ": "needs a container engine; integration/test_chart.py runs the image's install",
        "openssl rand": "only makes a token for docker",
        "helm install": "needs a cluster; integration/test_chart.py installs the chart",
    },
    "grpo.md": {"examples/grpo.py": "takes minutes; integration/test_grpo.py runs four steps"},
    "harnesses.md": {"gym ": "integration/test_nemo_gym.py runs the like"},
    "images.md": {
        "png_bytes": "integration/test_real_images.py runs it",
        "image_inputs": "integration/test_real_images.py runs it",
        "image_options": "needs a model that sees; test_images.py serves one with this option",
    },
    "ray.md": {"ray.init()": "integration/test_ray.py runs it"},
    "serving.md": {
        "embedded.serve": "real weights: test_local_engine.py runs it",
        "serve --model HuggingFaceTB": "real weights: test_local_engine.py serves them",
        "--engine vllm": "integration/test_real_vllm.py runs the like",
    },
    "strategies.md": {"entry-points": "test_custom_steps.py installs it"},
    "verify.md": {
        "--engine": "needs real logprobs; integration/test_verify_logprobs.py runs the like",
        "--model": "likewise",
    },
    "trainers/molt.md": {
        "CompactionRunner": "integration/test_molt.py runs it",
        "molt.cli.train_rl_ray": "needs GPUs",
    },
    "trainers/nemo-rl.md": {
        "add_token_route": "needs GPUs; integration/test_nemo_rl.py serves the route",
        "def train(": "integration/check_nemo_rl.py runs it",
        "run_grpo.py": "needs GPUs; integration/check_nemo_rl.py takes its overrides",
        "pytest ": "needs a checkout of NeMo-RL",
    },
    "trainers/verl.md": {
        "_target_": "integration/test_verl.py gives it to verl",
        "verl.trainer.main_ppo": "needs GPUs; integration/test_verl.py takes its overrides",
    },
}
EXPERTS = (3, 2)
unclaimed = [page for page in PAGES if fences(page)]


def follows(page):
    unclaimed.remove(page)
    return pytest.mark.parametrize("reader", [page], indirect=True)


@pytest.fixture
def reader(request, start, tmp_path, monkeypatch):
    """In an empty folder, on a server with the rollouts r1 and r2 in one group of the run exp."""
    monkeypatch.chdir(tmp_path)
    stack = start(engine={"experts": EXPERTS}, http_port=0)
    for number in (1, 2):
        play(stack.client, f"r{number}", reward=number + 1, group_id="g", group_size=2)
    return Reader(request.param, stack, NOT_RUN.get(request.param, {}))


def play(client, rollout_id=None, reward=0, **options):
    rollout = client.start_rollout(rollout_id, run="exp", **options)
    rollout.generate([user("U")])
    rollout.finish(reward)
    return client.get_traces(rollout.rollout_id)[0]


@follows("../README.md")
def test_the_readme(reader):
    reader.follow()
    assert re.findall(r"^1\.0 (None|Boundary)", reader.printed, re.M) == ["None", "Boundary"]


@follows("check.md")
def test_checking_recipes(reader):
    Path("recipes").mkdir()
    flag = "policy:\n  chat_template_kwargs:\n    truncate_history_thinking: true"
    Path("recipes/base.yaml").write_text("\n" * 11 + flag)
    Path("recipes/grpo.yaml").write_text("defaults: base.yaml")
    Path("launch.sh").write_text("python train.py")
    with pytest.raises(HistoryFlagError):  # From the page's last example.
        reader.follow()


@follows("deploy.md")
def test_the_charts_values_pass_its_schema(reader):
    chart, checked = ROOT / "deploy/helm/compaction", []

    def check(text):
        values = yaml.safe_load((chart / "values.yaml").read_text())
        for key, value in yaml.safe_load(text).items():
            values[key] = values[key] | value if isinstance(value, dict) else value
        jsonschema.validate(values, json.loads((chart / "values.schema.json").read_text()))
        checked.append(check_config(to_config(values["config"] | {"model": values["model"]})))

    def helm(arguments, _):
        for setting in (word for word in arguments if "=" in word):
            check(re.sub(r"^(\w+)\.(.*)", r"\1:\n \2", setting).replace("=", ": "))

    reader.languages["yaml"], reader.programs["helm"] = check, helm
    reader.follow()
    assert len(checked) > 1


@follows("engines.md")
def test_changing_engines_and_reading_routed_experts(reader):
    model = reader.stack.model
    with ScriptedEngine(model, experts=EXPERTS) as a, ScriptedEngine(model, experts=EXPERTS) as b:
        reader.hosts = {"http://10.0.0.7:8000": a.url, "http://10.0.0.8:8000": b.url}
        trace = reader.follow()["trace"]
        assert reader.stack.client.list_engines() == sorted([f"{a.url}/", f"{b.url}/"])
    assert trace.routed_experts.shape == (len(trace.token_ids) - 1, *EXPERTS)


@follows("export.md")
def test_exporting_loading_and_pruning(reader, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert list(reader.follow()["traces"]["reward"]) == [2, 3]
    assert list(reader.stack.client.list_rollouts()) == []


@follows("harnesses.md")
def test_a_harness_with_only_its_environment(reader, tmp_path, monkeypatch):
    ask = f"openai.OpenAI().chat.completions.create(model='m', messages={[user('Hi.')]})"
    (harness := tmp_path / "my-harness").write_text(f"#!{sys.executable}\nimport openai\n{ask}")
    harness.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), os.pathsep)
    rollout = reader.follow()["rollout"]
    assert [len(trace.spans) for trace in reader.stack.traces(rollout)] == [1]


@follows("migration.md")
def test_migrating(reader):
    assert reader.follow()["rollout"].settings.strategy.trigger.user_message


@follows("show.md")
def test_showing(reader):
    reader.follow()
    assert "⟦Fine.<|im_end|>⟧" in reader.printed
    assert Path("r1.html").exists()


@follows("stores.md")
def test_a_client_of_several_replicas_finds_the_one_that_is_up(reader):
    reader.hosts = {f"{name}.example:50051": f"127.0.0.1:{free_port()}" for name in "ab"}
    with reader.follow()["client"] as client:
        assert client is not reader.stack.client
        assert [client.get_rollout(name).reward for name in ("r1", "r2")] == [2, 3]


@follows("strategies.md")
def test_serving_and_pricing_strategies(reader):
    Path("chats.jsonl").write_text(json.dumps([user("U"), {"role": "assistant", "content": "A"}]))
    Path("mine.yaml").write_text((ROOT / "examples/strategy.yaml").read_text())
    reader.follow()
    assert re.findall(r"Episodes: (\d)", reader.printed) == ["2", "1"]


@follows("training.md")
def test_training(reader):
    batch = reader.follow()["batch"]
    assert sorted({*batch.advantages[batch.loss_mask == 1]}) == [-0.5, 0.5]


@follows("verify.md")
def test_verifying_and_diagnosing(reader):
    (group,) = reader.stack.client.list_groups()
    batch, rows = make_batch([group]), [trace.logprobs for trace in group.traces]
    found = reader.follow(group=group, batch=batch, rows=rows, logprobs=batch.logprobs)["found"]
    assert found.max_error == 0
    assert "Passed." in reader.printed


@follows("weights.md")
def test_updating_weights_and_bounding_staleness(reader, caplog):
    client, engine, sampled, sent = reader.stack.client, reader.stack.engine, [], []

    def post(url):
        engine.paused = {"pause?mode=abort": "hang", "resume": None}[url.rpartition("/")[2]]

    names = reader.follow(
        steps=3,
        engine=engine.url,
        train=lambda _: sampled.append(play(client).oldest_version),
        post=post,
        send_weights=lambda _: sent.append(engine.paused),
        span=play(client).spans[0],
    )
    assert (sampled, sent) == ([0, 1, 2], ["hang"] * 3)
    assert names["group"].oldest_version == 2
    assert caplog.text.count("version 0 is below 1") == 3
    assert play(client).oldest_version == 50


@pytest.mark.parametrize("reader", unclaimed, indirect=True)
def test_the_examples_of_every_other_page_run(reader):
    reader.follow()


@pytest.mark.parametrize(
    ("page", "kind"), [("serving", pb.ServerConfig), ("operations", pb.Limits)]
)
def test_every_setting_is_documented(page, kind):
    text = (ROOT / f"docs/{page}.md").read_text()
    names = [name.removesuffix("_json") for name in kind.DESCRIPTOR.fields_by_name]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`(\w+/\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert {(ROOT / "compaction" / name).exists() for name in names} == {True}


def test_links_lead_somewhere():
    for page in (ROOT / "docs" / name for name in PAGES):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]
                assert anchor in anchors, (page.name, path, anchor)


def test_the_variables_that_the_docs_name_exist():
    known = {
        name.removesuffix("_json").upper() for name in pb.ServerConfig.DESCRIPTOR.fields_by_name
    }
    text = "".join((ROOT / "docs" / page).read_text() for page in PAGES)
    # The SDK reads the one, and the example for NeMo Gym the other.
    assert set(re.findall(r"COMPACTION_([A-Z_]+)", text)) - known == {"TLS", "CHECKOUT"}
