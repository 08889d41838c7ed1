"""Images, on SmolVLM's real tokenizer, template and processor."""

import base64
import hashlib
import io
import json
import sqlite3
import struct
import threading
import zlib
from contextlib import ExitStack, closing

import pytest
from PIL import Image

from compaction import (
    ContextOverflowError,
    EngineFailedError,
    InvalidRequestError,
    LimitExceededError,
    NotFoundError,
    SettingsMismatchError,
    TemplateRefusedError,
)
from compaction import images as decoding
from compaction import v1 as pb
from compaction.cli.main import main
from compaction.training import make_batch
from tests.support.engine import Say
from tests.support.images import WHOLE, SeeingEngine, VisionModel, png, processor, showing
from tests.support.models import TEMPLATE_FILES
from tests.support.stack import running, user

DROP = {"trigger": {"images": 3}, "steps": [{"drop_images": {"keep": 1}}]}


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:

        def serve(options=WHOLE, engine=None, store="test.db", **settings):
            model = VisionModel()
            seeing = stack.enter_context(
                SeeingEngine(model, **{"options": options} | (engine or {}))
            )
            settings["image_options_json"] = json.dumps(options)
            return stack.enter_context(running(model, seeing, tmp_path / store, **settings))

        yield serve


@pytest.fixture(scope="module")
def vlm(new_store):
    model, store = VisionModel(), new_store()
    with (
        SeeingEngine(model) as engine,
        running(model, engine, store, image_options_json=json.dumps(WHOLE)) as stack,
    ):
        yield stack


def traces_of(stack, rollout):
    return stack.client.get_traces(rollout.rollout_id)


def files(trace):
    return [image.data for image in trace.images]


def stored_images(path):
    with closing(sqlite3.connect(path)) as db:
        return [data for (data,) in db.execute("SELECT data FROM images")]


@pytest.mark.parametrize(
    "options", [WHOLE, {"size": {"longest_edge": 1024}}], ids=["whole", "split"]
)
@pytest.mark.parametrize("template", ["", "smolvlm.jinja"], ids=["own", "parts only"])
def test_a_trace_is_what_the_processor_makes_of_the_conversation(serve, options, template):
    stack = serve(options, chat_template=template and str(TEMPLATE_FILES / template))
    a, b, c = png(0), png(1, (40, 90)), png(2, kind="JPEG")
    first, second = [showing(a, "Où? 🙂", b, "!")], [showing("Now", c), showing(a)]
    rollout = stack.client.start_rollout()
    rollout.generate(first)
    rollout.generate(second)
    (trace,) = traces_of(stack, rollout)

    reply = {"role": "assistant", "content": [{"type": "text", "text": "Fine."}]}
    text = processor().apply_chat_template([*first, reply, *second], add_generation_prompt=True)
    opened = [Image.open(io.BytesIO(data)) for data in (a, b, c, a)]
    expected = processor()(text=[text], images=opened, images_kwargs=options)["input_ids"][0]
    assert (
        trace.token_ids[: trace.spans[1].start].tolist() == expected == stack.engine.log[1].prompt
    )
    assert files(trace) == stack.engine.shown[1] == [a, b, c, a]
    assert trace.image_options == options
    edge = stack.model.id("<fake_token_around_image>")
    for image in trace.images:
        assert image.digest == hashlib.sha256(image.data).digest()
        assert trace.token_ids[image.start] == trace.token_ids[image.end - 1] == edge
        assert not trace.loss_mask[image.start : image.end].any()


def test_drop_images_leaves_a_marker_and_the_tasks_own_image(vlm):
    rollout = vlm.client.start_rollout(strategy=DROP)
    replies = [rollout.generate([showing(f"Screen {n}", png(n))]) for n in range(4)]
    assert [bool(reply.boundary) for reply in replies] == [False, False, False, True]
    boundary = replies[3].boundary
    assert boundary.trigger == "images"
    assert [removed.part for removed in boundary.steps[0].removed] == ["images", "images"]
    assert boundary.tokens_before - boundary.tokens_after > 2 * 50
    old, new = traces_of(vlm, rollout)
    assert files(old) == [png(0), png(1), png(2)]
    assert files(new) == vlm.engine.shown[-1] == [png(0), png(3)]
    assert "Screen 2[An image was removed to save space.]<end" in vlm.engine.prompt()


def test_other_steps_take_images_with_their_messages(vlm):
    for step in ({"drop_turns": {"keep": 1}}, {"clear_tool_results": {"keep": 1}}):
        rollout = vlm.client.start_rollout()
        rollout.generate([user("Go.")])
        rollout.generate([showing("Saw", png(1), role="tool")])
        rollout.generate([showing(png(2), role="tool")], compact={"steps": [step]})
        assert [files(trace) for trace in traces_of(vlm, rollout)] == [[png(1)], [png(2)]]


