"""Scores tokens in this process, on transformers."""

from typing import Any

from compaction import v1 as pb
from compaction.chat.pinned import pinned_tokenizer, require_pinned
from compaction.chat.tokenizer import Tokenizer
from compaction.core.errors import EngineFailedError
from compaction.engines.local import load_model, teacher_force


class LocalScorer:
    applies_temperature = True

    def __init__(self, name: str) -> None:
        self._name, self._model = name, load_model(name)
        self._tokenizer: Tokenizer | None = None
        config = self._model.config.get_text_config()
        self.window: int = getattr(config, "max_position_embeddings", None) or 2**31 - 1

    def obstacle(self, settings: pb.RolloutSettings) -> str:
        return "sampled with a LoRA adapter, which takes --engine" if settings.lora else ""

    def score(
        self, settings: pb.RolloutSettings, ids: list[int], temperature: float
    ) -> list[float]:
        self._tokenizer = self._tokenizer or pinned_tokenizer(settings, self._name)
        require_pinned(self._tokenizer, settings)

        def temper(_model: object, _inputs: object, output: Any) -> None:
            output.logits = output.logits.float().div_(temperature)

        try:
            with self._model.register_forward_hook(temper):
                return teacher_force(self._model, ids)
        except (RuntimeError, IndexError) as error:
            raise EngineFailedError(f"The model failed on {len(ids):,} tokens: {error}") from error
