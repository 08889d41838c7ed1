"""Runs a trainer's own code in its own environment, with Ray and vLLM kept on loopback."""

import json
import os
import signal
import subprocess
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.docs import blocks
from tests.support.environments import CACHE
from tests.support.models import ROOT

JOBS = ROOT / "tests/integration/trainers"
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SDK = _PROJECT["dependencies"]
SERVER = [*SDK, *_PROJECT["optional-dependencies"]["server"]]


def vllm_packages():
    (folder,) = CACHE.glob("vllm/lib/*/site-packages")
    return folder


def recipe(page, language):
    return blocks(f"trainers/{page}", language)


def overrides(page):
    """The settings in the page's first command."""
    return [word for word in recipe(page, "sh")[0].split() if "=" in word]


@contextmanager
def job(python, name, folder, *arguments, env=os.environ, path=(), pass_fds=()):
    # Without this file Ray asks cloud metadata addresses where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    private = {
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "HOME": str(folder),
        "RAY_ADDRESS": "local",  # Never a cluster that is already running here.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, JOBS, *path])),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "disabled",
        "OMP_NUM_THREADS": "1",
    }
    command = [python, JOBS / name, *map(str, arguments)]
    options = {"cwd": folder, "env": {**env, **private}, "stdout": 2, "start_new_session": True}
    with subprocess.Popen(command, pass_fds=pass_fds, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def outcome(python, name, folder, *arguments, **options):
    """What the job left in outcome.json."""
    with job(python, name, folder, *arguments, **options) as process:
        assert process.wait() == 0
    return json.loads((folder / "outcome.json").read_text())
