"""Samples one reply, through any number of pauses and weight updates."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from compaction import v1 as pb
from compaction.core.copies import copied
from compaction.core.errors import UnavailableError
from compaction.core.tokens import Prompt
from compaction.engines import experts
from compaction.engines.engine import ABORTED, UNNAMED, Engine, Job, PausedError, Sample
from compaction.service.engine_state import EngineState, OutdatedError

_PAUSE_SECONDS = 0.5

Decode = Callable[[Sequence[int]], str]


@dataclass
class Sampled:
    """The pieces that an engine has returned for one reply, joined."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: pb.FinishReason = ABORTED
    logprob_mode: pb.LogprobMode = pb.LOGPROB_MODE_UNSPECIFIED
    weight_versions: list[pb.WeightVersion] = field(default_factory=list)
    routed_experts: list[bytes] = field(default_factory=list)

    def add(self, piece: Sample, count: int, declared: str) -> None:
        """Takes the piece's first `count` tokens. `declared` is the trainer's version."""
        offset = len(self.token_ids)
        self.token_ids += piece.token_ids[:count]
        self.logprobs += piece.logprobs[:count]
        self.finish_reason, self.logprob_mode = piece.finish_reason, piece.logprob_mode
        unnamed = ("",) if piece.names_weights else ("", UNNAMED)
        for span in piece.weight_versions or [pb.WeightVersion(end=count)]:
            version = declared if declared and span.version in unnamed else span.version
            if version and span.start < count:
                self._name(version, offset + span.start, offset + min(span.end, count))

    def _name(self, version: str, start: int, end: int) -> None:
        spans = self.weight_versions
        if spans and (spans[-1].version, spans[-1].end) == (version, start):
            spans[-1].end = end
        else:
            spans.append(pb.WeightVersion(version=version, start=start, end=end))


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    state: EngineState
    decode: Decode

    async def sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sampled:
        sampled = Sampled()
        while sampled.finish_reason == ABORTED:
            try:
                await self._go_on(sampled, prompt, sampling, job)
            except OutdatedError:
                continue
            except UnavailableError as error:
                # With nothing sampled yet, the client's retry can do the waiting.
                if not (sampled.token_ids or isinstance(error, PausedError)):
                    raise
                await asyncio.sleep(random.uniform(0.1, 1) * _PAUSE_SECONDS)
        return sampled

    async def _go_on(self, sampled: Sampled, prompt: Prompt, whole: pb.Sampling, job: Job) -> None:
        state, done = await self.state.settled(), sampled.token_ids
        prompt = prompt.extend(done)
        first = prompt.length - 1 if done else job.experts_from
        confirm = partial(self.state.confirm, state.epoch)
        job = job._replace(epoch=state.epoch, experts_from=first, confirm=confirm)
        piece = await self.engine.generate(prompt, _rest(whole, len(done)), job)
        ids = piece.token_ids
        # These penalties count only the reply's own tokens, so a second piece would forget some.
        penalized = whole.presence_penalty or whole.frequency_penalty
        if piece.finish_reason == ABORTED and (penalized or not ids):
            raise PausedError("The engine aborted the generation.")

        stop = self._stop_at_seam(done, ids, whole.stop) if done and whole.stop else 0
        if whole.routed_experts:
            rows = experts.aligned(piece.routed_experts, first, prompt.length + len(ids))
            unused = len(ids) - (stop or len(ids))
            sampled.routed_experts.append(experts.to_npy(rows[: len(rows) - unused]))
        sampled.add(piece, stop or len(ids), state.weight_version)
        if stop or (piece.finish_reason == ABORTED and ids[-1] in whole.stop_token_ids):
            sampled.finish_reason = pb.FINISH_REASON_STOP
        elif piece.finish_reason == ABORTED and len(sampled.token_ids) == whole.max_tokens:
            sampled.finish_reason = pb.FINISH_REASON_LENGTH

    def _stop_at_seam(self, done: list[int], ids: Sequence[int], stops: Sequence[str]) -> int:
        """How many of `ids` end a stop string that began in `done`, where no engine looks; or 0."""
        reach = max(len(stop.encode()) for stop in stops)  # A token is at least one byte.
        for count in range(1, min(reach, len(ids)) + 1):
            text = self.decode([*done[-reach - 1 :], *ids[:count]])
            if any(stop in text for stop in stops):
                return count
        return 0


def _rest(whole: pb.Sampling, done: int) -> pb.Sampling:
    if not done:
        return whole
    rest = copied(whole)
    rest.max_tokens -= done
    if rest.HasField("seed"):  # The same seed would draw the first piece's random numbers again.
        rest.seed += done
    return rest
