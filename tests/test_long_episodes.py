"""1,000 turns in a window of 8k."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.engine import Say, ScriptedEngine
from tests.support.stack import TOOLS, result, running, user

TURNS, WINDOW = 1000, 8192
CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call><|im_end|>'
SUMMARIZE = {"summarize": {"keep": 2, "max_tokens": 512, "instructions": "SUMMARIZE"}}
STRATEGIES = {
    "drop_turns": {"steps": [{"drop_turns": {"keep": 6}}]},
    "summarize": {"steps": [SUMMARIZE]},
    "mixed": {"target_tokens": 3500, "steps": ["drop_reasoning", "clear_tool_results", SUMMARIZE]},
}


def check_against_the_engine(traces, log):
    spans = [(trace, span) for trace in traces for span in trace.spans]
    for (trace, span), logged in zip(spans, log, strict=True):
        assert trace.token_ids[: span.end].tolist() == logged.prompt + logged.ids
        assert trace.logprobs[span.start : span.end].tolist() == logged.logprobs
    assert sum(trace.loss_mask.sum() for trace in traces) == sum(len(logged.ids) for logged in log)
    assert [t.boundary and t.boundary.kind for t in traces] == [None] + ["compaction"] * (
        len(traces) - 1
    )


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_long_episode_completes_and_never_reads_what_was_compacted_away(models, tmp_path, name):
    model, strategy = models("qwen3"), {"trigger": {"tokens": 6000}} | STRATEGIES[name]
    action = Say(model.encode(f"<think>\n{'Let me see. ' * 8}\n</think>\n\n{CALL}"))
    summary = Say(model.encode("So far so good. " * 20 + "<|im_end|>"))
    with ScriptedEngine(model, window=WINDOW) as engine:
        engine.otherwise = lambda ids: summary if "SUMMARIZE" in model.decode(ids[-20:]) else action
        with running(model, engine, tmp_path / "a.db") as stack:
            rollout = stack.client.start_rollout("long", tools=TOOLS, strategy=strategy)
            reply = rollout.generate([user("TASK")])
            for turn in range(1, TURNS):
                reply = rollout.generate([result(f"«{turn}» {'line ' * 60}", reply.tool_calls[0])])
                assert model.decode(engine.log[-1].prompt[-90:]).count(f"«{turn}»") == 1
            traces = stack.client.get_traces("long")

        check_against_the_engine(traces, engine.log)
        assert max(len(trace.token_ids) for trace in traces) <= WINDOW
        assert 10 < len(traces) < 70
        assert ("summarize" in {s.name for t in traces[1:] for s in t.boundary.steps}) == (
            name != "drop_turns"
        )

        # With everything before the last boundary made unreadable, a restart goes on all the same.
        with closing(sqlite3.connect(tmp_path / "a.db")) as db, db:
            last = "(SELECT max(number) FROM calls WHERE whole)"
            assert db.execute(f"UPDATE calls SET rest = x'ff' WHERE number < {last}").rowcount > 900
        with running(model, engine, tmp_path / "a.db") as stack:
            stack.client.resume_rollout("long").generate([result("After.")])
            assert "TASK" in engine.prompt()
