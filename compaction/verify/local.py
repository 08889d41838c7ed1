"""Scores tokens in this process, on transformers."""

from functools import cached_property
from typing import Any

from transformers import AutoProcessor

from compaction import Trace
from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.pinned import pinned_tokenizer, require_pinned
from compaction.chat.tokenizer import Tokenizer
from compaction.core.errors import EngineFailedError, InvalidRequestError
from compaction.engines.local import load_model, teacher_force, window_of
from compaction.training.images import processor_inputs


class LocalScorer:
    applies_temperature = True

    def __init__(self, name: str) -> None:
        self.sees_images = read_model(name).has_vision
        self._name, self._model = name, load_model(name, self.sees_images)
        self._tokenizer: Tokenizer | None = None

    def window(self, settings: pb.RolloutSettings) -> int:
        return window_of(self._model)

    def obstacle(self, settings: pb.RolloutSettings) -> str:
        return "sampled with a LoRA adapter, which takes --engine" if settings.lora else ""

    def score(
        self, settings: pb.RolloutSettings, trace: Trace, end: int, temperature: float
    ) -> list[float]:
        self._tokenizer = self._tokenizer or pinned_tokenizer(settings, self._name)
        require_pinned(self._tokenizer, settings)
        ids, images = trace.token_ids[:end].tolist(), {}
        if trace.images and trace.images[0].start < end:
            # The model wants a place for every image that it is given, so nothing is cut off.
            ids, images = trace.token_ids.tolist(), processor_inputs([trace], self._processor)

        def temper(_model: object, _inputs: object, output: Any) -> None:
            output.logits = output.logits.float().div_(temperature)

        try:
            with self._model.register_forward_hook(temper):
                return teacher_force(self._model, ids, **images)[:end]
        except (RuntimeError, IndexError, ValueError) as error:
            raise EngineFailedError(f"The model failed on {len(ids):,} tokens: {error}") from error

    @cached_property
    def _processor(self) -> Any:
        try:
            return AutoProcessor.from_pretrained(self._name, trust_remote_code=False)
        except (ImportError, OSError, ValueError) as error:
            raise InvalidRequestError(f"Cannot load {self._name!r}'s processor: {error}") from None
