"""Plays episodes through the real service, on an engine that only repeats their replies."""

import json
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from compaction import v1 as pb
from compaction.chat.imitation import imitate
from compaction.chat.model import ChatModel
from compaction.core.copies import copied
from compaction.core.errors import ContextOverflowError
from compaction.core.limits import Limits
from compaction.core.tokens import WIDTH, Prompt
from compaction.engines.engine import Job, Sample
from compaction.planning.episodes import Episode, Exchange
from compaction.service.pins import Pins
from compaction.service.service import Service
from compaction.store.database import open_database


@dataclass
class Cost:
    """What a strategy costs over some episodes."""

    episodes: int = 0
    # Episodes that ended early, at a prompt or reply that did not fit. They count up to there.
    overflows: int = 0
    summaries: int = 0
    peak_context: int = 0
    prefilled_again: int = 0
    trained_tokens: int = 0
    trace_lengths: list[int] = field(default_factory=list)

    def add(self, other: "Cost") -> None:
        self.episodes += other.episodes
        self.overflows += other.overflows
        self.summaries += other.summaries
        self.peak_context = max(self.peak_context, other.peak_context)
        self.prefilled_again += other.prefilled_again
        self.trained_tokens += other.trained_tokens
        self.trace_lengths += other.trace_lengths


class _Repeater:
    """An engine that samples what it is told to."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.exchange = Exchange(pb.CompactAndGenerateRequest(), [])
        self.write_summary: Callable[[int], list[int]] = lambda _: []
        # The last prompt with its reply, and whether that reply had no room.
        self.tokens, self.cut = Prompt(), False
        self.summaries = 0

    def describe(self) -> str:
        return "a replay"

    async def check(self, sampling: pb.Sampling) -> None:
        """Logprobs play no part in a plan."""

    async def generate(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        ids, reason = self.exchange.reply_ids, self.exchange.finish_reason
        if job.purpose == pb.PURPOSE_SUMMARY:
            ids, reason = self.write_summary(sampling.max_tokens), pb.FINISH_REASON_STOP
            self.summaries += 1
        self.cut = len(ids) > sampling.max_tokens
        if self.cut:
            ids, reason = ids[: sampling.max_tokens], pb.FINISH_REASON_LENGTH
        self.tokens = prompt.extend(ids)
        return Sample(ids, [0.0] * len(ids), reason, pb.LOGPROB_MODE_PROCESSED)

    async def close(self) -> None:
        """It holds nothing."""


@dataclass
class Planner:
    model: ChatModel
    service: Service
    engine: _Repeater
    summary_tokens: int

    async def cost(self, episode: Episode, strategy: pb.Strategy) -> Cost:
        cost, start = Cost(episodes=1), copied(episode.start)
        start.strategy.CopyFrom(strategy)
        await self.service.start_rollout(start)
        self.engine.write_summary, self.engine.summaries = partial(self._filler, start), 0
        played = await self._play(cost, episode)
        cost.summaries = self.engine.summaries
        cost.overflows = int(len(played) < len(episode.exchanges) or self.engine.cut)
        await self._count_traces(cost, start.rollout_id, played)
        await self.service.delete_rollouts(pb.DeleteRolloutsRequest(rollout_ids=[start.rollout_id]))
        return cost

    async def _play(self, cost: Cost, episode: Episode) -> list[Exchange]:
        last_child = {one.request.parent_call_id: one for one in episode.exchanges}
        contexts, played, renamed = {"": Prompt()}, [], dict[str, str]()
        with suppress(ContextOverflowError):
            for exchange in episode.exchanges:
                request = exchange.request
                response = await self._call(episode, exchange, renamed)
                played.append(exchange)
                tokens = contexts[request.call_id] = self.engine.tokens
                cost.peak_context = max(cost.peak_context, tokens.length)
                cost.prefilled_again += _again(
                    contexts[request.parent_call_id], tokens, response.boundary
                )
                if last_child[request.parent_call_id] is exchange:
                    del contexts[request.parent_call_id]
                if self.engine.cut:
                    break
        return played

    async def _call(
        self, episode: Episode, exchange: Exchange, renamed: dict[str, str]
    ) -> pb.CompactAndGenerateResponse:
        self.engine.exchange, request = exchange, copied(exchange.request)
        request.rollout_id = episode.start.rollout_id
        for message in request.messages:
            message.tool_call_id = renamed.get(message.tool_call_id, message.tool_call_id)
        response = await self.service.compact_and_generate(request)
        calls = zip(exchange.tool_call_ids, response.reply.message.tool_calls, strict=False)
        renamed |= {theirs: ours.id for theirs, ours in calls if theirs}
        return response

    async def _count_traces(self, cost: Cost, rollout_id: str, played: list[Exchange]) -> None:
        received = [one.request.call_id for one in played if one.trained]
        excluded = [one.request.call_id for one in played if not one.trained]
        outcome = pb.Outcome(received=pb.CallIds(call_ids=received), excluded_call_ids=excluded)
        await self.service.finish_rollout(
            pb.FinishRolloutRequest(rollout_id=rollout_id, outcome=outcome)
        )
        async for message in self.service.list_traces(pb.ListTracesRequest(rollout_id=rollout_id)):
            if message.trace_count:
                cost.trace_lengths.append(len(message.trace.token_ids) // WIDTH)
                cost.peak_context = max(cost.peak_context, cost.trace_lengths[-1])
                cost.trained_tokens += sum(len(s.logprobs) for s in message.trace.spans) // WIDTH

    def _filler(self, start: pb.StartRolloutRequest, most: int) -> list[int]:
        """A summary of the assumed length, in the model's own form."""
        chat = self.model.chat(
            start.chat_template_kwargs_json, json.loads(start.tools_json or "[]"), 0
        )

        def words(count: int) -> list[int]:
            return imitate(chat, pb.Message(role="assistant", content="a" + " a" * count))

        return words(max(min(self.summary_tokens, most) - len(words(0)), 0))


@asynccontextmanager
async def planner(model: ChatModel, window: int, summary_tokens: int) -> AsyncIterator[Planner]:
    limits, engine = Limits(pb.Limits()), _Repeater(window)
    with tempfile.TemporaryDirectory() as folder:
        db = await open_database(f"{folder}/plan.db")
        service = Service(model, engine, db, Pins(pb.ServerConfig(), model, limits), limits)
        try:
            yield Planner(model, service, engine, summary_tokens)
        finally:
            await service.stop()
            await db.close()


def _again(before: Prompt, after: Prompt, boundary: pb.Boundary) -> int:
    """What a compaction makes an engine with a prefix cache prefill, beyond the new messages."""
    if boundary.kind != pb.BOUNDARY_KIND_COMPACTION:
        return 0
    cached = min(_shared(before, after), boundary.tokens_after)
    return max(boundary.tokens_after - cached - (boundary.tokens_before - before.length), 0)


def _shared(one: Prompt, other: Prompt) -> int:
    """How many ids they begin with alike. Their text is compared, to save decoding it."""
    first, second = (b"".join((*prompt.chunks, b",")) for prompt in (one, other))
    size = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    return first.count(b",", 0, int(differs.argmax()) if differs.any() else size)
