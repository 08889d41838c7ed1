"""One generation: from a drafted prompt, through the engine, to the record of a call."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.chat.model import ChatModel
from compaction.chat.replies import Read, read_raw, read_reply
from compaction.core import sampling as sampling_rules
from compaction.core.context import Context
from compaction.core.errors import ContextOverflowError, EngineFailedError, LimitExceededError
from compaction.core.limits import Limits
from compaction.core.tokens import pack, pack_logprobs, unpack
from compaction.engines.engine import Engine, Job, Picture
from compaction.service.cache import Cache
from compaction.service.gate import Gate
from compaction.service.metrics import Metrics
from compaction.service.prompts import Draft
from compaction.service.sampler import Sampled, Sampler
from compaction.store.database import Database
from compaction.store.rollouts import Row

# Images by their digests.
Files = Mapping[bytes, bytes]


@dataclass(frozen=True)
class Parts:
    model: ChatModel
    engine: Engine
    sampler: Sampler
    db: Database
    cache: Cache
    gate: Gate
    limits: Limits
    metrics: Metrics

    @property
    def window(self) -> int:
        return self.limits.usable(self.engine.window)

    def room(self, tokens: int, reserved: int, how_many: str = "") -> int:
        """How many tokens may be sampled after a prompt of `tokens`."""
        if tokens + reserved >= self.engine.window:
            summary = f", of which {reserved} are kept for a summary" if reserved else ""
            raise ContextOverflowError(
                f"The prompt has {how_many}{tokens} tokens, which leaves no room in the window of "
                f"{self.engine.window}{summary}. Compact, send less, or finish as overlong."
            )
        self.limits.check("trace_tokens", tokens + reserved + 1, "Tokens in the trace")
        return self.window - reserved - tokens


class Made(NamedTuple):
    record: pb.CallRecord
    context: Context
    # Spent on the engine, or waiting for it.
    seconds: float


@dataclass(frozen=True)
class Generator:
    """Generates in one conversation, and changes nothing. `chat` is None for token ids."""

    parts: Parts
    row: Row
    settings: pb.RolloutSettings
    chat: Chat | None
    # The images that are not committed yet.
    files: Files = field(default_factory=dict)

    async def generate(
        self, parent: Context, draft: Draft, record: pb.CallRecord, sampling: pb.Sampling, room: int
    ) -> Made:
        """Completes `record`, which so far says what the call is and where it stands."""
        call, model = record.call, self.parts.model
        most = min(sampling.max_tokens or room, room)
        sampling = sampling_rules.for_call(sampling, most, self.row.rollout_id, call.call_id)
        stop_ids = self.chat.stop_ids if self.chat else model.stop_ids
        sampling.stop_token_ids[:] = sorted(stop_ids.union(sampling.stop_token_ids))

        pictures = await self._pictures(parent, draft)
        began = time.monotonic()
        sample = await self._sample(draft, sampling, call.purpose, pictures)
        self.parts.metrics.engine_seconds.observe(seconds := time.monotonic() - began)
        read = self._read(parent, draft, sampling, sample, call.call_id)
        call.conversation_id = parent.conversation_id or call.call_id
        call.conversation_name = parent.conversation_name or call.conversation_name
        text = model.tokenizer.text(sample.token_ids) if draft.added.goes_on else read.text
        _record_prompt(call, draft, sampling)
        _record_reply(call, sample, read, text)
        record.opening, record.goes_on = draft.added.opening, draft.added.goes_on
        record.written.CopyFrom(read.written)
        record.raw = self.chat is None
        record.progress.image_bytes = sum(len(picture.data) for picture in pictures)

        context = parent.after(record, draft.prompt.extend(sample.token_ids))
        size = context.stored_bytes + record.progress.image_bytes
        self.parts.limits.check("message_bytes", size, "Bytes in the trace's calls and images")
        if pictures and pictures[0].placeholder in sample.token_ids:
            raise EngineFailedError(
                "The model sampled its image placeholder, which a trainer would take for part of "
                "an image. Nothing was recorded. Call again."
            )
        return Made(record, context, seconds)

    async def _pictures(self, parent: Context, draft: Draft) -> list[Picture]:
        whole = len(draft.added.ids) == draft.prompt.length
        pictures = []
        for image in (*(() if whole else parent.images), *draft.added_images):
            digest, placeholder = image.digest, self.parts.model.vision.placeholder
            data = self.files.get(digest) or await self.parts.cache.image(self.row, digest)
            pictures.append(Picture(digest, data, image.start, image.end, placeholder))
        return pictures

    async def _sample(
        self, draft: Draft, sampling: pb.Sampling, purpose: pb.Purpose, pictures: list[Picture]
    ) -> Sampled:
        seconds = self.parts.limits.values.generation_seconds
        # The model took the parent's last token as input only now, so its routing is this call's.
        known = max(draft.prompt.length - len(draft.added.ids) - 1, 0)
        row, lora = self.row, self.settings.lora
        job = Job(row.rollout_id, row.group_id, purpose, lora, experts_from=known, images=pictures)
        try:
            async with asyncio.timeout(seconds):
                return await self.parts.sampler.sample(draft.prompt, sampling, job)
        except TimeoutError:
            raise LimitExceededError(
                f"The generation ran past the limit of {seconds:g} s (limits.generation_seconds)."
            ) from None

    def _read(
        self, parent: Context, draft: Draft, sampling: pb.Sampling, sample: Sampled, call_id: str
    ) -> Read:
        ids = sample.token_ids
        if self.chat is None:
            return read_raw(self.parts.model.tokenizer, ids, sampling)
        if draft.added.goes_on:
            ids = [*unpack((draft.history or parent.history)[-1].token_ids), *ids]
        return read_reply(
            self.chat, ids, draft.added.opening, sampling, f"{self.row.rollout_id}/{call_id}"
        )


# Invariant 1: the ids that went to the engine and came back are stored as they are. Fields are
# set in place, because a constructor serializes and parses each message that it is given.


def _record_prompt(call: pb.Call, draft: Draft, sampling: pb.Sampling) -> None:
    call.added_token_ids, call.usage.prompt_tokens = pack(draft.added.ids), draft.prompt.length
    call.messages.extend(draft.messages)
    call.sampling.CopyFrom(sampling)
    if draft.boundary is not None:
        call.boundary.CopyFrom(draft.boundary)
    for image in draft.added_images:
        call.images.add(digest=image.digest, start=image.start, end=image.end)


def _record_reply(call: pb.Call, sample: Sampled, read: Read, text: str) -> None:
    reply = call.reply
    reply.token_ids, reply.logprobs = pack(sample.token_ids), pack_logprobs(sample.logprobs)
    reply.text, reply.finish_reason = text, sample.finish_reason
    reply.message.CopyFrom(read.message)
    reply.malformed_tool_calls.extend(read.malformed)
    call.usage.sampled_tokens, call.logprob_mode = len(sample.token_ids), sample.logprob_mode
    call.weight_versions.extend(sample.weight_versions)
    call.routed_experts.extend(sample.routed_experts)
