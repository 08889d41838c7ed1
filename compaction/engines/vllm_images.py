"""vLLM expands placeholders itself, so it gets them unexpanded and must echo our prompt."""

from collections.abc import Sequence
from typing import Any

import msgspec

from compaction.core.errors import EngineFailedError
from compaction.core.tokens import Prompt
from compaction.engines.engine import Picture, Sample, unexpanded
from compaction.engines.replies import read_choice
from compaction.images import data_url


class _Echo(msgspec.Struct):
    prompt_token_ids: msgspec.Raw = msgspec.Raw(b"null")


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
        sample = read_choice(body, prompt)
        # As text, because this holds the event loop: neither side's ids are decoded.
        echo = msgspec.json.decode(body, type=_Echo).prompt_token_ids
        if sample.token_ids and msgspec.json.format(echo, indent=-1) != prompt.json():
            raise EngineFailedError("The engine did not echo the prompt with its images expanded.")
    except (EngineFailedError, msgspec.DecodeError) as error:
        raise EngineFailedError(
            f"{error} With images, vLLM's --mm-processor-kwargs must equal our image_options."
        ) from None
    return sample
