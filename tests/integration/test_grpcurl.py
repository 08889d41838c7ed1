"""A client in another language, which knows only what reflection tells it."""

import base64
import json
import os
import struct
import subprocess

from tests.support.docs import ADDRESS, blocks
from tests.support.models import ROOT


def test_grpcurl_drives_a_whole_rollout(qwen):
    def call(rpc, **request):
        command = [ROOT / ".cache/grpcurl/bin/grpcurl", "-plaintext", "-d", json.dumps(request)]
        command += [qwen.address, f"compaction.v1.CompactionService/{rpc}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        text = done.stdout.replace("}\n{", "},{")
        return done.stderr if done.returncode else json.loads(f"[{text}]")

    def generate(call_id, **place):
        messages = [{"role": "user", "content": "Hello."}]
        return call(
            "CompactAndGenerate", rollout_id="g", call_id=call_id, messages=messages, **place
        )

    qwen.engine.say("<think>\nR\n</think>\n\nA<|im_end|>")
    call("StartRollout", rollout_id="g", run="curl", strategy={"preset": "drop-history-reasoning"})
    (first,), (second,) = generate("1"), generate("2", parent_call_id="1")
    assert first["reply"]["message"] == {"role": "assistant", "content": "A", "reasoning": "R"}
    assert second["boundary"]["kind"] == "BOUNDARY_KIND_COMPACTION"
    assert "Code: AlreadyExists" in (refusal := generate("2"))
    assert "ID_REUSED" in refusal
    assert call("GetRollout", rollout_id="g")[0]["heads"][0]["call_id"] == "2"
    assert call("FinishRollout", rollout_id="g", outcome={"reward": 1}) == [{}]

    for message, logged in zip(call("ListTraces", run="curl"), qwen.engine.log, strict=True):
        packed = base64.b64decode(message["trace"]["token_ids"])
        assert list(struct.unpack(f"<{len(packed) // 4}i", packed)) == logged.prompt + logged.ids
        assert message["rollout"]["reward"] == 1
    assert len(call("ListRollouts", run="curl")[0]["rollouts"]) == 1
    assert call("DeleteRollouts", run="curl") == [{"deleted": "1"}]


def test_the_docs_commands_play_a_rollout(qwen, monkeypatch):
    monkeypatch.setenv("PATH", str(ROOT / ".cache/grpcurl/bin"), os.pathsep)
    (script,) = blocks("api.md", "sh")
    printed = subprocess.check_output(["bash", "-ec", script.replace(ADDRESS, qwen.address)])
    (trace,) = qwen.client.get_traces("r1")
    assert (trace.reward, len(trace.spans)) == (1, 2)
    assert base64.b64encode(trace.token_ids.tobytes()) in printed
