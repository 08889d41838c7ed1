"""`compaction verify` on sound and damaged stores. Real logprobs are in tests/integration."""

import struct

import pytest
from aiohttp import web

from compaction import v1 as pb
from compaction.cli.main import main
from compaction.verify.invariants import faults
from tests.support.commands import command, edit_call, execute
from tests.support.engine import ScriptedEngine
from tests.support.images import png, seeing, showing
from tests.support.stack import free_port, running, user

STRATEGY = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}


@pytest.fixture(scope="module")
def service(models, tmp_path_factory):
    model, store = models("qwen3"), tmp_path_factory.mktemp("store") / "a.db"
    with ScriptedEngine(model) as engine, running(model, engine, store) as stack:
        stack.store = store
        yield stack


@pytest.fixture
def verify(service, capsys):
    service.client.delete_rollouts(finished_before=float("inf"))
    return command(capsys, "verify", service.address)


def play(client, name, **options):
    """Traces: a b | c d (compaction) | e (a branch from a) | f (a rewrite)."""
    rollout = client.start_rollout(name, strategy=STRATEGY, **options)
    for call_id in "abcd":
        rollout.generate([user(f"Question {call_id}.")], call_id=call_id)
    rollout.branch("a").generate([user("Or else?")], call_id="e")
    rollout.generate([user("Afresh.")], replace_history=True, call_id="f")
    rollout.finish(1.0)


def test_a_sound_store_passes_with_every_kind_of_boundary_and_exclusion(service, verify):
    client = service.client
    play(client, "tree", run="one")
    client.start_rollout("empty").finish()
    summarize = {"trigger": {"every_calls": 2}, "steps": [{"summarize": {"keep": 0}}]}
    rollout = client.start_rollout("summary", strategy=summarize)
    service.engine.say("A.<|im_end|>", "B.<|im_end|>", "<|im_end|>")  # The third is rejected.
    replies = [rollout.generate([user("Go on.")]) for _ in range(4)]
    rollout.conversation("helper").generate([user("Help.")])
    assert "1 rollout, 3 traces, 7 calls" in verify("summary")
    rollout.finish(0.0, exclude=[replies[0].call_id, replies[-1].call_id])

    assert "3 rollouts, 7 traces, 13 calls. Logprobs need --engine or --model.\nPassed" in verify()
    assert "1 rollout, 4 traces, 6 calls" in verify("--run", "one")
    assert "2 rollouts" in verify("--limit", 2)


def change(path, value):
    *parents, name = path.split(".")

    def edit(holder):
        for parent in parents:
            holder = getattr(holder, parent)
        setattr(holder, name, value(getattr(holder, name)) if callable(value) else value)

    return edit


def first_logprob(value):
    return change("reply.logprobs", lambda packed: struct.pack("<f", value) + packed[4:])


