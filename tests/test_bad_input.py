"""Bad input gets a typed error that names the cause, and changes nothing."""

import grpc
import pytest

from compaction import (
    ContextOverflowError,
    InvalidRequestError,
    LimitExceededError,
    NotFoundError,
)
from compaction import v1 as pb
from compaction.cli.main import main
from compaction.client.transport import typed_error
from compaction.core.errors import BY_REASON
from tests.support.stack import TOOLS, tool, user


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {}


def assistant(arguments, name="read"):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
    }


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"messages": "Hello"}, InvalidRequestError, "must be a list"),
        ({"messages": ["Hello"]}, InvalidRequestError, r"messages\[0\] must be a dict"),
        ({"messages": [{"role": "robot", "content": ""}]}, InvalidRequestError, "'robot'"),
        ({"messages": [{"role": "user"}]}, InvalidRequestError, "no content"),
        ({"messages": [user("U") | {"contnet": "x"}]}, InvalidRequestError, "'contnet'"),
        ({"messages": [user(7)]}, InvalidRequestError, "content must be a string"),
        ({"messages": [user(b"U")]}, InvalidRequestError, "content must be a string"),
        ({"messages": [user("\ud800")]}, InvalidRequestError, r"messages\[0\]"),
        ({"messages": [user([{"type": "image_url"}])]}, InvalidRequestError, "only parts"),
        ({"messages": [user("U") | {"reasoning": "R"}]}, InvalidRequestError, "no reasoning"),
        ({"messages": [assistant("{oops")]}, InvalidRequestError, "arguments is not valid"),
        ({"messages": [assistant("[1]")]}, InvalidRequestError, "Expected `object`"),
        ({"messages": [assistant("{}", name="")]}, InvalidRequestError, "no name"),
        ({"messages": [assistant(nested(201))]}, LimitExceededError, "json_depth"),
        ({"messages": [assistant('{"a":' * 99999)]}, LimitExceededError, "json_depth"),
        ({"messages": [user("U")] * 10_001}, LimitExceededError, "call_messages"),
        ({"messages": [user("word " * 40_000)]}, ContextOverflowError, "window of 32768"),
        ({"messages": [user("x" * 50_000_000)]}, ContextOverflowError, "at least"),
        ({"messages": [user("U")], "token_ids": [1]}, InvalidRequestError, "not both"),
        ({"messages": [user("U")], "max_tokens": 0}, InvalidRequestError, "max_tokens"),
        ({"messages": [user("U")], "max_tokens": -1}, InvalidRequestError, "max_tokens"),
        ({"messages": [user("U")], "tools": TOOLS}, InvalidRequestError, "Tools can change only"),
        ({"replace_history": True}, InvalidRequestError, "needs messages"),
        ({"compact": "no-such-preset"}, InvalidRequestError, "Presets: .*drop-history-reasoning"),
        ({"call_id": "x" * 513}, LimitExceededError, "id_bytes"),
        ({"call_id": "a\0b"}, InvalidRequestError, "NUL"),
    ],
)
def test_a_bad_call_after_two_good_ones_leaves_the_history_untouched(qwen, arguments, error, cause):
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U1")])
    rollout.generate([user("U2")])
    with pytest.raises(error, match=cause):
        rollout.generate(**arguments)
    rollout.generate([user("U3")])
    rollout.finish()

    (trace,) = qwen.traces(rollout)
    turn = "<|im_start|>user\nU{}<|im_end|>\n<|im_start|>assistant\n[Fine.<|im_end|>]"
    assert qwen.shown(trace) == "\n".join(turn.format(number) for number in (1, 2, 3))
    assert trace.call_count == len(qwen.engine.log) == 3


@pytest.mark.parametrize(
    ("ids", "error", "cause"),
    [
        ([1, 999_999], InvalidRequestError, r"token_ids\[1\] is 999999, outside the vocabulary"),
        ([-1], InvalidRequestError, "outside the vocabulary"),
        ([2**32 + 5], InvalidRequestError, "outside the vocabulary"),
        ([1.5], InvalidRequestError, "integers"),
        ([[1], [2, 3]], InvalidRequestError, "flat"),
        ([], InvalidRequestError, "needs messages"),
        ([1] * 32768, ContextOverflowError, "no room"),
        ([1] * (4 * 2**20 + 1), LimitExceededError, "trace_tokens"),
    ],
    ids=range(8),
)
def test_bad_token_ids_never_reach_the_engine(qwen, ids, error, cause):
    with pytest.raises(error, match=cause):
        qwen.client.start_rollout().generate(token_ids=ids)
    assert qwen.engine.log == []


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"sampling": {"temprature": 1}}, InvalidRequestError, "temprature"),
        ({"sampling": {"temperature": 0.001}}, InvalidRequestError, "from 0.01 to 2"),
        ({"sampling": {"temperature": "NaN"}}, InvalidRequestError, "temperature"),
        ({"sampling": {"top_p": 0}}, InvalidRequestError, "top_p"),
        ({"sampling": {"stop": [""]}}, InvalidRequestError, "empty string"),
        ({"sampling": {"stop_token_ids": [10**6]}}, InvalidRequestError, "vocabulary"),
        ({"strategy": {"steps": [{"drop_all": {}}]}}, InvalidRequestError, "no step 'drop_all'"),
        ({"strategy": {"steps": [{}]}}, InvalidRequestError, "names no step"),
        ({"strategy": {"steps": [{"drop_turns": {"keep": -1}}]}}, InvalidRequestError, "keep"),
        ({"strategy": {"trigger": {"tokens": 9}}}, InvalidRequestError, "no steps"),
        ({"strategy": {"trigger": {}, "steps": ["drop_turns"]}}, InvalidRequestError, "never fire"),
        (
            {"strategy": {"trigger": {"tokens": 40_000}, "steps": ["drop_turns"]}},
            InvalidRequestError,
            "would overflow first",
        ),
        ({"strategy": "missing.yaml"}, InvalidRequestError, "Cannot read missing.yaml"),
        ({"tools": [{"name": "flat"}]}, InvalidRequestError, r"tools\[0\]"),
        ({"tools": TOOLS * 2}, InvalidRequestError, "Two tools"),
        ({"tools": [object()]}, InvalidRequestError, "JSON"),
        ({"tools": [tool(f"t{n}") for n in range(2049)]}, LimitExceededError, "limits.tools"),
        ({"chat_template_kwargs": nested(201)}, LimitExceededError, "json_depth"),
        ({"chat_template_kwargs": {"messages": []}}, InvalidRequestError, "'messages'"),
        ({"group_id": "g", "group_size": 4097}, LimitExceededError, "group_size"),
        ({"group_size": 8}, InvalidRequestError, "needs a group_id"),
        ({"run": 7}, InvalidRequestError, "run is not valid"),
        ({"stratgy": {}}, TypeError, "stratgy"),
    ],
)
def test_a_bad_start_starts_nothing(qwen, options, error, cause):
    with pytest.raises(error, match=cause):
        qwen.client.start_rollout("bad-start", **options)
    with pytest.raises(NotFoundError):
        qwen.client.get_rollout("bad-start")


