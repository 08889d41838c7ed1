"""Installs the project as users do, outside the checkout."""

import re
import subprocess
import sys
import venv

import pyarrow.parquet
import pytest

from compaction import Client
from tests.support.agents import AGENTS, finished, said
from tests.support.engine import ScriptedEngine
from tests.support.models import ROOT
from tests.support.stack import Stack, serve_process

WORKER = """
import importlib.util, sys
from compaction import Client
heavy = ["torch", "transformers", "ray", "tokenizers", "aiohttp", "jinja2"]
assert not [name for name in heavy if importlib.util.find_spec(name)]
with Client(sys.argv[1]) as client:
    rollout = client.start_rollout(strategy="drop-history-reasoning")
    print(rollout.generate([{"role": "user", "content": "U"}]).content)
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)

    def run(self, program, *arguments, status=0):
        command = [self.folder / "venv/bin" / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(tmp_path, wheel, source):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    environment = Environment(tmp_path)
    wanted = f"compaction-service[local] @ {url}"
    environment.run("pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", wanted)
    printed = environment.run("compaction", "demo")

    assert printed.count("compaction boundary") >= 2
    ours, flattened = map(float, re.search(r"largest\W+(\S+)\W+(\S+)", printed).groups())
    assert ours < 1e-3 < flattened


@pytest.mark.parametrize("protobuf", ["protobuf", "protobuf==5.29.*"])
def test_the_base_install_is_a_working_sdk_and_linter(tmp_path, wheel, qwen, protobuf):
    environment = Environment(tmp_path)
    environment.run("pip", "install", wheel, protobuf)
    (tmp_path / "recipe.yaml").write_text("policy: {clear_thinking: true}")

    assert environment.run("python", "-c", WORKER, qwen.address) == "Fine.\n"
    assert "clear_thinking" in environment.run("compaction", "check", "recipe.yaml", status=1)
    assert "compaction-service[server]" in environment.run("compaction", "serve", status=2)


def test_the_oldest_allowed_libraries_serve_and_export(tmp_path, wheel, models, postgres):
    bounds = re.findall(r'"([\w-]+)(?:\[\w+])?>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    (tmp_path / "oldest.txt").write_text("".join(f"{name}=={at}\n" for name, at in bounds))
    environment, model = Environment(tmp_path), models("qwen3")
    environment.run("pip", "install", "-c", "oldest.txt", f"{wheel}[postgres,export]")
    assert f"aiohttp=={dict(bounds)['aiohttp']}" in environment.run("pip", "freeze")

    options = ["--model", model.folder, "--store", postgres.database(), "--port=0", "--http-port=0"]
    python = tmp_path / "venv/bin/python"
    with (
        ScriptedEngine(model) as engine,
        serve_process(*options, "--engine", engine.url, python=python) as server,
        Client(server.address) as client,
    ):
        for kind in AGENTS:
            agent = kind(client.start_rollout())
            engine.say(said("", "a.py"), said("<tool_call>\nno JSON\n</tool_call>"))
            assert [len(agent.step().calls) for _ in range(2)] == [1, 0]
            finished(Stack(model, engine, server.address, client, None), agent.rollout)
        environment.run("compaction", "export", "a.parquet", "--address", server.address)
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet")["reward"].to_pylist() == [1, 1]
