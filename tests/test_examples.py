import subprocess
import sys

from tests.support.models import ROOT

CALL = '<tool_call>\n{"name": "multiply", "arguments": {"a": 391, "b": 41}}\n</tool_call><|im_end|>'


def test_the_tool_loop_example_runs(qwen):
    qwen.engine.say(CALL, "It is 16,031.<|im_end|>")
    command = [sys.executable, ROOT / "examples/tool_loop.py", qwen.address]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert printed.startswith("reward 1.0: ")
    assert "<tool_response>\n16031\n</tool_response>" in qwen.engine.prompt()