@pytest.mark.parametrize(
    ("call_id", "edit", "said"),
    [
        ("b", change("added_token_ids", lambda ids: ids[4:]), "exact: call 'b' does not hold as"),
        ("a", change("reply.token_ids", lambda ids: ids[4:]), "exact: call 'a' does not hold an"),
        ("d", change("reply.logprobs", lambda all: all[1:]), "exact: call 'd' does not hold an"),
        ("b", first_logprob(float("nan")), "exact: call 'b' has a logprob that is not finite"),
        ("b", first_logprob(0.5), "exact: call 'b' has a logprob that is not finite, or is above"),
        ("b", lambda call: call.weight_versions.add(end=99), "exact: call 'b' has a weight"),
        ("d", change("parent_call_id", "b"), "exact: the spans of trace 1 are not a chain"),
        ("a", change("excluded", True), "once: call 'a' is trained, though"),
        ("c", lambda call: call.ClearField("boundary"), "declared: call 'c' replaces"),
        ("e", lambda call: call.ClearField("boundary"), "declared: call 'e' is a branch"),
        ("b", change("boundary.kind", pb.BOUNDARY_KIND_REWRITE), "declared: call 'b' starts or"),
        ("b", change("parent_call_id", "d"), "durable: call 'b' is recorded twice, or without"),
        ("b", change("call_id", "a"), "durable: call 'a' is recorded twice"),
    ],
)
def test_a_damaged_record_fails_its_own_rollout_and_no_other(service, verify, call_id, edit, said):
    play(service.client, "damaged")
    play(service.client, "sound")
    edit_call(service.store, "damaged", call_id, edit)
    printed = verify(status=1)
    assert f"FAIL damaged: {said}" in printed
    assert "Checked 2 rollouts" in printed
    assert "FAILED: 1 rollout." in printed


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("UPDATE calls SET fields = x'ff' WHERE call_id = 'b'", "durable: the service cannot read"),
        ("UPDATE rollouts SET calls = 5", "durable: 5 calls were committed, 6 are stored"),
        ("UPDATE calls SET sampled_tokens = 99", "whole: the traces train"),
        ("UPDATE calls SET continues = 0 WHERE call_id = 'b'", "declared: trace 1 does not run"),
        ("UPDATE calls SET whole = 0 WHERE call_id = 'f'", "exact: call 'f' has other tokens"),
        ("UPDATE calls SET whole = 1 WHERE call_id = 'e'", "exact: trace 2 does not end where"),
    ],
)
def test_a_damaged_table_fails(service, verify, query, said):
    play(service.client, "damaged")
    execute(service.store, query)
    assert f"FAIL damaged: {said}" in verify(status=1)


def test_a_boundary_that_changes_no_token_fails(service, verify):
    play(service.client, "damaged")
    before = service.client.get_traces("damaged")[0].token_ids

    def keep_everything(call):
        call.added_token_ids, call.usage.prompt_tokens = before.tobytes(), len(before)

    edit_call(service.store, "damaged", "c", keep_everything)
    assert "declared: call 'c' starts a trace, though it changes no token" in verify(status=1)


def test_faults_that_only_a_wrong_service_could_make_are_found(service, verify):
    play(service.client, "r")
    rollout, traces = service.client.get_rollout("r"), service.client.get_traces("r")
    calls = [call.proto for call in service.client.list_calls("r")]
    assert not faults(rollout, calls, traces)
    assert ("once", "call 'e' is trained 2 times") in faults(rollout, calls, [*traces, traces[2]])
    span = traces[0].proto.trace.spans[1]
    span.logprobs = span.logprobs[4:] + span.logprobs[:4]
    wrong = ("exact", "call 'b' is not what its span in trace 0 says")
    assert faults(rollout, calls, traces) == [wrong]


def test_recomputing_nothing_is_a_failure_that_says_why(service, verify):
    play(service.client, "hot", sampling={"temperature": 0.7})
    play(service.client, "cut", sampling={"top_p": 0.9})
    engine = ["--engine", service.engine.url]
    printed = verify(*engine, status=1)
    assert "temperature=0.7, and an engine's prompt logprobs are raw" in printed
    assert "top_p=0.9, which recomputing does not apply" in printed
    assert "FAILED: no logprob could be recomputed." in printed
    assert "another weight version" in verify(*engine, "--weight-version", "9", status=1)


class ScoringEngine(ScriptedEngine):
    """Gives every prompt token the logprob -1, and has one adapter."""

    async def _models(self, _):
        base = {"id": "base", "root": "base", "parent": None, "max_model_len": self.window}
        return web.json_response({"data": [{"id": "tuned", "parent": "base"}, base]})

    async def _generate(self, request):
        self.log.append(body := await request.json())
        scores = [None, *({token: {"logprob": -1.0}} for token in body["prompt"][1:])]
        return web.json_response({"choices": [{"prompt_logprobs": scores}]})


