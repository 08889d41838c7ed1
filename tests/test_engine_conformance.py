"""What every kind of engine must do, each against a scripted server that answers in its form."""

import threading
from contextlib import ExitStack
from functools import partial

import pytest

from compaction import EngineFailedError, InvalidRequestError, LogprobModeError, UnavailableError
from compaction.engines.http import KINDS
from tests.support.engine import Say, ScriptedEngine
from tests.support.kinds import Dynamo, Sglang, TrtLlm
from tests.support.stack import running, user

SERVERS = {
    "vllm": ScriptedEngine,
    "vllm-completions": partial(ScriptedEngine, shape="completions"),
    "sglang": Sglang,
    "trtllm": TrtLlm,
    "dynamo": Dynamo,
}


@pytest.fixture
def serve(models, tmp_path_factory):
    with ExitStack() as stack:

        def serve(server, **settings):
            engine = stack.enter_context(server(models("qwen3")))
            store = tmp_path_factory.mktemp("store") / "a.db"
            return stack.enter_context(running(engine.model, engine, store, **settings))

        yield serve


@pytest.fixture(scope="module", params=SERVERS)
def shared(request, models, tmp_path_factory):
    model, store = models("qwen3"), tmp_path_factory.mktemp("store") / "a.db"
    with (
        SERVERS[request.param](model) as engine,
        running(model, engine, store, reuse_prefix_cache=request.param == "trtllm") as stack,
    ):
        stack.kind = request.param.partition("-")[0]
        yield stack


@pytest.fixture
def each(shared):
    shared.engine.log.clear()
    shared.engine.script.clear()
    return shared


def test_every_kind_is_in_this_suite():
    assert KINDS.keys() <= SERVERS.keys()


def test_a_trace_holds_the_ids_and_logprobs_of_the_engine_with_its_stop_tokens(each):
    stop = each.model.id("<|im_end|>")
    each.engine.say([*each.model.spell("Hello"), stop], [*each.model.spell("again"), stop])
    rollout = each.client.start_rollout()
    replies = [rollout.generate([user("U1")]), rollout.generate([user("U2")])]
    (trace,) = each.client.get_traces(rollout.rollout_id)

    assert [(r.content, r.finish_reason) for r in replies] == [("Hello", "stop"), ("again", "stop")]
    for span, logged in zip(trace.spans, each.engine.log, strict=True):
        assert trace.token_ids[: span.end].tolist() == logged.prompt + logged.ids
        assert trace.logprobs[span.start : span.end].tolist() == logged.logprobs
        assert trace.token_ids[span.end - 1] == stop
        assert logged.settings["max_tokens"] == each.engine.window - span.start


def test_a_cut_reply_says_so(each):
    reply = each.client.start_rollout().generate([user("U")], max_tokens=2)
    assert (len(reply.token_ids), reply.finish_reason) == (2, "length")


def test_an_aborted_generation_goes_on_within_its_call(each):
    each.engine.say(Say([], aborted=True), Say("One", aborted=True), " two<|im_end|>")
    rollout = each.client.start_rollout()
    reply = rollout.generate([user("U")])
    _, first, second = each.engine.log

    kept = [second] if each.kind == "dynamo" else [first, second]  # Dynamo drops what it aborts.
    assert reply.token_ids.tolist() == [n for piece in kept for n in piece.ids]
    assert reply.logprobs.tolist() == [n for piece in kept for n in piece.logprobs]
    (trace,) = each.client.get_traces(rollout.rollout_id)
    assert trace.token_ids.tolist() == second.prompt + second.ids


@pytest.mark.parametrize("how", ["hang", "refuse"])
def test_a_paused_engine_is_waited_for(each, threads, how):
    rollout = each.client.start_rollout()
    each.engine.paused = how
    reply = threads.submit(rollout.generate, [user("U")])
    with pytest.raises(TimeoutError):
        reply.result(0.2)
    each.engine.paused = None
    assert reply.result().content == "Fine."


def test_finishing_a_rollout_hangs_up_on_the_engine(each, threads):
    held = each.engine.say(Say(hold=threading.Event()))
    rollout = each.client.start_rollout()
    threads.submit(rollout.generate, [user("U")])
    assert held.started.wait(30)
    each.client.fail_rollout(rollout.rollout_id)
    assert held.hung_up.wait(30)


def test_the_trainers_version_is_recorded_and_parts_the_caches(each):
    rollout = each.client.start_rollout()
    for version in (1, 2):
        each.client.set_weight_version(version)
        rollout.generate([user("U")])
    (trace,) = each.client.get_traces(rollout.rollout_id)

    assert [span.weight_versions[0].version for span in trace.spans] == ["1", "2"]
    assert len({logged.salt for logged in each.engine.log}) == (1 if each.kind == "trtllm" else 2)


def drop_a_logprob(reply):
    reply["choices"][0]["logprobs"].popitem()[1].clear()
    reply["choices"][0]["logprobs"]["content"] = [{"token_id": 1, "logprob": -1.0}]


@pytest.mark.parametrize(
    "say", [Say(spoil=drop_a_logprob), Say(spoil=lambda _: b"{}"), Say([10**6]), Say(status=500)]
)
def test_a_bad_reply_fails_the_call_and_stores_nothing(each, say):
    each.engine.say(say)
    rollout = each.client.start_rollout()
    with pytest.raises(EngineFailedError):
        rollout.generate([user("U")])
    assert each.client.get_rollout(rollout.rollout_id).call_count == 0


