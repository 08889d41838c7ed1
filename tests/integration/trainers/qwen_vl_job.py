"""Plays on a small random Qwen2-VL in this process, and scores the batch as a trainer would."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoProcessor, Qwen2VLConfig, Qwen2VLForConditionalGeneration

from compaction import Client, InvalidRequestError, embedded
from compaction.training import make_batch
from tests.support.images import png, showing
from tests.support.qwen_vl import vision_model
from tests.support.stack import user

OPTIONS = {"size": {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}}
DROP = {"trigger": {"images": 4}, "steps": [{"drop_images": {"keep": 1}}]}
TURNS = {
    "screens": [
        [showing("One", png(0, (400, 300)), "and two", png(1))],
        [showing("Saw", png(2), role="tool"), showing(png(3), role="tool")],
        [showing("<tool_response>\n", png(1), "\n</tool_response>")],
    ],
    "text": [[user("Hi.")], [user("More.")]],
}


def random_model(files):
    torch.manual_seed(0)
    text = {
        "vocab_size": files.tokenizer.get_vocab_size(),
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        # So large that a wrong position shows.
        "initializer_range": 0.3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    }
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    config = Qwen2VLConfig(
        text_config=text, vision_config=vision, image_token_id=files.id("<|image_pad|>")
    )
    return Qwen2VLForConditionalGeneration(config).eval()


def play(files, model):
    settings = {"model": str(files.folder), "image_options": OPTIONS, "store": "test.db", "port": 0}
    with embedded.serve(module=model, **settings) as address, Client(address) as client:
        for name, turns in TURNS.items():
            sampling = {"max_tokens": 4, "seed": 0}
            rollout = client.start_rollout(name, strategy=DROP, sampling=sampling)
            for messages in turns:
                rollout.generate(messages)
            rollout.finish(reward=1)
        return list(client.list_groups())


files = vision_model(Path("model").resolve())
model, processor = random_model(files), AutoProcessor.from_pretrained(files.folder)
groups = play(files, model)
batch = make_batch(groups, processor=processor)
ids = torch.from_numpy(batch.input_ids)
with torch.inference_mode():
    logits = model(ids, **batch.image_inputs).logits[:, :-1]
forced = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].numpy()
errors = (np.abs(forced - batch.logprobs[:, 1:]) * batch.loss_mask[:, 1:]).max(axis=1)
found = {
    "errors": errors.tolist(),
    "images": [[image.end - image.start for image in trace.images] for trace in batch.traces],
    "has_positions": batch.position_ids is not None,
    "packed": "",
}
try:
    make_batch(groups, processor=processor, pack_to=1000)
except InvalidRequestError as error:
    found["packed"] = str(error)
Path("outcome.json").write_text(json.dumps(found))
