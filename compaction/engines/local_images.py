"""A prompt's images as the in-process model's inputs. Each is preprocessed once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from cachetools import LRUCache
from PIL import Image

from compaction.core.errors import EngineFailedError
from compaction.engines.engine import Picture, unexpanded
from compaction.images import Processed, decode

_CACHE_BYTES = 2**31

Process = Callable[[list[Image.Image]], Processed]


class ImageInputs:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._done: LRUCache[bytes, Processed] = LRUCache(_CACHE_BYTES, _size)

    def of(self, ids: list[int], pictures: Sequence[Picture]) -> dict[str, Any]:
        unexpanded(ids, pictures)  # For its check.
        each = [self._one(picture) for picture in pictures]
        for picture, processed in zip(pictures, each, strict=True):
            if processed.token_ids != [ids[picture.start : picture.end]]:
                raise EngineFailedError("An image has other tokens than its size led to expect.")
        joined = {
            name: torch.cat([one.tensors[name] for one in each], axis)
            for name, axis in self._axes.items()
        }
        return joined | each[0].token_types([ids])

    def _one(self, picture: Picture) -> Processed:
        if picture.digest not in self._done:
            self._done[picture.digest] = self._process([decode(picture.data)])
        return self._done[picture.digest]

    @cached_property
    def _axes(self) -> dict[str, int]:
        """Along which each input grows with one more image."""
        one, two = (self._process([Image.new("RGB", (64, 64))] * n).tensors for n in (1, 2))
        return {
            name: next(n for n, size in enumerate(one[name].shape) if size != two[name].shape[n])
            for name in one
        }


def _size(processed: Processed) -> int:
    return sum(tensor.nbytes for tensor in processed.tensors.values())
