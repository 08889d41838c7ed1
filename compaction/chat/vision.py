"""The tokens that an image's placeholder expands to, by the model's own processor."""

import json
import threading
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any

from PIL import Image

from compaction.chat.files import ModelFiles
from compaction.core.errors import InvalidRequestError
from compaction.core.tokens import pack
from compaction.images import Processed


class Vision:
    """Its methods are slow the first time: transformers is imported only once an image comes."""

    def __init__(self, files: ModelFiles, control_ids: Collection[int], options_json: str) -> None:
        self._name, self.sees, self._control_ids = files.name, files.has_vision, control_ids
        self._options: dict[str, Any] = json.loads(options_json or "{}")
        # A processor's tokenizer fails if two threads set its padding at once.
        self._lock = threading.Lock()
        self.expansion = lru_cache(4096)(self._expand)

    @cached_property
    def placeholder(self) -> int:
        return int(self._processor.tokenizer.convert_tokens_to_ids(self._processor.image_token))

    def process(self, images: list[Image.Image]) -> Processed:
        processor = self._processor
        try:
            with self._lock:
                return Processed(processor, [images], self._options)
        except Exception as error:  # Each model's processor fails in its own way.
            raise InvalidRequestError(f"The model's image processor failed: {error}") from None

    def _expand(self, size: tuple[int, int]) -> bytes:
        """By the size alone, so screenshots share one. Engines and batches check the result."""
        (ids,) = self.process([Image.new("RGB", size)]).token_ids
        if not (ids[0] in self._control_ids and ids[-1] in self._control_ids):
            raise InvalidRequestError(
                "This model's processor puts plain text around an image, which merges with the "
                "text beside it, so the image has no exact place. Its images are not supported."
            )
        return pack(ids)

    @cached_property
    def _processor(self) -> Any:
        name = self._name
        if not self.sees:
            raise InvalidRequestError(f"The model {name!r} takes only text, not images.")
        try:
            from transformers import AutoProcessor

            processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            known = processor.image_processor.valid_kwargs.__annotations__.keys()
        except ImportError as error:
            raise InvalidRequestError(f"Images need the `images` extra: {error}") from None
        except (OSError, ValueError, AttributeError) as error:
            raise InvalidRequestError(f"Cannot load {name!r}'s image processor: {error}") from None
        if unknown := sorted(self._options.keys() - known):  # It would only warn.
            raise InvalidRequestError(
                f"image_options has the unknown {unknown[0]!r}. Known: {', '.join(sorted(known))}."
            )
        return processor
