"""Retries, timeouts, and requests that overlap."""

import threading

import grpc
import pytest

from compaction import (
    IdReusedError,
    InvalidRequestError,
    LimitExceededError,
    RequestTimeoutError,
    RolloutExistsError,
    RolloutFinishedError,
)
from compaction import v1 as pb
from tests.support.stack import user, wait_until


def request(rollout, call_id="c", content="U"):
    return pb.CompactAndGenerateRequest(
        rollout_id=rollout.rollout_id, call_id=call_id, messages=[user(content)]
    )


def time_out(held, send, *arguments):
    """Sends a call with a short timeout, until it has reached the engine, where `held` waits."""

    def reached():
        with pytest.raises((RequestTimeoutError, grpc.RpcError)) as failure:
            send(*arguments, timeout=0.2)
        assert failure.type is RequestTimeoutError or "Deadline" in failure.value.details()
        return held.started.is_set()

    wait_until(reached)


def test_a_generation_outlives_a_timeout_and_the_retry_joins_it(qwen):
    slow = qwen.engine.held()
    rollout = qwen.client.start_rollout()
    for _ in range(2):
        time_out(slow, rollout.generate, [user("U")])
    slow.hold.set()

    assert rollout.generate([user("U")]).content == "Slow."
    assert len(qwen.engine.log) == qwen.client.get_rollout(rollout.rollout_id).call_count == 1


def test_one_call_id_sent_many_times_at_once_samples_once(qwen, threads):
    slow, call = qwen.engine.held(), request(qwen.client.start_rollout())
    replies = [threads.submit(qwen.stub.CompactAndGenerate, call) for _ in range(8)]
    assert slow.started.wait(10)
    slow.hold.set()

    assert len({reply.result().SerializeToString() for reply in replies}) == 1
    assert len(qwen.engine.log) == 1


def test_a_retry_gets_the_committed_reply_even_after_the_finish(qwen):
    rollout = qwen.client.start_rollout()
    first = qwen.stub.CompactAndGenerate(request(rollout))
    qwen.stub.FinishRollout(pb.FinishRolloutRequest(rollout_id=rollout.rollout_id))

    assert qwen.stub.CompactAndGenerate(request(rollout)) == first
    assert len(qwen.engine.log) == len(qwen.traces(rollout)[0].spans) == 1


def test_a_call_id_with_another_body_is_refused_in_flight_and_after(qwen, threads):
    slow, rollout = qwen.engine.held(), qwen.client.start_rollout()
    first = threads.submit(qwen.stub.CompactAndGenerate, request(rollout))
    assert slow.started.wait(10)
    with pytest.raises(IdReusedError):
        rollout.generate([user("Other")], call_id="c")
    slow.hold.set()
    first.result()
    with pytest.raises(IdReusedError):
        rollout.generate([user("Other")], call_id="c")


def test_a_finish_can_be_repeated_but_not_changed(qwen):
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])
    rollout.finish(reward=1.0)
    qwen.client.resume_rollout(rollout.rollout_id).finish(reward=1.0)
    with pytest.raises(RolloutFinishedError, match=r"completed, reward 1\.0"):
        rollout.finish(reward=0.0)
    with pytest.raises(RolloutFinishedError):
        rollout.generate([user("V")])
    assert [trace.reward for trace in qwen.traces(rollout)] == [1.0]


def test_a_restarted_worker_must_resume_rather_than_start_again(qwen):
    qwen.engine.say("A<|im_end|>", "S<|im_end|>")
    dead = qwen.client.start_rollout("restarted")
    dead.generate([user("U")])
    dead.conversation("helper").generate([user("H")])
    with pytest.raises(RolloutExistsError, match="Resume it"):
        qwen.client.start_rollout("restarted")

    rollout = qwen.client.resume_rollout("restarted")
    assert (rollout.last_reply.content, rollout.conversation("helper").last_reply.content) == (
        "A",
        "S",
    )
    rollout.generate([user("V")])
    rollout.finish()
    assert [len(trace.spans) for trace in qwen.traces(rollout)] == [2, 1]


