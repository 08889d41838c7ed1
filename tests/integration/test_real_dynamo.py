"""Dynamo's real frontend and vLLM worker, on the CPU."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager

from huggingface_hub import snapshot_download

from compaction import Client
from tests.integration.test_real_vllm import (
    BIN,
    ENVIRONMENT,
    ON_CPU,
    check_the_edges,
    check_the_main_job,
)
from tests.support.environments import environment
from tests.support.forcing import TOLERANCE, play, trace_error
from tests.support.models import SMOL
from tests.support.stack import free_port, serve_process
from tests.support.updates import interrupted, post

PACKAGES = ["ai-dynamo==1.6.1", "ai-dynamo-runtime==1.6.1", "redis==8.2.1", "zstandard==0.26.0"]
# Two imports that only its image and embedding workers use fail on our build of vLLM.
WORKER = """
import sys, types, vllm.v1.engine.utils as utils
utils.get_engine_zmq_addresses = None
qwen = "transformers.models.qwen2_vl.image_processing_qwen2_vl"
sys.modules[qwen] = types.SimpleNamespace(smart_resize=None)
from dynamo.vllm.main import main
main()
"""
# For each of these that is unset, it looks up an outside route.
HOSTS = ["DYN_TCP_RPC", "DYN_TCP_RESPONSE_STREAM", "DYN_EVENT_PLANE", "DYN_SYSTEM"]


@contextmanager
def dynamo(folder):
    """The URLs of the frontend and of the worker's own controls."""
    (packages,) = environment("dynamo", ["--no-deps", *PACKAGES]).parent.glob("lib/*/site-packages")
    model = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    env = ENVIRONMENT | {f"{name}_HOST": "127.0.0.1" for name in [*HOSTS, "VLLM_NIXL_SIDE_CHANNEL"]}
    env |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(folder), "DYN_EVENT_PLANE": "zmq"}
    env |= {"DYN_VLLM_ENABLE_INFERENCE_V1_GENERATE": "1", "DYN_LOG": "warn"}
    env |= {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}
    port, controls = free_port(), free_port()  # It reads the second as a signed 16-bit number.
    frontend = ["-m", "dynamo.frontend", "--http-host=127.0.0.1", f"--http-port={port}"]
    worker = ["-c", WORKER, f"--model={model}", "--served-model-name=smol", "--enable-rl", *ON_CPU]
    with ExitStack() as stack:
        for arguments, system_port in ((frontend, -1), (worker, controls)):
            process = subprocess.Popen(
                [BIN / "python", *arguments],
                env=env | {"DYN_SYSTEM_PORT": str(system_port)},
                stdout=2,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        yield f"dynamo+http://127.0.0.1:{port}", f"http://127.0.0.1:{controls}"


def test_the_main_job_and_an_abort_through_dynamo(tmp_path):
    options = ["--model", SMOL, "--store", tmp_path / "a", "--port", 0]
    with (
        dynamo(tmp_path / "discovery") as (url, controls),
        serve_process(*options, "--engine", url) as ours,
        Client(ours.address) as client,
    ):
        check_the_main_job(client)
        check_the_edges(client)
        for trace in play(client, temperature=0.7):
            assert trace_error(trace, lambda scores: scores / 0.7) < TOLERANCE < trace_error(trace)

        def update():
            with client.updating_weights(1):
                post(f"{controls}/engine/pause_generation", {"mode": "abort"})
                post(f"{controls}/engine/resume_generation", {})

        client.set_weight_version(0)
        trace = interrupted(client, controls, update)
        assert [named.version for named in trace.spans[0].weight_versions] == ["1"], "it began anew"
        assert trace_error(trace) < TOLERANCE
