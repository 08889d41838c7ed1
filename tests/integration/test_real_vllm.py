"""The whole job on a real vLLM server, on the CPU."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import psutil
import pytest
from tokenizers import Tokenizer
from transformers import TopKLogitsWarper

from compaction import Client, ContextOverflowError, LogprobModeError
from compaction.engines.local import teacher_force
from tests.support.forcing import TOLERANCE, flattened_error, play, trace_error
from tests.support.models import ROOT, SMOL, tokenizer_file
from tests.support.stack import free_port, serve_process, user, wait_until
from tests.support.updates import PROMPT, check_versions, interrupted, load, post, two_models

BIN = ROOT / ".cache/vllm/bin"
ENVIRONMENT = os.environ | {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_SERVER_DEV_MODE": "1",
}
ON_CPU = ["--dtype=float32", "--max-model-len=512", "--kv-cache-memory-bytes=1G", "--enforce-eager"]


def check_the_main_job(client):
    traces = play(client)
    assert [t.boundary and t.boundary.kind for t in traces] == [None, "compaction", "compaction"]
    ours = max(map(trace_error, traces))
    flat = flattened_error(traces, Tokenizer.from_file(tokenizer_file(SMOL)))
    print(f"Largest logprob error: {ours:.1e} in our traces, {flat:.1e} flattened")
    assert ours < TOLERANCE < flat / 50
    return traces


def check_the_edges(client):
    """What the scripted engine assumes of stop tokens, stop strings and a full window."""
    greedy = {"top_k": 1, "max_tokens": 20}
    with suppress(LogprobModeError):
        client.start_rollout(sampling=greedy | {"raw_logprobs": True})
        greedy["raw_logprobs"] = True
    question = [user("What is the capital of France?")]
    whole = client.start_rollout(sampling=greedy).generate(question)
    assert (whole.finish_reason, whole.text) == ("stop", f"{whole.content}<|im_end|>")
    cut = client.start_rollout(sampling=greedy | {"stop": "ranc"}).generate(question)
    assert (cut.text, cut.content) == ("The capital of France", "The capital of F")

    rollout = client.start_rollout()
    assert rollout.generate(token_ids=[100] * 511).usage.sampled_tokens == 1
    with pytest.raises(ContextOverflowError, match="window of 512"):
        rollout.generate()


def check_an_update_that_the_engine_names(client, folder):
    (url,) = (url.rstrip("/") for url in client.list_engines())
    old, new = two_models(folder)

    def unsalted_error(model):
        settings = {"max_tokens": 8, "logprobs": 0, "seed": 0}
        request = {"token_ids": PROMPT, "sampling_params": settings}
        (choice,) = post(f"{url}/inference/v1/generate", request)["choices"]
        forced = teacher_force(model, PROMPT + choice["token_ids"])[len(PROMPT) :]
        pairs = zip(forced, choice["logprobs"]["content"], strict=True)
        return max(abs(wanted - entry["logprob"]) for wanted, entry in pairs)

    def update():
        load(url, folder)
        post(f"{url}/update_weight_version", {"new_version": "1"})
        post(f"{url}/resume")

    assert unsalted_error(old) < TOLERANCE
    check_versions(interrupted(client, url, update), {"default": old, "1": new})
    print(f"Without a salt, from the old weights' cache: {(stale := unsalted_error(new)):.1e}")
    assert stale > TOLERANCE


def check_an_update_that_the_trainer_names(client, url, folder):
    old, new = two_models(folder)

    def update():
        with client.updating_weights(8):
            load(url, folder)
            post(f"{url}/resume")

    client.set_weight_version(7)
    check_versions(interrupted(client, url, update), {"7": old, "8": new})


@contextmanager
def stock_vllm():
    """With none of our flags: raw logprobs, and /v1/completions only."""
    port = free_port()
    address = ["--host=127.0.0.1", f"--port={port}"]
    defaults = '--override-generation-config={"temperature": 0.3, "top_k": 2, "top_p": 0.5}'
    command = [BIN / "vllm", "serve", SMOL, *address, *ON_CPU, defaults]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=2, start_new_session=True) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_stock_server_through_the_completions_route(tmp_path):
    with (
        stock_vllm() as url,
        serve_process(
            "--model", SMOL, "--engine", url, "--store", tmp_path / "a", "--port", 0
        ) as ours,
        Client(ours.address) as client,
    ):
        traces = check_the_main_job(client)
        check_the_edges(client)
        with pytest.raises(LogprobModeError, match="--logprobs-mode processed_logprobs"):
            client.start_rollout(sampling={"temperature": 0.7})
        assert max(map(trace_error, play(client, temperature=0.7, raw_logprobs=True))) < TOLERANCE

        # Had the server's own top_k of 2 applied, every token would be one of the two likeliest.
        top_two = TopKLogitsWarper(2)
        assert max(trace_error(t, lambda s: top_two(None, s)) for t in traces) == float("inf")
        with urlopen(f"{url}/metrics") as metrics:
            assert b'handler="/v1/completions"' in metrics.read()
        check_an_update_that_the_trainer_names(client, url, tmp_path / "weights")


def test_a_supervised_server_through_the_generate_route(tmp_path):
    options = ["--model", SMOL, "--engine", "vllm", "--store", tmp_path / "a", "--port", 0]
    with (
        serve_process(*options, "--", *ON_CPU, env=ENVIRONMENT) as ours,
        Client(ours.address) as client,
    ):
        traces = check_the_main_job(client)
        assert traces[0].spans[0].weight_versions[0].version == "default"
        check_the_edges(client)
        for trace in play(client, temperature=0.7):
            assert trace_error(trace, lambda scores: scores / 0.7) < TOLERANCE < trace_error(trace)
        for trace in play(client, temperature=0):
            assert trace_error(trace, lambda s: TopKLogitsWarper(1)(None, s)) < TOLERANCE

        rollout = client.start_rollout(sampling={"max_tokens": 5})
        rollout.generate([user("Hello.")])
        check_an_update_that_the_engine_names(client, tmp_path / "weights")
        client.set_weight_version(1)
        (vllm,) = psutil.Process(ours.pid).children()
        first = [vllm, *vllm.children(recursive=True)]
        vllm.kill()
        rollout.generate([user("Are you back?")])
        (trace,) = client.get_traces(rollout.rollout_id)
        assert trace_error(trace) < TOLERANCE
        assert trace.spans[1].weight_versions[0].version == "default", "it has its first weights"

        second = psutil.Process(ours.pid).children(recursive=True)
        ours.kill()
        wait_until(lambda: not any(map(alive, first + second)), 60)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
