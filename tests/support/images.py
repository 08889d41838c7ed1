"""Images for tests, and an engine that expands their placeholders as vLLM does."""

import base64
import io
import json
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from tests.support.engine import Say, ScriptedEngine
from tests.support.models import Model
from tests.support.stack import running

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One image is then 67 tokens, and not 1,138.
WHOLE = {"do_image_splitting": False, "size": {"longest_edge": 512}}


def png(number=0, size=(96, 64), mode="RGB", kind="PNG"):
    image = Image.new(mode, size, ["red", "green", "blue", "yellow"][number % 4])
    ImageDraw.Draw(image).text((8, 8), str(number), fill="black")
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def showing(*parts, role="user"):
    """A message of text and the bytes of images."""
    kinds = {str: "text", bytes: "image"}
    return {"role": role, "content": [{"type": kinds[type(p)], kinds[type(p)]: p} for p in parts]}


@cache
def processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(SMOL_VLM)


class VisionModel(Model):
    """SmolVLM's own files."""

    def __init__(self):
        self.folder = Path(snapshot_download(SMOL_VLM, allow_patterns=["*.json", "*.txt"]))
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))


class SeeingEngine(ScriptedEngine):
    """Its log holds expanded prompts, and `shown` the files that came with each."""

    def __init__(self, model, options=WHOLE, **settings):
        super().__init__(model, **settings)
        self.options, self.shown, self.uuids = options, [], []
        self.otherwise = lambda prompt: Say(" Fine.<end_of_utterance>")

    async def _sample(self, say, prompt, settings, body):
        urls = [part["url"] for part in body.get("content_parts", ())]
        self.shown.append([base64.b64decode(url.partition(",")[2]) for url in urls])
        self.uuids.append([part["uuid"] for part in body.get("content_parts", ())])
        files, placeholder, expanded = iter(self.shown[-1]), self.model.id("<image>"), []
        for token in prompt:
            data = next(files, None) if token == placeholder else None
            expanded += _expansion(data, json.dumps(self.options)) if data else [token]
        echo = {"prompt_token_ids": expanded} if body.get("return_token_ids") else {}
        spoil = say.spoil or (lambda reply: None)
        echoing = replace(say, spoil=lambda reply: reply.update(echo) or spoil(reply))
        return await super()._sample(echoing, expanded, settings, body)


@contextmanager
def seeing(store, **engine):
    """A server on SmolVLM's files."""
    model = VisionModel()
    with (
        SeeingEngine(model, **engine) as scripted,
        running(model, scripted, store, image_options_json=json.dumps(WHOLE)) as stack,
    ):
        yield stack


@cache
def _expansion(data, options):
    given = {"images_kwargs": json.loads(options), "add_special_tokens": False}
    image = Image.open(io.BytesIO(data))
    return processor()(text=["<image>"], images=[image], **given)["input_ids"][0]
