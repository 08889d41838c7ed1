"""`compaction plan` against live runs."""

import json
import re
from itertools import pairwise
from os.path import commonprefix

import pytest

from compaction import ContextOverflowError
from compaction.cli.main import main
from tests.support.agents import AGENTS, finished, said
from tests.support.stack import TOOLS, result, system, user

WINDOW, TURNS = 2500, 14
CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
MIXED = """
trigger: {tokens: 1200}
target_tokens: 900
steps: [clear_tool_results, drop_turns: {keep: 2}]
"""
COLUMNS = ("traces", "peak", "again", "forwarded", "ratio", "overflows")


def plan(capsys, *arguments):
    assert main(["plan", *map(str, arguments)]) == 0
    printed = capsys.readouterr().out
    rows = (line.replace(",", "").split() for line in printed.splitlines())
    numeric = (row for row in rows if len(row) == 7 and row[-1].isdigit())
    return {
        row[0]: dict(zip(COLUMNS, map(float, row[1:]), strict=True)) for row in numeric
    }, printed


def live(stack, strategy, turns=TURNS, wander=False):
    """Plays the episode. Returns what it cost, and its transcript."""
    stack.engine.log.clear()
    rollout = stack.client.start_rollout(tools=TOOLS, strategy=strategy)
    new, transcript, overflows = [system("S"), user("TASK")], [], 0
    try:
        for turn in range(turns):
            ending = CALL if turn % 4 < 3 else f"Réponse {turn}."
            stack.engine.say(f"<think>\n{'Hm. ' * (10 + turn)}\n</think>\n\n{ending}<|im_end|>")
            reply = rollout.generate(new)
            transcript += [*new, reply.message]
            new = [result("x " * 60, call) for call in reply.tool_calls] or [user("Go on.")]
            if wander and turn == 5:
                rollout.branch().generate([user("An aside.")])
                rollout.conversation("sub", tools=[]).generate([user("Help.")])
                rollout.branch().generate(
                    [user("Anew."), reply.message, *new], replace_history=True
                )
    except ContextOverflowError:
        overflows = 1
    stack.engine.script.clear()
    rollout.finish(reward=1.0)
    traces = stack.traces(rollout)
    forwarded, trained = (
        sum(len(t.token_ids) for t in traces),
        sum(t.loss_mask.sum() for t in traces),
    )
    cost = {"traces": len(traces), "peak": max(len(t.token_ids) for t in traces)}
    cost |= {"forwarded": forwarded, "ratio": round(forwarded / trained, 1), "overflows": overflows}
    return cost | ({} if wander else {"again": prefilled_again(traces)}), transcript


def prefilled_again(traces):
    total = 0
    for before, after in pairwise(traces):
        prompt = after.token_ids[: after.spans[0].start].tolist()
        new = after.boundary.tokens_before - len(before.token_ids)
        total += len(prompt) - len(commonprefix([before.token_ids.tolist(), prompt])) - new
    return total


@pytest.fixture
def strategies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mixed.yaml").write_text(MIXED)
    presets = [
        "drop-history-reasoning",
        "observation-masking",
        "rolling-recency",
        "rewritten-state",
    ]
    return ["none", "mixed.yaml", *presets]


@pytest.mark.parametrize("source", ["server", "file"])
def test_plan_predicts_a_live_run_exactly(start, capsys, strategies, tmp_path, source):
    stack, wander = start(engine={"window": WINDOW}), source == "server"
    _, transcript = live(stack, "chunked-recency", wander=wander)
    (tmp_path / "t.jsonl").write_text(json.dumps({"messages": transcript, "tools": TOOLS}))
    where = ["--address", stack.address] if wander else ["t.jsonl", "--model", stack.model.folder]
    rows, printed = plan(
        capsys, *where, "--window", WINDOW, *(f"--strategy={s}" for s in strategies)
    )

    for name in strategies:
        cost, _ = live(stack, {} if name == "none" else name, wander=wander)
        assert cost.items() <= rows[name].items(), name
    assert len({row["forwarded"] for row in rows.values()}) >= 5
    assert "assumed" not in printed


def test_plan_counts_overflows_and_says_that_summaries_are_assumed(start, capsys):
    stack = start()
    live(stack, {}, turns=40)
    options = ["--address", stack.address, "--window", WINDOW]
    short, printed = plan(capsys, *options, "--summary-tokens", 50)
    long, _ = plan(capsys, *options, "--summary-tokens", 250, "--strategy", "self-summary")

    assert (short["none"]["overflows"], short["self-summary*"]["overflows"]) == (1, 0)
    assert "Summary lengths are assumed: 50 tokens" in printed
    assert long["self-summary*"]["forwarded"] > short["self-summary*"]["forwarded"]


def test_plan_leaves_out_the_summaries_of_a_recorded_rollout(start, capsys):
    stack = start()
    rollout = stack.client.start_rollout(
        strategy={"trigger": {"every_calls": 3}, "steps": ["summarize"]}
    )
    for _ in range(5):
        rollout.generate([user("U")])
    rollout.finish()
    rows, _ = plan(capsys, "--address", stack.address, "--window", WINDOW, "--strategy", "none")

    turn = "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nFine.<|im_end|>"
    assert stack.client.get_rollout(rollout.rollout_id).call_count == 6
    assert rows["none"]["forwarded"] == len(stack.model.encode("\n".join([turn] * 5)))


CHAT = [user("U é"), {"role": "assistant", "reasoning_content": "Let me see.", "content": "A"}] * 3