@pytest.mark.parametrize("request_id", ["random", ""])
def test_the_same_start_again_is_a_retry(qwen, request_id):
    start = pb.StartRolloutRequest(rollout_id=f"again-{request_id}", request_id=request_id)
    first = qwen.stub.StartRollout(start)
    assert qwen.stub.StartRollout(start) == first
    qwen.client.resume_rollout(start.rollout_id).generate([user("U")])
    if request_id:
        assert qwen.stub.StartRollout(start) == first
    else:
        with pytest.raises(grpc.RpcError, match="exists already"):
            qwen.stub.StartRollout(start)


def lose_a_reply(stack, rollout):
    slow, before = stack.engine.held("LOST<|im_end|>"), stack.client.get_rollout(rollout.rollout_id)
    time_out(slow, rollout.generate, [user("Lost")])
    slow.hold.set()
    wait_until(lambda: stack.client.get_rollout(rollout.rollout_id).call_count > before.call_count)


@pytest.mark.parametrize("then", ["finish", "go on", "go on, crash and resume"])
def test_a_reply_that_never_reached_the_agent_is_not_trained(qwen, then):
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])
    lose_a_reply(qwen, rollout)
    if "go on" in then:
        rollout.generate([user("Something else")])
    if "resume" in then:
        rollout = qwen.client.resume_rollout(rollout.rollout_id)
    rollout.finish()

    text = "".join(map(qwen.shown, qwen.traces(rollout)))
    assert "LOST" not in text
    assert text.count("[Fine.") == (1 if then == "finish" else 2)


def test_resuming_from_a_checkpoint_leaves_later_replies_untrained(qwen):
    qwen.engine.say("A<|im_end|>", "B<|im_end|>", "C<|im_end|>", "D<|im_end|>")
    dead = qwen.client.start_rollout()
    checkpoint, *_ = (dead.generate([user("U")]).call_id for _ in range(3))
    rollout = qwen.client.resume_rollout(dead.rollout_id, call_id=checkpoint)
    assert rollout.last_reply.content == "A"
    rollout.generate([user("V")])
    rollout.finish()

    trained = [qwen.model.decode(t.token_ids[t.loss_mask == 1]) for t in qwen.traces(rollout)]
    assert trained == ["A<|im_end|>", "D<|im_end|>"]


def test_a_resumed_worker_is_not_left_to_guess_between_branches(qwen):
    dead = qwen.client.start_rollout()
    fork = dead.generate([user("U")])
    main = dead.generate([user("V")])
    dead.branch(fork).generate([user("W")])
    with pytest.raises(InvalidRequestError, match="several branches"):
        qwen.client.resume_rollout(dead.rollout_id).generate([user("X")])

    rollout = qwen.client.resume_rollout(dead.rollout_id)
    rollout.branch(main.call_id).generate([user("X")])
    rollout.finish()
    assert [len(trace.spans) for trace in qwen.traces(rollout)] == [3, 1]


def test_finishing_cancels_a_generation(qwen, threads):
    slow, rollout = qwen.engine.held(), qwen.client.start_rollout()
    call = threads.submit(rollout.generate, [user("U")])
    assert slow.started.wait(10)
    rollout.finish(status="failed")

    assert isinstance(call.exception(), RolloutFinishedError)
    assert slow.hung_up.wait(10)
    assert qwen.client.get_rollout(rollout.rollout_id).call_count == 0


def test_a_call_that_races_a_finish_is_either_in_the_trace_or_refused(qwen, threads):
    for attempt in range(60):
        slow, rollout = qwen.engine.held(), qwen.client.start_rollout()
        call = threads.submit(qwen.stub.CompactAndGenerate, request(rollout))
        assert slow.started.wait(10)
        slow.hold.set()
        threading.Event().wait(attempt / 6000)
        qwen.stub.FinishRollout(pb.FinishRolloutRequest(rollout_id=rollout.rollout_id))
        failure = call.exception()

        assert failure is None or "was finished" in failure.details()
        (trace,) = qwen.traces(rollout)
        assert len(trace.spans) == trace.call_count == (failure is None)


