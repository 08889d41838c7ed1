"""The episode that is measured.

Each turn adds a 490-token tool result of Python source, and gets a 300-token reply with
reasoning and a tool call. 164 turns reach 130k tokens. It runs on SmolLM3's tokenizer with
Qwen3's template.
"""

import json
import sysconfig
from itertools import cycle
from pathlib import Path

from tests.support.models import SMOL3, Model
from tests.support.stack import tool

TURNS, RESULT_TOKENS, REPLY_TOKENS, WINDOW = 164, 490, 300, 262_144
TOOLS = [tool("read_file", path="string"), tool("run", command="string")]
TASK = [
    {"role": "system", "content": "You are a careful software engineer."},
    {"role": "user", "content": "Find the cause of the failing test, and fix it."},
]
_CONTENT, _ARGUMENTS = "I will read it.", {"path": "src/package/module.py"}


def make_model(folder):
    return Model(folder, "qwen3", base=SMOL3)


def results(model, count):
    """Different text for every turn, so that no cache of the tokenizer's flatters it."""
    ids, needed = [], count * RESULT_TOKENS
    for path in cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        ids += model.encode(path.read_text(errors="replace"))
        if len(ids) >= needed:
            break
    return [model.decode(ids[n : n + RESULT_TOKENS]) for n in range(0, needed, RESULT_TOKENS)]


def reply_ids(model):
    call = json.dumps({"name": "read_file", "arguments": _ARGUMENTS})
    closing = model.encode(f"\n</think>\n\n{_CONTENT}\n<tool_call>\n{call}\n</tool_call><|im_end|>")
    thought = "<think>\n" + "The test fails in the parser, so the next file may show why. " * 30
    return model.encode(thought)[: REPLY_TOKENS - len(closing)] + closing


def reply_message(model):
    """What `reply_ids` say, in OpenAI's shape."""
    thought = model.decode(reply_ids(model)).removeprefix("<think>\n").partition("\n</think>")[0]
    function = {"name": "read_file", "arguments": json.dumps(_ARGUMENTS)}
    call = {"id": "call_0001", "type": "function", "function": function}
    return {
        "role": "assistant",
        "content": _CONTENT,
        "reasoning_content": thought,
        "tool_calls": [call],
    }


def answer(reply, text):
    """The messages that answer an SDK's reply with `text`."""
    if calls := reply.tool_calls:
        return [{"role": "tool", "tool_call_id": calls[0]["id"], "content": text}]
    return [{"role": "user", "content": text}]
