"""Scores tokens on a vLLM server, as the prompt of a completion."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import aiohttp
import msgspec

from compaction import Trace
from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, InvalidRequestError
from compaction.engines.mapping import Card, Cards, Known
from compaction.engines.server import Address, Server
from compaction.engines.vllm import COMPLETIONS, Vllm

T = TypeVar("T")

# A paused engine holds a request for as long as it is paused.
_TIMEOUT = aiohttp.ClientTimeout(total=1800, sock_connect=30)


class _Logprob(msgspec.Struct, gc=False):
    logprob: float


class _Choice(msgspec.Struct):
    # For each token, by its id. The first token has none.
    prompt_logprobs: list[dict[int, _Logprob] | None]


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]


class VllmScorer:
    # Prompt tokens pass through no sampling setting, whatever --logprobs-mode says.
    applies_temperature = False
    # The route that gives prompt logprobs takes only text.
    sees_images = False

    def __init__(self, url: str) -> None:
        if url == "vllm":  # Only `serve` starts one.
            raise InvalidRequestError("--engine takes the URL of a vLLM server that is running.")
        self._address = Address.parse(url)
        if self._address.kind != "vllm":
            raise InvalidRequestError("--engine recomputes logprobs on vLLM only. Use --model.")
        self._name = f"The engine at {self._address.public}"
        cards = self._run(lambda server: server.ask("/v1/models", Cards)).data
        self._adapters = {card.id for card in cards if card.parent}
        self._cards: dict[str, Card] = {}

    def window(self, settings: pb.RolloutSettings) -> int:
        if not (longest := self._card(settings).max_model_len):
            raise EngineFailedError(f"{self._name} lists no model with a max_model_len.")
        # vLLM refuses a prompt that leaves no room to sample a token.
        return longest - 1

    def obstacle(self, settings: pb.RolloutSettings) -> str:
        if settings.lora and settings.lora not in self._adapters:
            return f"sampled with the LoRA adapter {settings.lora!r}, which the engine lacks"
        return ""

    def score(
        self, settings: pb.RolloutSettings, trace: Trace, end: int, temperature: float
    ) -> list[float]:
        ids = trace.token_ids[:end].tolist()
        model = settings.lora or self._card(settings).id
        asked = {"model": model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        body = msgspec.json.encode(asked)
        reply = self._run(lambda server: server.request(COMPLETIONS, body, timeout=_TIMEOUT))
        try:
            found = msgspec.json.decode(reply, type=_Reply).choices[0].prompt_logprobs
            pairs = zip(ids[1:], found[1:], strict=True)
            return [0.0, *((entry or {})[token_id].logprob for token_id, entry in pairs)]
        except (msgspec.DecodeError, KeyError, ValueError):
            raise EngineFailedError(f"{self._name} did not score the tokens it was sent.") from None

    def _card(self, settings: pb.RolloutSettings) -> Card:
        """The model that the service would sample this rollout from."""
        if settings.model not in self._cards:
            known = Known(settings.model, vocab_size=0, text="", ids=[])
            self._cards[settings.model] = self._run(lambda at: Vllm(at, known).find_model())
        return self._cards[settings.model]

    def _run(self, request: Callable[[Server], Awaitable[T]]) -> T:
        async def once() -> T:
            server = Server(self._address)
            try:
                return await request(server)
            finally:
                await server.close()

        return asyncio.run(once())