def test_a_summary_is_written_with_the_images_in_view(vlm):
    rollout = vlm.client.start_rollout(strategy={"steps": [{"summarize": {"keep": 0}}]})
    rollout.generate([user("Go.")])
    rollout.generate([showing(png(1))])
    rollout.generate([showing(png(2))], compact=True)
    assert vlm.engine.shown[-2:] == [[png(1)], [png(2)]]


def test_a_trigger_in_tokens_counts_an_images(vlm):
    strategy = {"trigger": {"tokens": 150}, "steps": [{"drop_images": {"keep": 1}}]}
    rollout = vlm.client.start_rollout(strategy=strategy)
    replies = [rollout.generate([m]) for m in (user("Go."), showing(png(1)), showing(png(2)))]
    assert [reply.boundary and reply.boundary.trigger for reply in replies] == [
        None,
        None,
        "tokens",
    ]


def test_another_image_of_the_same_size_is_a_rewrite(vlm):
    rollout = vlm.client.start_rollout()
    reply = rollout.generate([showing(png(0))]).message
    same = rollout.generate([showing(png(0)), reply, user("More.")], replace_history=True)
    history = [showing(png(1)), reply, user("More."), same.message, user("And?")]
    other = rollout.generate(history, replace_history=True)
    assert (same.boundary, other.boundary.kind) == (None, "rewrite")
    assert [files(trace) for trace in traces_of(vlm, rollout)] == [[png(0)], [png(1)]]


def test_a_whole_transcript_costs_only_its_new_images(serve, monkeypatch):
    stack, decoded, decode = serve(engine={"window": 500}), [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda data: decoded.append(data) or decode(data))
    steps = [{"drop_turns": {"keep": 1}}]
    rollout, history = stack.client.start_rollout(strategy=DROP | {"steps": steps}), []
    shots = [png(n) for n in range(14)]  # Together they would fill the window twice.
    for shot in shots:
        history.append(showing(shot))
        history.append(rollout.generate(history, replace_history=True).message)
    assert decoded == shots
    assert {trace.boundary.kind for trace in traces_of(stack, rollout)[1:]} == {"compaction"}


def test_a_digest_names_only_an_image_of_the_same_rollout(vlm):
    rollout = vlm.client.start_rollout()
    rollout.generate([showing("See", png(7), "this")])
    (call,) = vlm.client.list_calls(rollout.rollout_id)
    rollout.generate(call.messages)
    assert vlm.engine.shown[-1] == [png(7), png(7)]
    with pytest.raises(NotFoundError, match="has no image"):
        vlm.client.start_rollout().generate(call.messages)


def test_an_aborted_generation_goes_on_with_its_images(vlm):
    vlm.engine.say(Say(" Half", aborted=True), " done.<end_of_utterance>")
    assert vlm.client.start_rollout().generate([showing(png())]).content.strip() == "Half done."
    assert vlm.engine.shown[-2:] == [[png()], [png()]]


def test_a_hundred_screenshots_are_stored_and_decoded_once(serve, tmp_path, monkeypatch):
    # With no cache, each call also starts from the store, as after a restart.
    stack, decoded, decode = serve(limits=pb.Limits(cache_bytes=1)), [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda data: decoded.append(data) or decode(data))
    shots = [png(n) for n in range(100)]
    strategy = {"trigger": {"images": 8}, "steps": ["drop_images"]}
    rollout, other = stack.client.start_rollout(strategy=strategy), stack.client.start_rollout()
    for shot in shots:
        rollout.generate([showing(shot)])
    assert decoded == shots
    other.generate([showing(shots[5])])
    assert sorted(stored_images(tmp_path / "test.db")) == sorted(shots)
    assert len(traces_of(stack, rollout)) > 10

    for one, left in ((rollout, [shots[5]]), (other, [])):
        one.finish()
        stack.client.delete_rollouts(rollout_ids=[one.rollout_id])
        assert stored_images(tmp_path / "test.db") == left


def test_other_rollouts_go_on_while_images_are_worked_on(vlm, threads, monkeypatch):
    waiting, free, decode = threading.Semaphore(0), threading.Event(), decoding.decode

    def slow(data):
        waiting.release()
        free.wait()
        return decode(data)

    monkeypatch.setattr(decoding, "decode", slow)
    stuck = [
        threads.submit(vlm.client.start_rollout().generate, [showing(png(n))]) for n in range(12)
    ]
    try:
        assert waiting.acquire(timeout=60)
        assert vlm.client.start_rollout().generate([user("Hi.")]).content
        assert not any(call.done() for call in stuck)
    finally:
        free.set()
    assert all(call.result().content for call in stuck)