@pytest.mark.parametrize(
    "template", ["nemotron_3_nano", "glm4_7", "deepseek_r1", "smollm3", "gpt_oss"]
)
def test_a_transcripts_reasoning_and_summaries_work_on_any_template(
    models, tmp_path, capsys, template
):
    (tmp_path / "t.jsonl").write_text(json.dumps(CHAT))
    (tmp_path / "s.yaml").write_text("{trigger: {every_calls: 2}, steps: [summarize: {keep: 1}]}")
    options = [tmp_path / "t.jsonl", "--model", models(template).folder, "--window", 8000]
    rows, _ = plan(capsys, *options, "--strategy=drop-history-reasoning")
    assert rows["drop-history-reasoning"]["traces"] == 3
    assert "assumed" in plan(capsys, *options, "--strategy", tmp_path / "s.yaml")[1]


@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1"])
def test_a_transcript_file_reads_the_same_however_it_was_saved(models, tmp_path, capsys, template):
    inline = [
        m
        if m["role"] == "user"
        else {"role": "assistant", "content": "<think>\nLet me see.\n</think>\n\nA"}
        for m in CHAT
    ]
    saved = [
        json.dumps(CHAT).encode(),
        f"\r\n{json.dumps({'id': 7, 'messages': CHAT}, ensure_ascii=False)}\r\n\r\n".encode(
            "utf-8-sig"
        ),
        json.dumps(inline).encode(),
        json.dumps([m | {"weight": 1} for m in CHAT])
        .replace("reasoning_content", "thinking")
        .encode(),
    ]
    found = []
    for content in saved:
        (tmp_path / "t.jsonl").write_bytes(content)
        options = [
            "--model",
            models(template).folder,
            "--window",
            999,
            "--strategy=drop-history-reasoning",
        ]
        found.append(plan(capsys, tmp_path / "t.jsonl", *options)[0])
    assert found[0] == found[1] == found[2] == found[3] != {}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "line 2: Expecting"),
        ('{"chat": []}', "line 2: it must be"),
        ('[{"role": "x", "content": ""}]', "line 2: .*'x'"),
    ],
)
def test_a_bad_transcript_is_skipped_by_its_line(models, tmp_path, capsys, caplog, line, cause):
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(CHAT)}\n{line}\n{json.dumps(CHAT)}")
    options = ["--model", models("qwen3").folder, "--window=9999", "--strategy=none"]
    assert "Episodes: 2." in plan(capsys, tmp_path / "t.jsonl", *options)[1]
    assert re.search(cause, caplog.text)


def test_max_tokens_moves_a_trigger_that_is_a_share(start, capsys):
    stack = start()
    live(stack, {})
    options = ["--address", stack.address, "--window", 4000, "--strategy=self-summary"]
    assert plan(capsys, *options)[0]["self-summary"]["traces"] == 1
    assert plan(capsys, *options, "--max-tokens", 2000)[0]["self-summary*"]["traces"] > 1


@pytest.mark.parametrize("kind", AGENTS)
def test_plan_predicts_a_harness_that_rewrites_its_history(start, capsys, kind):
    stack = start(http_port=0)

    def play(strategy):
        agent = kind(stack.client.start_rollout(strategy=strategy))
        for turn in range(7):
            stack.engine.say(said(f"Turn {turn}.", "a", thought="Hm. " * 20))
            agent.step()
            if turn == 5:
                del agent.history[5:7]
        return [len(trace.token_ids) for trace in finished(stack, agent.rollout)]

    play({})
    rows, _ = plan(capsys, "--address", stack.address, "--window", WINDOW)
    for name in "none", "rolling-recency":
        lengths = play({} if name == "none" else name)
        assert (rows[name]["traces"], rows[name]["forwarded"]) == (len(lengths), sum(lengths))


def test_plan_replays_routed_rollouts_and_skips_those_made_of_ids(start, capsys, caplog):
    stack = start(engine={"experts": (3, 2)}, sampling={"routed_experts": True})
    raw = stack.client.start_rollout("raw")
    raw.generate(token_ids=[5, 6, 7])
    raw.finish()
    cost, _ = live(stack, {}, turns=2)
    rows, printed = plan(capsys, "--address", stack.address, "--window", WINDOW, "--strategy=none")
    assert cost.items() <= rows["none"].items()
    assert "Episodes: 1." in printed
    assert re.search("Skipping 'raw': .*token ids", caplog.text)


def test_plan_takes_another_template_than_the_rollouts_only_when_told(start, capsys, tmp_path):
    (served := tmp_path / "served.jinja").write_text("Preamble. " * 9 + start().model.source)
    stack = start(chat_template=str(served))
    cost, _ = live(stack, {}, turns=2)
    options = ["--address", stack.address, "--window", str(WINDOW), "--strategy=none"]
    assert main(["plan", *options]) == 2
    assert "--chat-template" in capsys.readouterr().err
    assert cost.items() <= plan(capsys, *options, "--chat-template", served)[0]["none"].items()


def test_a_transcript_that_the_template_refuses_is_skipped(models, tmp_path, capsys, caplog):
    lines = [CHAT, [*CHAT, system("Late."), *CHAT], CHAT]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = [tmp_path / "t.jsonl", "--model", models("deepseek_r1").folder, "--window=9999"]
    rows, printed = plan(capsys, *options)
    assert "Episodes: 2." in printed
    assert "line 2" in caplog.text
    assert rows == plan(capsys, *options, "--limit=1")[0]
