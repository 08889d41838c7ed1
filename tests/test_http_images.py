"""Images through both dialects, on SmolVLM's real tokenizer, template and processor."""

import base64
import json

import pytest

from compaction import images as decoding
from tests.support.agents import AGENTS, SYSTEM, AnthropicAgent, OpenAIAgent, finished, shape
from tests.support.images import WHOLE, SeeingEngine, VisionModel, png, showing
from tests.support.stack import running, system

both = pytest.mark.parametrize("kind", AGENTS)
A, B, C = map(png, range(3))


@pytest.fixture(scope="module")
def vlm(new_store):
    model, store = VisionModel(), new_store()
    settings = {"image_options_json": json.dumps(WHOLE), "http_port": 0}
    with SeeingEngine(model) as engine, running(model, engine, store, **settings) as stack:
        yield stack


def parts(kind, *pieces):
    return [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else kind.image(base64.b64encode(piece).decode())
        for piece in pieces
    ]


def looking(vlm, kind, *pieces, **settings):
    return kind(vlm.client.start_rollout(**settings), task=parts(kind, *pieces), tools=[])


def files(trace):
    return [image.data for image in trace.images]


@both
def test_images_in_a_task_and_a_result_give_the_same_trace_as_over_grpc(vlm, kind):
    rollout = vlm.client.start_rollout()
    rollout.generate([system(SYSTEM), showing("Où? 🙂", A, "and", B)])
    rollout.generate([showing(C, "Clicked.", role="tool") | {"tool_call_id": "c"}])
    (expected,) = finished(vlm, rollout)

    agent = looking(vlm, kind, "Où? 🙂", A, "and", B)
    agent.step()
    agent.answer({"c": parts(kind, C, "Clicked.")})
    agent.step()
    (trace,) = finished(vlm, agent.rollout)
    assert trace.token_ids.tolist() == expected.token_ids.tolist()
    assert files(trace) == vlm.engine.shown[-1] == [A, B, C]


@both
def test_an_echoed_image_is_not_opened_again_and_a_strategy_can_drop_it(vlm, kind, monkeypatch):
    opened, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda data: opened.append(data) or decode(data))
    strategy = {"trigger": {"images": 3}, "steps": [{"drop_images": {"keep": 1}}]}
    agent, screens = looking(vlm, kind, "Go.", strategy=strategy), list(map(png, range(10, 15)))
    agent.step()
    for screen in screens:
        agent.tell(parts(kind, screen))
        agent.step()
    assert opened == screens
    assert screens[0] not in vlm.engine.shown[-1]
    assert {kind for kind, _ in shape(finished(vlm, agent.rollout))} == {None, "compaction"}


@both
def test_another_image_of_the_same_size_is_a_rewrite(vlm, kind):
    agent = looking(vlm, kind, A, "What is it?")
    agent.step()
    agent.history[0]["content"] = parts(kind, B, "What is it?")
    agent.tell("And now?")
    agent.step()
    first, second = finished(vlm, agent.rollout)
    assert (files(first), files(second), second.boundary.kind) == ([A], [B], "rewrite")


@pytest.mark.parametrize(
    ("kind", "part", "problem"),
    [
        (OpenAIAgent, {"image_url": {"url": "http://127.0.0.1:9/a.png"}}, "fetches no"),
        (OpenAIAgent, {"image_url": "file:///a.png"}, "fetches no"),
        (OpenAIAgent, {"type": "file", "file": {"file_id": "f"}}, "'file'"),
        (OpenAIAgent, OpenAIAgent.image("n@t"), "base64"),
        (OpenAIAgent, OpenAIAgent.image(""), "needs its data"),
        (AnthropicAgent, {"source": {"type": "url", "url": "http://127.0.0.1:9/"}}, "fetches no"),
        (AnthropicAgent, {"source": {"type": "file", "file_id": "f"}}, "fetches no"),
        (AnthropicAgent, AnthropicAgent.image("AAAA"), "Image 1"),
    ],
)
def test_what_is_not_an_image_in_the_request_is_refused(vlm, kind, part, problem):
    agent = looking(vlm, kind)
    agent.history[0]["content"] = [{"type": kind.image("")["type"]} | part]
    with pytest.raises(kind.errors.BadRequestError, match=problem):
        agent.step()
    assert not list(vlm.client.list_calls(agent.rollout.rollout_id))