def claiming(width, height):
    """A PNG's header, with no pixels behind it."""
    header = b"IHDR" + struct.pack(">II", width, height) + png()[24:29]
    return png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]


def saved(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "colour", "options", "seen"),
    [
        ("RGBA", (9, 9, 9, 0), {}, 255),
        ("L", 9, {"transparency": 9}, 255),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}, 9),
    ],
)
def test_a_trainer_sees_transparency_as_vllm_does(mode, colour, options, seen):
    data = saved(Image.new(mode, (4, 4), colour), **options)
    assert decoding.decode(data).getpixel((0, 0)) == (seen, seen, seen)


def linked(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


BAD = {
    "not an image": (showing(b"hello"), InvalidRequestError, "not a PNG"),
    "empty": (showing(b""), InvalidRequestError, "needs its data"),
    "cut short": (showing(png()[:120]), InvalidRequestError, "corrupt"),
    "another format": (showing(png(kind="TIFF")), InvalidRequestError, "not a PNG"),
    "16 bits": (showing(saved(Image.new("I;16", (9, 9), 900))), InvalidRequestError, "16-bit"),
    "many pixels": (showing(claiming(8000, 8000)), LimitExceededError, "image_pixels"),
    "a bomb": (showing(claiming(60000, 60000)), InvalidRequestError, "too many pixels"),
    "many bytes": (showing(png() + bytes(20 * 2**20)), LimitExceededError, "image_bytes"),
    "a URL": (linked("http://127.0.0.1:1/a.png"), InvalidRequestError, "nothing is fetched"),
    "a path": (linked("a.png"), InvalidRequestError, "nothing is fetched"),
    "in a reply": (showing(png(), role="assistant"), InvalidRequestError, "has no images"),
}


@pytest.mark.parametrize(("message", "error", "cause"), BAD.values(), ids=BAD)
def test_a_bad_image_is_refused_and_changes_nothing(vlm, message, error, cause):
    rollout = vlm.client.start_rollout()
    rollout.generate([user("Go.")])
    with pytest.raises(error, match=cause):
        rollout.generate([showing(png(1)), message])
    rollout.generate([linked("data:image/png;base64," + base64.b64encode(png(2)).decode())])
    (trace,) = traces_of(vlm, rollout)
    assert (files(trace), len(trace.spans)) == ([png(2)], 2)


def test_images_past_the_window_overflow(serve):
    rollout = serve(engine={"window": 300}).client.start_rollout()
    with pytest.raises(ContextOverflowError, match="at least 335"):
        rollout.generate([showing(*map(png, range(50)))])


def test_a_failed_call_stores_no_image(serve, tmp_path):
    stack = serve()
    stack.engine.say(Say(status=500))
    with pytest.raises(EngineFailedError):
        stack.client.start_rollout().generate([showing(png())])
    assert stored_images(tmp_path / "test.db") == []


def test_a_text_only_model_refuses_an_image(qwen):
    with pytest.raises(InvalidRequestError, match="takes only text"):
        qwen.client.start_rollout().generate([showing(png())])


TEMPLATE = """{% for m in LIST %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}
{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}IMAGE{% endif %}{% endfor %}
{% endif %}<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


def with_template(serve, tmp_path, image, order="messages", lead=""):
    (path := tmp_path / "t.jinja").write_text(
        lead + TEMPLATE.replace("IMAGE", image).replace("LIST", order)
    )
    return serve(chat_template=str(path))


def test_a_template_that_drops_a_results_image_is_refused(serve, tmp_path):
    stack = with_template(serve, tmp_path, "{{ '<image>' if m.role == 'user' }}")
    rollout = stack.client.start_rollout()
    rollout.generate([showing(png())])
    with pytest.raises(TemplateRefusedError, match="0 placeholders for 1 images in tool"):
        rollout.generate([showing("Saw", png(1), role="tool")])


def test_a_template_that_reorders_images_is_refused(serve, tmp_path):
    stack = with_template(serve, tmp_path, "<image>", "messages | sort(attribute='role')")
    with pytest.raises(TemplateRefusedError, match="reorders"):
        stack.client.start_rollout().generate([showing(png()), showing(png(1), role="tool")])


def test_a_template_that_numbers_images_counts_on(serve, tmp_path):
    image, lead = "{% set n.n = n.n + 1 %}Picture {{ n.n }}<image>", "{% set n = namespace(n=0) %}"
    stack = with_template(serve, tmp_path, image, lead=lead)
    rollout = stack.client.start_rollout()
    for number in (1, 2, 3):
        rollout.generate([showing(png(number))])
        assert stack.engine.prompt().count(f"Picture {number}") == 1


def test_text_cannot_spell_a_placeholder_and_a_sampled_one_is_not_recorded(vlm):
    rollout = vlm.client.start_rollout()
    vlm.engine.say("<image><end_of_utterance>")
    with pytest.raises(EngineFailedError, match="sampled its image placeholder"):
        rollout.generate([showing("<image>", png())])
    rollout.generate([showing("<image>", png())])
    assert vlm.engine.log[-1].prompt.count(vlm.model.id("<image>")) == 64

    earlier = vlm.client.start_rollout()
    vlm.engine.say("<image><end_of_utterance>")
    earlier.generate([user("Hi.")])
    with pytest.raises(InvalidRequestError, match="placeholder where there is no image"):
        earlier.generate([showing(png())])


def test_an_engine_that_expands_differently_or_does_not_say_fails_the_call(serve):
    stack = serve(engine={"options": {"size": {"longest_edge": 1024}}})
    with pytest.raises(EngineFailedError, match="mm-processor-kwargs"):
        stack.client.start_rollout().generate([showing(png())])
    stack.engine.options = WHOLE
    stack.engine.say(Say(spoil=lambda reply: reply | {"prompt_token_ids": None}))
    with pytest.raises(EngineFailedError, match="did not echo"):
        stack.client.start_rollout().generate([showing(png())])


def test_new_weights_do_not_reuse_an_images_embeddings(serve):
    stack = serve()
    for version in (1, 2):
        stack.client.set_weight_version(version)
        stack.client.start_rollout().generate([showing(png(0), png(1))])
    (a, b), later = stack.engine.uuids[-2:]
    assert a != b
    assert not {a, b} & {*later}
    stack.client.start_rollout().generate([showing(png(0))])
    assert stack.engine.uuids[-1] == later[:1]


def test_vllm_without_its_token_route_is_not_sent_images(serve):
    with pytest.raises(InvalidRequestError, match="enable-scale-out"):
        serve(engine={"shape": "completions"}).client.start_rollout().generate([showing(png())])


def test_an_unknown_image_option_stops_the_start(serve):
    with pytest.raises(InvalidRequestError, match="unknown 'do_splitting'"):
        serve({"do_splitting": False})


def test_batches_carry_the_processors_inputs_or_refuse(vlm):
    for messages in ([showing(png(1), png(2))], [user("None.")], [showing("Long " * 9, png(3))]):
        rollout = vlm.client.start_rollout(run="batch", group_id="g", group_size=3)
        rollout.generate(messages)
        rollout.finish(reward=1)
    groups = list(vlm.client.list_groups(run="batch"))

    def pixels(*numbers):
        opened = [Image.open(io.BytesIO(png(n))) for n in numbers]
        return processor().image_processor([opened], return_tensors="pt", **WHOLE).pixel_values[0]

    padded = make_batch(groups, processor=processor()).image_inputs["pixel_values"]
    assert padded[0].equal(pixels(1, 2))
    assert not padded[1].any()
    assert padded[2, :1].equal(pixels(3))
    packed = make_batch(groups, processor=processor(), pack_to=1000).image_inputs["pixel_values"]
    assert packed[0].equal(pixels(1, 2, 3))

    with pytest.raises(InvalidRequestError, match="Pass the model's processor"):
        make_batch(groups)
    other = type(processor())(processor().image_processor, processor().tokenizer, image_seq_len=9)
    with pytest.raises(SettingsMismatchError, match="other tokens"):
        make_batch(groups, processor=other)


def test_a_batch_refuses_a_placeholder_that_would_take_another_traces_image(vlm):
    vlm.engine.say("<image><end_of_utterance>")
    for message in (user("Hi."), showing(png())):
        rollout = vlm.client.start_rollout(run="stray")
        rollout.generate([message])
        rollout.finish(reward=1)
    with pytest.raises(InvalidRequestError, match="placeholder and no image"):
        make_batch(vlm.client.list_groups(run="stray"), processor=processor())


def test_the_page_shows_each_image_once_and_plan_replays_them(vlm, tmp_path, capsys):
    rollout = vlm.client.start_rollout(run="page", strategy=DROP)
    for number in range(4):
        rollout.generate([showing(png(number))])
    rollout.finish(reward=1)
    page = tmp_path / "page.html"
    main(["show", rollout.rollout_id, "--address", vlm.address, "--html", str(page)])
    html = page.read_text()
    assert [html.count(base64.b64encode(png(n)).decode()) for n in range(4)] == [1] * 4
    assert html.count("67 tokens, shown above") == 1
    assert "&lt;image&gt;" not in html

    (strategy := tmp_path / "drop.yaml").write_text(json.dumps(DROP))
    capsys.readouterr()
    main(["plan", "--run", "page", "--address", vlm.address, "--strategy", str(strategy)])
    tokens = sum(len(trace.token_ids) for trace in traces_of(vlm, rollout))
    assert f" {tokens} " in capsys.readouterr().out
