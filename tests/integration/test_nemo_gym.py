"""NeMo Gym's own commands run its stock agent on examples/nemo_gym."""

import json
import os

import httpx
import pytest

from tests.support.agents import said, shape
from tests.support.environments import environment, programs
from tests.support.models import ROOT
from tests.support.stack import free_port, wait_until
from tests.support.trainers import job

EXAMPLE = ROOT / "examples/nemo_gym"
# What Gym imports on this path. All that it declares would take minutes more to install.
NEEDED = (
    "openai==2.44.0 anthropic==0.109.2 ray==2.60.0 aiohttp devtools fastapi httptools hydra-core "
    "itsdangerous jinja2 orjson pandas psutil pydot rich scipy tqdm uvicorn uvloop wandb yappi "
    "grpcio-status"
)
SERVERS = (
    "responses_api_models/compaction_model",
    "environment_servers/compaction_episodes",
    "responses_api_agents/simple_agent",
    "resources_servers/example_single_tool_call",
)


def collect(address, folder):
    """Gym's results for two tries at each task."""
    installs = (["--no-compile", *NEEDED.split()], ["--no-compile", "--no-deps", "nemo-gym==0.7.0"])
    tools = environment("gym", *installs, python=programs("python313", "python=3.13.*") / "python")
    for server in SERVERS:  # Gym would install an environment for each.
        (folder / server).mkdir(parents=True)
        (folder / server / ".venv").symlink_to(tools.parent)
    port, env = free_port(), os.environ | {"WANDB_MODE": "disabled"}
    env["RAY_ADDRESS"] = "local"  # Otherwise Gym joins any cluster that this machine has started.
    common = ["--search-dir", EXAMPLE, "--config", EXAMPLE / "weather.yaml"]
    common += [f"++head_server={{host:127.0.0.1,port:{port}}}", f"++compaction_address='{address}'"]
    common += [f"++uv_venv_dir={folder}", "++skip_venv_if_present=true"]
    common += [f"++model_call_capture_dir={folder / 'calls'}"]
    run = ["eval", "run", "--no-serve", "--agent", "weather_agent", "--num-repeats", 2]
    run += ["--input", EXAMPLE / "tasks.jsonl", "--output", "out.jsonl", "--concurrency", 1]

    def ready():
        assert servers.poll() is None
        try:
            return httpx.get(f"http://127.0.0.1:{port}/readyz", verify=False).is_success
        except httpx.TransportError:
            return False

    gym = (tools / "python", tools / "gym", folder)
    with job(*gym, "env", "start", *common, env=env) as servers:
        wait_until(ready, 300)
        with job(*gym, *run, *common, env=env) as collection:
            assert collection.wait() == 0
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def asking(*cities):
    calls = [json.dumps({"name": "get_weather", "arguments": {"city": city}}) for city in cities]
    return said("\n".join(["Looking.", *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


@pytest.mark.timeout(1200)
def test_a_stock_agents_episodes_become_rollouts_with_their_rewards(start, tmp_path):
    stack = start(http_port=0, engine={"window": 2048})
    stack.engine.say(asking("Oslo", "Bergen"), asking("Oslo"), said("Yes."))
    stack.engine.say(said("No idea."))
    stack.engine.say(asking("Lima " * 1100))  # Its result leaves no room for another call.
    stack.engine.say(asking("Lima"), said("No."))
    results = collect(stack.address, tmp_path)

    assert [result["reward"] for result in results] == [1, 0, 1, 1]
    traces = [stack.client.get_traces(result["_ng_rollout_id"]) for result in results]
    assert [shape(one) for one in traces] == [[(None, calls)] for calls in (3, 1, 1, 2)]
    assert [(trace.reward, trace.status) for (trace,) in traces] == [
        (1, "completed"),
        (0, "completed"),
        (1, "overlong"),
        (1, "completed"),
    ]
    third = stack.engine.log[2]
    assert traces[0][0].token_ids.tolist() == third.prompt + third.ids
    assert "The weather in Bergen is cold." in stack.engine.prompt(2)
    assert results[0]["response"]["output"][0]["summary"][0]["text"] == "Hmm."
    groups = stack.client.list_groups(run="weather")
    assert [(g.group_id, len(g.advantages())) for g in groups] == [("task-0", 2), ("task-1", 2)]
