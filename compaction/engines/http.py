"""An engine behind HTTP. All kinds share this; a Mapping says how each one's requests look."""

import asyncio
import time
from contextlib import suppress

from msgspec.structs import replace

from compaction import v1 as pb
from compaction.core import sampling as sampling_rules
from compaction.core.errors import (
    EngineFailedError,
    InvalidRequestError,
    LogprobModeError,
    UnavailableError,
)
from compaction.core.tokens import Prompt
from compaction.engines import modes
from compaction.engines.dynamo import Dynamo
from compaction.engines.engine import ABORTED, UNNAMED, Job, PausedError, Sample, check_sample
from compaction.engines.mapping import Known, Mapping
from compaction.engines.salt import Salt
from compaction.engines.server import Address, Server
from compaction.engines.sglang import Sglang
from compaction.engines.trtllm import TrtLlm
from compaction.engines.vllm import Vllm

KINDS: dict[str, type[Mapping]] = {
    "vllm": Vllm,
    "sglang": Sglang,
    "trtllm": TrtLlm,
    "dynamo": Dynamo,
}

# No reply says which logprob mode made it, and a restart can change the mode. A restart takes
# longer than this, so after so long a silence the mode and the weights' version are found again.
# A restart also breaks connections, so a request in flight counts as no silence.
_TRUSTED_SECONDS = 10
_CHECK_SECONDS = 5
_CONNECT_SECONDS = 60


class HttpEngine:
    window = 0

    def __init__(self, url: str, known: Known, reuse_prefix_cache: bool) -> None:
        address = Address.parse(url)
        self._known, self._reuse = known, reuse_prefix_cache
        self._mapping = _kind(address, reuse_prefix_cache)(Server(address), known)
        self.name = address.public
        self.answered_at = time.monotonic()
        self._salt, self._epoch, self._names_weights = Salt(), "", False
        self._applied: modes.Applied | None = None
        self._trusted_until, self._in_flight = 0.0, 0
        self._probing = asyncio.Lock()

    async def connect(self) -> None:
        """Finds the model's name, the window and the logprob mode."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                self.window = await self._mapping.connect()
                await self._find_mode()
        except TimeoutError:
            raise PausedError(
                f"The engine at {self.name} sampled no token in {_CONNECT_SECONDS} s. Is it paused?"
            ) from None

    def describe(self) -> str:
        mapping = self._mapping
        logprobs = "not reached yet" if self._applied is None else modes.describe(self._applied)
        return f"{mapping.name} at {self.name} ({mapping.route}), window {self.window}, {logprobs}"

    async def check(self, sampling: pb.Sampling) -> None:
        """By what is known, so that a paused engine holds up no rollout's start.

        Every generation is checked again.
        """
        self._require_able(sampling, Job())
        if self._applied is None:
            return
        try:
            self._mode(sampling)
        except LogprobModeError:  # The user may have done what the error said.
            with suppress(UnavailableError, EngineFailedError, TimeoutError):
                await asyncio.wait_for(self._find_mode(), _CHECK_SECONDS)
            self._mode(sampling)

    async def generate(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        if job.epoch != self._epoch:
            self._epoch, self._trusted_until = job.epoch, 0
        while True:
            if not self._trusted():
                await self._refresh()
                await job.confirm()
            self._require_able(sampling, job)
            mode, salt = self._mode(sampling), self._salt
            sample = await self._sample(prompt, sampling, job)
            if self._reuse or not salt.is_stale(sample):
                return replace(sample, logprob_mode=mode, names_weights=self._names_weights)
            await job.confirm()

    async def ping(self) -> None:
        """Returns once the engine has sampled a token."""
        await (self.connect() if self._applied is None else self._probe(pb.Sampling(top_k=1)))

    async def close(self) -> None:
        await self._mapping.server.close()

    def _require_able(self, sampling: pb.Sampling, job: Job) -> None:
        blind = job.images and not self._mapping.takes_images
        if reason := "cannot be sent images." if blind else self._mapping.cannot(sampling, job):
            raise InvalidRequestError(f"{self._mapping.name} at {self.name} {reason}")

    def _mode(self, sampling: pb.Sampling) -> pb.LogprobMode:
        assert self._applied is not None
        mapping = self._mapping
        return modes.mode_of(sampling, self._applied, mapping.for_processed, mapping.for_raw)

    def _trusted(self) -> bool:
        if not self._in_flight and time.monotonic() > self._trusted_until:
            self._trusted_until = 0
        return self._trusted_until > 0

    async def _refresh(self) -> None:
        """A paused engine answers the probe only once it has its new weights."""
        find = self.connect if self._applied is None else self._find_mode
        try:
            async with asyncio.timeout(_CONNECT_SECONDS), self._probing:
                if not self._trusted():
                    await find()
        except TimeoutError:  # One lost probe must not hold up every call.
            await find()

    async def _find_mode(self) -> None:
        self._applied = await self._mapping.find_applied(self._probe)
        self._trusted_until = time.monotonic() + _TRUSTED_SECONDS

    async def _probe(self, settings: pb.Sampling) -> float:
        sampling = sampling_rules.resolve(pb.Sampling(max_tokens=1))
        sampling.MergeFrom(settings)
        sample = await self._sample(Prompt().extend(self._known.ids), sampling, Job())
        if not sample.logprobs:
            raise PausedError(f"The engine at {self.name} is paused.")
        return sample.logprobs[0]

    async def _sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        salt = self._salt
        self._in_flight += 1
        try:
            text = "" if self._reuse else salt.text + job.epoch
            sample = await self._mapping.sample(prompt, sampling, job, text)
        except UnavailableError:
            self._trusted_until = 0
            raise
        finally:
            self._in_flight -= 1
        self.answered_at = time.monotonic()
        check_sample(sample, sampling, self._known.vocab_size)
        self._names_weights |= any(span.version != UNNAMED for span in sample.weight_versions)
        if salt is self._salt:  # A late reply from older weights must not bring their salt back.
            self._salt = salt.after(sample)
        if sample.finish_reason == ABORTED:
            self._trusted_until = 0
        elif self._trusted_until:
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
        return sample


def _kind(address: Address, reuse_prefix_cache: bool) -> type[Mapping]:
    if (kind := KINDS.get(address.kind)) is None:
        raise InvalidRequestError(
            f"{address.kind!r} is no kind of engine. Kinds: {', '.join(KINDS)}."
        )
    for option in address.url.query.keys() - kind.options:
        raise InvalidRequestError(f"The URL of {kind.name} takes no option {option!r}.")
    if not (reuse_prefix_cache or kind.takes_salt):
        raise InvalidRequestError(
            f"{kind.name} takes no cache salt, so new weights could reuse a prefix cache that "
            "older ones filled. Turn its cache off, or clear it at each update, and set "
            "reuse_prefix_cache: true."
        )
    return kind
