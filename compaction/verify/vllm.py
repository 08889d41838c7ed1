"""Scores tokens on a vLLM server, as the prompt of a completion."""

import asyncio
import os
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, InvalidRequestError

T = TypeVar("T")

# A paused engine holds a request for as long as it is paused.
_TIMEOUT = aiohttp.ClientTimeout(total=1800, sock_connect=30)


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Card]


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

    def __init__(self, url: str) -> None:
        self._url = _parse_url(url)
        self._name = f"The engine at {self._url.with_user(None)}"
        cards = asyncio.run(self._ask("v1/models", None, _Models)).data
        self._adapters = {card.id for card in cards if card.parent}
        self._models = [card for card in cards if not card.parent]
        if not self._models or not self._models[0].max_model_len:
            raise EngineFailedError(f"{self._name} lists no model with a max_model_len.")
        # vLLM refuses a prompt that leaves no room to sample a token.
        self.window = self._models[0].max_model_len - 1

    def obstacle(self, settings: pb.RolloutSettings) -> str:
        if settings.lora and settings.lora not in self._adapters:
            return f"sampled with the LoRA adapter {settings.lora!r}, which the engine lacks"
        return ""

    def score(
        self, settings: pb.RolloutSettings, ids: list[int], temperature: float
    ) -> list[float]:
        named = [card for card in self._models if settings.model in (card.id, card.root)]
        model = settings.lora or (named or self._models)[0].id
        body = {"model": model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        found = asyncio.run(self._ask("v1/completions", body, _Reply)).choices[0].prompt_logprobs
        try:
            pairs = zip(ids[1:], found[1:], strict=True)
            return [0.0, *((entry or {})[token_id].logprob for token_id, entry in pairs)]
        except (KeyError, ValueError):
            raise EngineFailedError(f"{self._name} scored other tokens than it was sent.") from None

    async def _ask(self, route: str, body: object, kind: type[T]) -> T:
        key = os.environ.get("VLLM_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key and not self._url.user else {}
        method, url = "POST" if body else "GET", self._url / route
        try:
            async with aiohttp.request(
                method, url, json=body, headers=headers, allow_redirects=False, timeout=_TIMEOUT
            ) as response:
                reply = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise EngineFailedError(f"{self._name} is away: {cause}.") from None
        if response.status != 200:
            hint = " Set VLLM_API_KEY to its key." if response.status == 401 else ""
            raise EngineFailedError(
                f"{self._name} answered {response.status}: {reply[:500]!r}{hint}"
            )
        try:
            return msgspec.json.decode(reply, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise EngineFailedError(f"{self._name} does not answer as vLLM: {error}.") from None


def _parse_url(text: str) -> URL:
    try:
        url = URL(text.rstrip("/").removesuffix("/v1") + "/")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequestError("--engine takes a URL such as http://127.0.0.1:8000.")
    return url
