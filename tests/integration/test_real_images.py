"""SmolVLM with its real weights: what was recorded is what a trainer computes."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from compaction import Client, embedded
from compaction.images import Processed
from compaction.training import make_batch
from tests.integration.test_real_vllm import ENVIRONMENT, ON_CPU
from tests.support.docs import blocks, run
from tests.support.forcing import TOLERANCE
from tests.support.images import SMOL_VLM, WHOLE, png, processor, showing
from tests.support.stack import serve_process, user

STRATEGY = {"trigger": {"images": 2}, "steps": [{"drop_images": {"keep": 1}}]}


@pytest.fixture(scope="module")
def model():
    return AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32).eval()


def play(address):
    """Two images in separate messages of one turn, and then a boundary that drops them."""
    with Client(address) as client:
        sampling = {"max_tokens": 6, "seed": 0}
        rollout = client.start_rollout("screens", strategy=STRATEGY, sampling=sampling)
        rollout.generate([user("I will show you screens. Say their colours.")])
        rollout.generate([showing("One:", png(0)), showing(png(1, (50, 80), "RGBA"), "And two.")])
        rollout.generate([showing("Three:", png(2, kind="JPEG"))])
        rollout.finish(reward=1)
        (group,) = client.list_groups()
    assert [len(trace.images) for trace in group.traces] == [2, 1]
    assert group.traces[1].boundary.steps[0].name == "drop_images"
    return make_batch([group], processor=processor())


def worst_error(model, batch, **changes):
    ids = torch.from_numpy(batch.input_ids)
    with torch.inference_mode():
        logits = model(ids, **batch.image_inputs | changes).logits[:, :-1]
    forced = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].numpy()
    return np.abs(forced - batch.logprobs[:, 1:])[batch.loss_mask[:, 1:] == 1].max()


def check_the_docs(client, model):
    generating, training = blocks("images.md")
    run(generating, client=client, png_bytes=png())["rollout"].finish(reward=1)
    tools = {"torch": torch, "make_batch": make_batch, "AutoProcessor": AutoProcessor}
    names = run(
        training, groups=list(client.list_groups())[-1:], model=model, MODEL=SMOL_VLM, **tools
    )
    assert names["logits"].shape[:2] == names["batch"].input_ids.shape


def test_in_process_logprobs_match_teacher_forcing(model, tmp_path, monkeypatch):
    seen, process = [], Processed.__init__

    def counted(self, processor, rows, options):
        seen.extend(image.tobytes() for row in rows for image in row if image.getbbox())
        process(self, processor, rows, options)

    settings = {"model": SMOL_VLM, "image_options": WHOLE, "store": tmp_path / "test.db", "port": 0}
    with embedded.serve(sampling={"max_tokens": 6}, **settings) as address:
        batch = play(address)
        monkeypatch.setattr(Processed, "__init__", counted)
        with Client(address) as client:
            rollout = client.start_rollout(sampling={"max_tokens": 1})
            rollout.generate([showing(png(3))])
            rollout.generate([user("Again.")])
            monkeypatch.undo()
            check_the_docs(client, model)
    assert len(seen) == 1, "an image is preprocessed once, however many prompts hold it"

    error = worst_error(model, batch)
    wrong = worst_error(model, batch, pixel_values=-batch.image_inputs["pixel_values"])
    print(f"Largest error in-process: {error:.1e}; with other pixels: {wrong:.1e}")
    assert error < TOLERANCE < wrong / 10


def test_logprobs_on_real_vllm_match_teacher_forcing(model, tmp_path):
    config = tmp_path / "config.yaml"
    limit = '--limit-mm-per-prompt={"image": 3}'
    config.write_text(json.dumps({"image_options": WHOLE, "vllm_args": [*ON_CPU, limit]}))
    arguments = ["--model", SMOL_VLM, "--engine", "vllm", "--config", config, "--port", 0]
    with serve_process(*arguments, "--store", tmp_path / "test.db", env=ENVIRONMENT) as server:
        batch = play(server.address)
    print(f"Largest error on vLLM: {(error := worst_error(model, batch)):.1e}")
    assert error < TOLERANCE