def test_an_idle_rollout_is_abandoned_with_no_reward_but_a_generating_one_is_not(start, threads):
    stack = start(limits={"idle_seconds": 2})
    busy, slow = stack.client.start_rollout(), stack.engine.held()
    call = threads.submit(busy.generate, [user("U")])
    assert slow.started.wait(10)
    idle = stack.client.start_rollout()
    idle.generate([user("U")])

    trace = next(stack.client.list_traces(follow=True))
    assert (trace.rollout_id, trace.status, trace.reward) == (idle.rollout_id, "abandoned", None)
    with pytest.raises(RolloutFinishedError, match="abandoned"):
        idle.finish(reward=1.0)
    slow.hold.set()
    assert call.result().content == "Slow."


@pytest.mark.parametrize("limit", [{"calls_in_flight": 2}, {"tokens_in_flight": 2500}])
def test_calls_past_the_bound_queue(start, threads, limit):
    stack = start(limits=limit)
    says = [stack.engine.held() for _ in range(3)]
    question = [user("Why " * 1000)]
    calls = [threads.submit(stack.client.start_rollout().generate, question) for _ in says]
    assert says[1].started.wait(10)
    assert not says[2].started.wait(0.3)
    for say in says:
        say.hold.set()
    assert [call.result().content for call in calls] == ["Slow."] * 3


def test_a_generation_past_its_limit_is_stopped(start):
    stack = start(limits={"generation_seconds": 1})
    slow = stack.engine.held()
    with pytest.raises(LimitExceededError, match="generation_seconds"):
        stack.client.start_rollout().generate([user("U")])
    assert slow.hung_up.wait(10)


def test_a_dead_workers_generation_is_never_trained_even_after_a_second_resume(qwen):
    dead = qwen.client.start_rollout()
    dead.generate([user("U")])
    dead.conversation("helper").generate([user("H")])
    slow = qwen.engine.held("LOST<|im_end|>")
    time_out(slow, dead.conversation("helper").generate, [user("V")])
    second = qwen.client.resume_rollout(dead.rollout_id)
    slow.hold.set()
    wait_until(lambda: qwen.client.get_rollout(dead.rollout_id).call_count == 3)
    second.generate([user("W")])

    third = qwen.client.resume_rollout(dead.rollout_id)
    third.conversation("helper").generate([user("X")])
    third.finish()
    text = "".join(map(qwen.shown, qwen.traces(third)))
    assert (text.count("[Fine."), "LOST" in text) == (4, False)


def test_a_checkpoint_rewinds_sub_agents_too(qwen):
    qwen.engine.say("A<|im_end|>", "BEFORE<|im_end|>", "B<|im_end|>", "AFTER<|im_end|>")
    dead = qwen.client.start_rollout()
    dead.generate([user("U")])
    dead.conversation("helper").generate([user("H")])
    checkpoint = dead.generate([user("V")]).call_id
    dead.conversation("helper").generate([user("H")])

    rollout = qwen.client.resume_rollout(dead.rollout_id, call_id=checkpoint)
    assert rollout.conversation("helper").last_reply.content == "BEFORE"
    rollout.finish()
    assert [len(trace.spans) for trace in qwen.traces(rollout)] == [2, 1]


def test_two_calls_at_once_on_one_conversation_do_not_fork_it_silently(qwen, threads):
    slow, rollout = qwen.engine.held(), qwen.client.start_rollout()
    first = threads.submit(rollout.generate, [user("U")], timeout=float("inf"))
    assert slow.started.wait(10)
    with pytest.raises(InvalidRequestError, match="already generating"):
        rollout.generate([user("V")])
    slow.hold.set()
    with pytest.raises(InvalidRequestError, match="belongs to rollout"):
        qwen.client.start_rollout().branch(first.result())