@pytest.mark.parametrize(
    ("name", "value", "refused_by"),
    [
        ("temperature", 0.5, ""),
        ("top_p", 0.5, ""),
        ("top_k", 7, ""),
        ("min_p", 0.25, "trtllm"),
        ("presence_penalty", 0.5, "trtllm"),
        ("frequency_penalty", 0.5, "trtllm"),
        ("repetition_penalty", 1.5, "trtllm sglang"),
        ("stop", ["zz"], "trtllm"),
    ],
)
def test_a_setting_reaches_the_engine_or_is_refused_by_name(each, name, value, refused_by):
    if each.kind in refused_by:
        with pytest.raises(InvalidRequestError, match=name):
            each.client.start_rollout(sampling={name: value})
        return
    truncates = name in ("top_p", "top_k", "min_p")
    raw = each.kind == "trtllm" or (each.kind == "sglang" and truncates)
    if name != "stop":
        with pytest.raises(LogprobModeError, match=f"{name}={value}"):
            each.client.start_rollout(sampling={name: value, "raw_logprobs": not raw})
    rollout = each.client.start_rollout(sampling={name: value, "raw_logprobs": raw})
    reply = rollout.generate([user("U")])

    assert each.engine.log[0].settings[name] == value
    mode = each.client.get_call(rollout.rollout_id, reply.call_id).logprob_mode
    assert mode == ("raw" if raw else "processed")


def test_a_seed_and_an_adapter_reach_the_engine_or_are_refused(each):
    each.engine.loras.add("tuned")
    if each.kind == "trtllm":
        with pytest.raises(InvalidRequestError, match="seed"):
            each.client.start_rollout(sampling={"seed": 1})
        with pytest.raises(InvalidRequestError, match="LoRA"):
            each.client.start_rollout(lora="tuned").generate([user("U")])
        return
    rollout = each.client.start_rollout(sampling={"seed": 1}, lora="tuned")
    call = each.client.get_call(rollout.rollout_id, rollout.generate([user("U")]).call_id)
    (logged,) = each.engine.log
    assert (logged.model, logged.settings["seed"]) == ("tuned", call.sampling.seed)


def test_routed_experts_are_never_silently_missing(each):
    with pytest.raises((InvalidRequestError, EngineFailedError), match="routed experts"):
        each.client.start_rollout(sampling={"routed_experts": True}).generate([user("U")])


def test_any_kind_can_be_added_by_its_url(serve):
    stack = serve(ScriptedEngine)
    with Sglang(stack.model) as sglang:
        stack.client.add_engines(f"{sglang.url}/v1")
        stack.client.remove_engines(f"vllm+{stack.engine.url}")
        stack.client.start_rollout().generate([user("U")])
        assert (stack.client.list_engines(), len(sglang.log)) == ([f"{sglang.url}/"], 1)
        with pytest.raises(InvalidRequestError, match="Kinds: vllm, sglang, trtllm, dynamo"):
            stack.client.add_engines(sglang.url.replace("sglang", "other"))
        with pytest.raises(InvalidRequestError, match="no option 'window'"):
            stack.client.add_engines(f"{sglang.url}?window=9")


def test_sglang_refuses_logprobs_that_are_neither_raw_nor_those_sampled_from(serve):
    both = {"temperature": 0.7, "top_p": 0.9}
    client = serve(Sglang).client
    for sampling in (both, both | {"raw_logprobs": True}, {"temperature": 0}):
        with pytest.raises(LogprobModeError, match="SGLANG_RETURN_ORIGINAL_LOGPROB"):
            client.start_rollout(sampling=sampling)

    client = serve(partial(Sglang, processed=False)).client
    client.start_rollout(sampling=both | {"raw_logprobs": True}).generate([user("U")])
    with pytest.raises(LogprobModeError):
        client.start_rollout(sampling={"temperature": 0.7})


def test_a_deterministic_sglang_does_not_sample_a_group_alike(serve):
    stack = serve(partial(Sglang, info={"enable_deterministic_inference": True}))
    for _ in range(2):
        stack.client.start_rollout().generate([user("U")])
    assert len({logged.settings["seed"] for logged in stack.engine.log} - {None}) == 2


def test_sglang_refuses_a_seed_that_it_would_ignore(serve):
    with pytest.raises(InvalidRequestError, match="ignores seeds"):
        serve(partial(Sglang, info={"speculative_algorithm": "EAGLE"}), sampling={"seed": 1})


def test_tensorrt_llm_needs_its_window_and_leave_to_reuse_its_cache(serve):
    with pytest.raises(InvalidRequestError, match="reuse_prefix_cache: true"):
        serve(TrtLlm)
    stack = serve(TrtLlm, reuse_prefix_cache=True)
    with pytest.raises(InvalidRequestError, match=r"\?window=N"):
        stack.client.add_engines(stack.engine.url.partition("?")[0])

    stack.engine.say(
        Say("Hi", spoil=lambda reply: reply["choices"][0].update(finish_reason="stop"))
    )
    with pytest.raises(EngineFailedError, match="left out the token that it stopped at"):
        stack.client.start_rollout().generate([user("U")])


def test_dynamo_is_away_without_workers_and_is_never_guessed_a_model_for(serve):
    stack = serve(Dynamo)
    engine, client = stack.engine, stack.client
    engine.listed = []
    with pytest.raises(UnavailableError):
        client.start_rollout().generate([user("U")])

    engine.listed = ["an-adapter", "scripted"]
    with pytest.raises(InvalidRequestError, match=r"\?model=NAME"):
        client.add_engines(engine.url)
    client.add_engines(f"{engine.url}?model=scripted")
    assert len(client.list_engines()) == 2

    engine.route_is_on = False
    with pytest.raises(EngineFailedError, match="DYN_VLLM_ENABLE_INFERENCE_V1_GENERATE"):
        client.start_rollout().generate([user("U")])
