"""A user's own step, installed as a real package with an entry point."""

import re
import sys
import tomllib

import pytest

from compaction import InvalidRequestError, StepFailedError
from tests.support.docs import blocks
from tests.support.stack import TOOLS, result, user

CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call><|im_end|>'
FAULTY = """
def orphan(seen, new):
    return [message for message in seen if message["role"] != "assistant"]
def unanswered(seen, new):
    return [message for message in seen if message["role"] != "tool"]
def crash(seen, new):
    return 1 / 0
def garbage(seen, new):
    return [{"role": "robot", "content": ""}]
def meddle(seen, new):
    new[0]["content"] = "CHANGED"
    return [dict(message) for message in seen]
"""


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    """The step that the docs show, and some faulty ones."""
    folder, (source,) = tmp_path_factory.mktemp("site"), blocks("strategies.md")
    (folder / "my_steps.py").write_text(source + FAULTY)
    (info := folder / "my_steps-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-steps\nVersion: 1\n")
    ((group, steps),) = tomllib.loads(*blocks("strategies.md", "toml"))["project"][
        "entry-points"
    ].items()
    steps |= {name: f"my_steps:{name}" for name in re.findall(r"def (\w+)", FAULTY)}
    lines = "".join(f"{name} = {place}\n" for name, place in steps.items())
    (info / "entry_points.txt").write_text(f"[{group}]\n{lines}")
    sys.path.append(str(folder))
    yield
    sys.path.remove(str(folder))


def two_calls(stack, step):
    stack.engine.say([*stack.model.spell("hello"), *stack.model.encode(CALL)], CALL)
    strategy = {"trigger": {"every_calls": 2}, "steps": [step]}
    rollout = stack.client.start_rollout(tools=TOOLS, strategy=strategy)
    (call,) = rollout.generate([user("TASK")]).tool_calls
    (call,) = rollout.generate([result("old result " * 50, call)]).tool_calls
    return rollout, [result("new result " * 50, call)]


def test_a_custom_step_edits_history_and_what_it_leaves_keeps_its_ids(qwen):
    rollout, new = two_calls(qwen, {"shorten_results": {"characters": 10}})
    (step,) = rollout.generate(new).boundary.steps

    assert (step.name, [(r.role, r.part) for r in step.removed]) == (
        "shorten_results",
        [("tool", "content")],
    )
    assert (qwen.engine.prompt().count("old result"), qwen.engine.prompt().count("new result")) == (
        1,
        50,
    )
    first = qwen.engine.log[0].prompt + qwen.engine.log[0].ids
    assert qwen.engine.log[-1].prompt[: len(first)] == first


def test_a_custom_step_cannot_touch_new_messages(qwen):
    rollout, new = two_calls(qwen, "meddle")
    assert rollout.generate(new).boundary is None
    assert "CHANGED" not in qwen.engine.prompt()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("orphan", "parted"),
        ("unanswered", "parted"),
        ("crash", "ZeroDivision"),
        ("garbage", "robot"),
    ],
)
def test_a_faulty_step_fails_the_call_and_changes_nothing(qwen, caplog, step, cause):
    rollout, new = two_calls(qwen, step)
    with pytest.raises(StepFailedError, match=cause):
        rollout.generate(new)
    assert "robot" not in caplog.text  # An error's message may quote a prompt.
    assert qwen.client.get_rollout(rollout.rollout_id).call_count == 2


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("missing", "Steps: .*summarize.*shorten_results"),
        ({"shorten_results": {"size": 1}}, "'size'"),
    ],
)
def test_an_unknown_step_or_option_is_refused_at_the_start(qwen, step, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        qwen.client.start_rollout(strategy={"steps": [step]})
