"""A vLLM server, over HTTP."""

import asyncio
import os
import time
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from compaction import v1 as pb
from compaction.core import sampling as sampling_rules
from compaction.core.errors import EngineFailedError, InvalidRequestError, UnavailableError
from compaction.core.tokens import Prompt
from compaction.engines.engine import ABORTED, Job, PausedError, Sample, check_sample
from compaction.engines.salt import Salt
from compaction.engines.vllm_wire import COMPLETIONS, GENERATE, read_reply, request_body

# vLLM closes idle connections after 5 s; reusing one just then fails the request.
_KEEPALIVE_SECONDS = 3
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=60)
# No reply says which logprob mode made it, and a restart can change the mode. A restart takes
# longer than this, so after so long a silence the mode and the weights' version are found again.
_TRUSTED_SECONDS = 10
_AWAY = {429: PausedError, 502: UnavailableError, 503: PausedError, 504: UnavailableError}
_NO_ROUTE = {403, 404, 405}


class Known(NamedTuple):
    """What the service knows of the model, for finding out about an engine."""

    model: str
    vocab_size: int
    # Some text, and its ids. The token that follows it should be uncertain.
    text: str
    ids: list[int]


class _RefusedError(EngineFailedError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class VllmEngine:
    window = 0

    def __init__(self, url: str, known: Known, reuse_prefix_cache: bool) -> None:
        self._url, self._known, self._name = parse_url(url), known, public_url(url)
        self._salt, self._epoch, self._reuse = Salt(), "", reuse_prefix_cache
        self._model, self._route = known.model, GENERATE
        self._mode = pb.LOGPROB_MODE_UNSPECIFIED
        self._trusted_until = 0.0
        self._probing = asyncio.Lock()
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key and not self._url.user else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def connect(self) -> None:
        """Finds the model's name, the window, the route and the logprob mode."""
        await self._find_model()
        await self._compare_tokenizers()
        try:
            await self._find_mode()
        except _RefusedError as error:
            if error.status not in _NO_ROUTE:
                raise
            self._route = COMPLETIONS
            await self._find_mode()

    def describe(self) -> str:
        mode = pb.LogprobMode.Name(self._mode).removeprefix("LOGPROB_MODE_").lower()
        return (
            f"vLLM at {self._name}{self._route.lstrip('/')}, window {self.window}, {mode} logprobs"
        )

    async def check(self, sampling: pb.Sampling) -> None:
        if sampling_rules.reshaping(sampling):
            await self._refresh()
        sampling_rules.check_logprob_mode(sampling, self._mode)

    async def generate(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        if job.epoch != self._epoch:
            self._epoch, self._trusted_until = job.epoch, 0
        while True:
            await self._refresh()
            sampling_rules.check_logprob_mode(sampling, self._mode)
            salt = self._salt
            sample = await self._sample(prompt, sampling, job)
            if self._reuse or not salt.is_stale(sample):
                return sample

    async def close(self) -> None:
        await self._session.close()

    async def _refresh(self) -> None:
        """A paused engine answers the probe only once it has its new weights."""
        if time.monotonic() > self._trusted_until:
            async with self._probing:
                if time.monotonic() > self._trusted_until:
                    await (self._find_mode() if self._mode else self.connect())

    async def _sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        salt = self._salt
        text = "" if self._reuse else salt.text + job.epoch
        body = request_body(self._route, self._model, prompt, sampling, job, text)
        sample = read_reply(await self._request(self._route, body), prompt, self._mode)
        check_sample(sample, sampling, self._known.vocab_size)
        if salt is self._salt:  # A late reply from older weights must not bring their salt back.
            self._salt = salt.after(sample)
        if sample.finish_reason == ABORTED:
            self._trusted_until = 0
        elif time.monotonic() <= self._trusted_until:
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
        return sample

    async def _find_model(self) -> None:
        listed = await self._json("/v1/models", None)
        models = [card for card in listed.get("data") or () if not card.get("parent")]
        named = [card for card in models if self._known.model in (card["id"], card.get("root"))]
        card: dict[str, Any] = next(iter(named or models), {})
        if not card.get("max_model_len"):
            raise EngineFailedError(f"{self._name}v1/models lists no model with a max_model_len.")
        self._model, self.window = card["id"], card["max_model_len"]

    async def _compare_tokenizers(self) -> None:
        """Ids mean nothing to an engine that runs another model than --model names."""
        asked = {"model": self._model, "prompt": self._known.text, "add_special_tokens": False}
        try:
            theirs = (await self._json("/tokenize", msgspec.json.encode(asked))).get("tokens")
        except EngineFailedError:  # Gateways and --tokens-only servers have no tokenizer.
            return
        if theirs is not None and theirs != self._known.ids:
            raise InvalidRequestError(
                f"The engine at {self._name} serves {self._model!r}, whose tokenizer is not that "
                f"of {self._known.model!r}. Pass the engine's model as --model."
            )

    async def _find_mode(self) -> None:
        """With top_k=1 the sampled token is certain, so only a processed logprob is 0."""
        sampling = sampling_rules.resolve(pb.Sampling(top_k=1, max_tokens=1))
        sample = await self._sample(Prompt().extend(self._known.ids), sampling, Job())
        if not sample.logprobs:
            raise PausedError(f"The engine at {self._name} is paused.")
        self._mode = pb.LOGPROB_MODE_RAW if sample.logprobs[0] else pb.LOGPROB_MODE_PROCESSED
        self._trusted_until = time.monotonic() + _TRUSTED_SECONDS

    async def _json(self, route: str, body: bytes | None) -> dict[str, Any]:
        try:
            reply = await self._request(route, body, timeout=_CONTROL_TIMEOUT)
            return msgspec.json.decode(reply, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise EngineFailedError(f"{self._name} does not answer as vLLM: {error}.") from None

    async def _request(self, route: str, body: bytes | None, **options: Any) -> bytes:
        method, url = "POST" if body else "GET", self._url / route.lstrip("/")
        try:
            request = self._session.request(
                method, url, data=body, allow_redirects=False, **options
            )
            async with request as response:
                reply = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            self._trusted_until = 0
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise UnavailableError(f"The engine at {self._name} is away: {cause}.") from None
        if response.status == 200:
            return reply
        said = f"The engine at {self._name} answered {response.status}: {reply[:500]!r}"
        if response.status in _AWAY:
            self._trusted_until = 0
            raise _AWAY[response.status](said)
        hint = " Set VLLM_API_KEY to its key." if response.status == 401 else ""
        raise _RefusedError(said + hint, response.status)


def public_url(text: str) -> str:
    """For errors, logs and listings, which must not show a password."""
    return str(parse_url(text).with_user(None))


def parse_url(text: str) -> URL:
    try:
        url = URL(text.rstrip("/").removesuffix("/v1") + "/")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequestError("An engine is `vllm`, or a URL such as http://127.0.0.1:8000.")
    return url
