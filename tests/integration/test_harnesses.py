"""Harnesses from PyPI, unmodified, each through an episode of 20 turns."""

import json
import os

import pytest

from tests.support.agents import finished, said, shape
from tests.support.environments import environment
from tests.support.models import ROOT
from tests.support.trainers import job

TURNS = 20
STRATEGY = {
    "trigger": {"every_calls": 8},
    "steps": [{"drop_reasoning": {"keep": 1}}, {"clear_tool_results": {"keep": 2}}],
}
# LiteLLM downloads each of these unless it is told not to.
LISTS = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in LISTS.split()} | {"DO_NOT_TRACK": "1"}

pytestmark = [pytest.mark.timeout(900), pytest.mark.parametrize("strategy", [None, STRATEGY])]


@pytest.fixture(scope="module")
def tools():
    pins = ["mini-swe-agent==2.4.6", "openai-agents==0.30.0", "litellm==1.116.0"]
    return environment("harnesses", ["--no-compile", *pins])


def play(served, strategy, python, script, folder, *arguments):
    rollout = served.client.start_rollout(strategy=strategy)
    env = {"PATH": os.environ["PATH"]} | OFFLINE
    env |= {"OPENAI_BASE_URL": rollout.openai_base_url, "OPENAI_API_KEY": rollout.api_key}
    env |= {"ANTHROPIC_BASE_URL": rollout.anthropic_base_url, "ANTHROPIC_API_KEY": rollout.api_key}
    env |= {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors"}
    with job(python, script, folder, *arguments, env=env) as harness:
        assert harness.wait() == 0
    compacted = [(None, 8), ("compaction", 8), ("compaction", 4)]
    assert shape(finished(served, rollout)) == (compacted if strategy else [(None, TURNS)])
    last = served.engine.prompt()
    assert "page-18" in last.rpartition("<tool_response>")[2]
    assert ("Thought 3." in last) == (strategy is None)


def bash(command, turn):
    call = json.dumps({"name": "bash", "arguments": {"command": command}})
    return said(
        f"{'Next. ' * (turn % 2)}<tool_call>\n{call}\n</tool_call>", thought=f"Thought {turn}."
    )


@pytest.mark.parametrize("model", ["openai/policy", "anthropic/policy"])
def test_mini_swe_agent(served, tools, tmp_path, strategy, model):
    commands = [f"echo 'é \"page-{turn}\"'; seq 20" for turn in range(TURNS - 1)]
    commands.append("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    served.engine.say(*(bash(command, turn) for turn, command in enumerate(commands)))
    options = [
        "--model",
        model,
        "--task",
        "Count.",
        "--yolo",
        "--exit-immediately",
        "-o",
        "out.json",
    ]
    play(served, strategy, tools / "python", tools / "mini", tmp_path, *options)
    assert json.loads((tmp_path / "out.json").read_text())["info"]["exit_status"] == "Submitted"


@pytest.mark.parametrize("options", [[], ["--stream"]])
def test_the_openai_agents_sdk(served, tools, tmp_path, strategy, options):
    for turn in range(TURNS - 1):
        pages = ["index"] * (turn % 3 == 0) + [f"page-{turn}"]
        served.engine.say(said("Next." * (turn % 2), *pages, thought=f"Thought {turn}."))
    served.engine.say(said("Done."))
    script = ROOT / "examples/openai_agent.py"
    play(served, strategy, tools / "python", script, tmp_path, "Read.", *options)