def test_json_at_the_depth_limit_is_accepted(qwen):
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U"), assistant(nested(200)), user("V")])
    assert qwen.engine.prompt().count('"a"') == 199


@pytest.mark.parametrize(
    ("outcome", "error"),
    [
        ({"reward": float("nan")}, InvalidRequestError),
        ({"reward": "high"}, InvalidRequestError),
        ({"call_rewards": {"c1": float("inf")}}, InvalidRequestError),
        ({"call_rewards": {"nope": 1}}, NotFoundError),
        ({"status": "abandoned"}, InvalidRequestError),
        ({"status": "done"}, InvalidRequestError),
        ({"metadata": {"log": "x" * 2**20}}, LimitExceededError),
    ],
)
def test_a_bad_finish_leaves_the_rollout_open(qwen, outcome, error):
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])
    with pytest.raises(error):
        rollout.finish(**outcome)
    assert qwen.client.get_rollout(rollout.rollout_id).status == "open"


def test_unknown_ids_are_named(qwen):
    with pytest.raises(NotFoundError, match="no rollout 'nobody'"):
        qwen.client.resume_rollout("nobody")
    with pytest.raises(NotFoundError, match="no call 'nothing'"):
        qwen.client.start_rollout().branch("nothing").generate([user("U")])


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (b"\xf8\x06\x01", "field 111 of CompactAndGenerateRequest"),
        (b"\x22\x03\xf8\x06\x01", "field 111 of Message"),
        (b"\x22\x03\x12\x01\xff", "not a valid CompactAndGenerateRequest"),
        (b"\x2a\x03abc", "each id takes 4"),
    ],
)
def test_unknown_fields_and_broken_bytes_on_the_wire_are_refused(qwen, tail, cause):
    request = pb.CompactAndGenerateRequest(
        rollout_id=qwen.client.start_rollout().rollout_id, call_id="c"
    )
    with grpc.insecure_channel(qwen.address) as channel, pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary("/compaction.v1.CompactionService/CompactAndGenerate")(
            request.SerializeToString() + tail
        )
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in str(typed_error(failure.value))


@pytest.mark.parametrize(
    ("limits", "text"),
    [
        ({"rollout_calls": 2}, "U"),
        ({"trace_tokens": 60}, "x " * 30),
        ({"message_bytes": 5000}, "x" * 5000),
        ({"message_bytes": 5000}, "x " * 800),
    ],
)
def test_past_a_configured_limit_the_rollout_can_still_be_finished_and_read(start, limits, text):
    stack = start(limits=limits)
    rollout = stack.client.start_rollout()
    rollout.generate([user("U")])
    rollout.generate([user("U")])
    with pytest.raises(LimitExceededError, match=next(iter(limits))):
        rollout.generate([user(text)])
    rollout.finish()
    assert [len(trace.spans) for trace in stack.traces(rollout)] == [2]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("modle: x", "modle"),
        ("model: x\nlimits: {tools: 0}", "limits.tools"),
        ("model: x\nstore: mysql://db/x", "SQLite file"),
        ("model: x\nstrategy: keep-all", "no preset 'keep-all'"),
        ("model: [", "line 1"),
        ("port: 1", "No model"),
    ],
)
def test_a_bad_config_stops_the_server_with_its_cause(tmp_path, capsys, config, cause):
    (tmp_path / "config.yaml").write_text(config)
    assert main(["serve", "--config", str(tmp_path / "config.yaml")]) == 2
    assert cause in capsys.readouterr().err


def test_the_contract_lists_exactly_the_reasons_that_are_raised():
    listed = {name.removeprefix("ERROR_REASON_") for name in pb.ErrorReason.keys()}  # noqa: SIM118
    assert listed - {"UNSPECIFIED"} == set(BY_REASON)
