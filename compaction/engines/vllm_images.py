"""vLLM expands placeholders itself, so it gets them unexpanded and must echo our prompt."""

from collections.abc import Sequence
from typing import Any

import msgspec

from compaction.core.errors import EngineFailedError
from compaction.core.tokens import Prompt
from compaction.engines.engine import Picture, Sample, unexpanded
from compaction.engines.replies import read_choice
from compaction.images import data_url


def request(fields: dict[str, Any], prompt: Prompt, pictures: Sequence[Picture]) -> bytes:
    # vLLM caches an image's embeddings by its uuid alone, so that must change with the weights.
    salt = fields["cache_salt"] or ""
    parts = [
        {"type": "image_url", "url": data_url(p.data), "uuid": p.digest.hex() + salt}
        for p in pictures
    ]
    ids = unexpanded(prompt.ids(), pictures)
    return msgspec.json.encode(
        fields | {"token_ids": ids, "content_parts": parts, "return_token_ids": True}
    )


def read(body: bytes, prompt: Prompt) -> Sample:
    try:
        return read_choice(body, prompt, must_echo=True)
    except EngineFailedError as error:
        raise EngineFailedError(
            f"{error} With images, vLLM's --mm-processor-kwargs must equal our image_options."
        ) from None