def test_an_engine_scores_each_trace_once_with_the_rollouts_adapter(service, verify, monkeypatch):
    service.engine.loras |= {"tuned", "gone"}
    for lora in ("", "tuned", "gone"):
        play(service.client, f"with {lora}", lora=lora)

    def two_versions_and_a_gap(call):
        call.reply.logprobs = struct.pack("<3f", -1, -1.5, -1.25)
        call.weight_versions[0].CopyFrom(pb.WeightVersion(version="7", start=0, end=1))
        call.weight_versions.add(version="8", start=1, end=2)

    edit_call(service.store, "with tuned", "a", two_versions_and_a_gap)
    with ScoringEngine(service.model, key="k") as engine:
        assert "VLLM_API_KEY" in verify("--engine", engine.url, status=2)
        monkeypatch.setenv("VLLM_API_KEY", "k")
        printed = verify("--engine", engine.url, status=1)
        assert [body["model"] for body in engine.log] == ["base"] * 4 + ["tuned"] * 4
        partly = verify("--engine", engine.url, "--weight-version", 7)
        assert partly.endswith("Passed, leaving out 53 of 54 logprobs.\n")
    assert "LoRA adapter 'gone', which the engine lacks" in printed
    assert "Name it with --weight-version" in printed
    assert "bfloat16" not in printed
    for row in ("0.0e+00  7", "5.0e-01  8", "2.5e-01  (none)", "  branch", "  rewrite"):
        assert f"{row}\n" in printed


def test_an_engine_with_several_models_is_told_which_and_scores_within_its_window(service, verify):
    class Several(ScoringEngine):
        async def _models(self, _):
            cards = [{"id": "small", "max_model_len": 8}, {"id": "large", "max_model_len": 999}]
            return web.json_response({"data": cards})

    play(service.client, "r")
    with Several(service.model) as engine:
        assert "?model=NAME" in verify("--engine", engine.url, status=2)
        printed = verify("--engine", f"{engine.url}?model=large", "--tolerance", 5)
    assert printed.endswith("Passed.\n")
    assert {body["model"] for body in engine.log} == {"large"}


def test_images_are_held_to_their_calls_and_an_engine_says_that_it_left_them_out(tmp_path, capsys):
    with seeing(tmp_path / "a.db") as stack, ScoringEngine(stack.model) as engine:
        verify = command(capsys, "verify", stack.address)
        rollout = stack.client.start_rollout("r")
        first = rollout.generate([user("Ready?")], call_id="a")
        rollout.generate([showing(png(0))], call_id="b")
        # The same tokens, with another image behind them.
        said = {"role": "assistant", "content": first.content}
        history = [user("Ready?"), said, showing(png(1)), said, user("And now?")]
        rollout.generate(history, replace_history=True, call_id="c")
        rollout.finish(1.0)
        before, after = stack.client.get_traces("r")
        assert after.token_ids.tobytes().startswith(before.token_ids.tobytes())
        assert verify().endswith("Passed.\n")

        printed = verify("--engine", engine.url, "--tolerance", 5)
        assert "(6 of the trained tokens): they follow an image" in printed
        assert printed.endswith("Passed, leaving out 6 of 9 logprobs.\n")

        shown = stack.client.get_call("r", "b").proto.images[0]
        edit_call(tmp_path / "a.db", "r", "c", lambda call: call.images[0].CopyFrom(shown))
        assert "declared: call 'c' starts a trace, though" in verify(status=1)
        execute(tmp_path / "a.db", "UPDATE images SET data = ?", png(3))
        assert "exact: trace 0 has other images than" in verify(status=1)


def test_bad_input_is_an_error_and_not_a_pass(service, verify, capsys):
    assert "no finished rollout" in verify(status=2)
    assert "'nope'" in verify("nope", status=2)
    assert "not both" in verify("r", "--run", "a", status=2)
    assert "0 or more" in verify("--tolerance", "nan", status=2)
    assert "needs --engine" in verify("--weight-version", "1", status=2)
    assert "a URL such as" in verify("--engine", "127.0.0.1:8000", status=2)
    assert "that is running" in verify("--engine", "vllm", status=2)
    assert "on vLLM only" in verify("--engine", f"sglang+{service.engine.url}", status=2)
    away = verify("--engine", f"http://me:secret@127.0.0.1:{free_port()}", status=2)
    assert "is away" in away
    assert "secret" not in away
    assert main(["verify", "--address", f"127.0.0.1:{free_port()}"]) == 2
    assert "No service answers" in capsys.readouterr().err
