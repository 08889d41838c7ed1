"""From a request and its parent to a generated action: the part of a call that changes nothing."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.core import transcript
from compaction.core.context import Context, tools_of
from compaction.core.copies import copied
from compaction.core.errors import InvalidRequestError
from compaction.core.history import entries_of
from compaction.core.tokens import unpack
from compaction.service import checks, images, prompts
from compaction.service.compactor import Compactor
from compaction.service.generation import Files, Generator, Made, Parts
from compaction.service.matcher import Match
from compaction.service.prompts import Draft
from compaction.service.threads import in_thread_if
from compaction.store import calls
from compaction.store.rollouts import Row

# Above this, making the prompt would hold the event loop up for more than a thread costs.
_INLINE_BYTES, _INLINE_MESSAGES = 32 * 1024, 32


class OverHttp(NamedTuple):
    match: Match
    overridden: Sequence[str]
    # The images of the new messages, which would make the request slow to copy and measure.
    files: Files


@dataclass
class Action:
    parts: Parts
    request: pb.CompactAndGenerateRequest
    row: Row
    settings: pb.RolloutSettings
    parent: Context
    over: OverHttp | None
    # The request's, or only the new ones of a whole history that changes nothing.
    messages: Sequence[pb.Message]
    rewrites: bool = False
    files: Files = field(default_factory=dict)

    @classmethod
    async def load(
        cls,
        parts: Parts,
        request: pb.CompactAndGenerateRequest,
        place: calls.Place,
        over: OverHttp | None,
    ) -> "Action":
        row = place.rollout
        if request.parent_call_id and place.parent is None:
            raise calls.missing(row, request.parent_call_id)
        settings = await parts.cache.settings(row)
        parent = Context()
        if place.parent:
            parent = await parts.cache.context(row, place.parent, place.parent_nonce)
        request, files = await images.detach(request)
        call = cls(parts, request, row, settings, parent, over, request.messages)
        await call._find_new({**files, **(over.files if over else {})})
        return call

    async def _find_new(self, given: Files) -> None:
        """A whole history repeats what a strategy removed, which must cost and count nothing."""
        parent, over = self.parent, self.over
        self.rewrites = self.request.replace_history and bool(parent.history)
        if self.rewrites and not over and self._tools() == parent.tools_json:
            new = await asyncio.to_thread(transcript.new_messages, parent, self.messages)
            if new is not None:
                self.messages, self.rewrites = new, False
        repeated = over.match.start - over.match.first if over else 0
        self.files = await images.files_of(self.parts, self.row, self.messages[repeated:], given)

    async def run(self) -> list[Made]:
        """Any tries at a summary, and then the action."""
        chat = None if self._is_raw() else await self.chat()
        draft = await (self.draft(chat) if chat else self._draft_ids())
        checks.check_rewrite(draft.boundary, self.settings)
        if self.over and draft.added.goes_on:
            raise InvalidRequestError("The history ends in a reply that was cut. Add a message.")
        generator = Generator(self.parts, self.row, self.settings, chat, self.files)
        compactor = Compactor(generator, self.request, self.parent)
        if chat:
            draft = await compactor.apply(chat, draft)
        room = self.parts.room(draft.prompt.length, self.settings.summary_reserve)
        sampling = copied(self.settings.sampling)
        sampling.max_tokens = compactor.max_tokens
        sampling.stop.extend(self.request.stop)
        record = self._record(draft, compactor)
        last = await generator.generate(compactor.follows(), draft, record, sampling, room)
        return [*compactor.summary.made, last] if compactor.summary else [last]

    async def chat(self) -> Chat:
        chat = await self.parts.cache.chat(self.row, self.settings, self._tools())
        return await images.seeing(self.parts, chat, self.parent, self.files)

    def _is_raw(self) -> bool:
        request, parent = self.request, self.parent
        raw = bool(request.token_ids) or (parent.raw and not request.messages)
        if request.parent_call_id and raw != parent.raw:
            raise InvalidRequestError("A conversation takes messages or token_ids, never both.")
        if raw and (self.settings.strategy.steps or request.HasField("compact") or request.summary):
            raise InvalidRequestError(
                "A strategy needs messages, and this conversation is made of token_ids. Start the "
                "rollout with an empty strategy, and compact by replacing the history."
            )
        return raw

    async def _draft_ids(self) -> Draft:
        def build() -> Draft:
            ids = unpack(self.request.token_ids)
            checks.check_token_ids(ids, self.parts.model.vocab_size, "token_ids")
            add = prompts.rewrite_ids if self.request.replace_history else prompts.append_ids
            return add(self.parent, ids)

        slow = self.request.replace_history or len(self.request.token_ids) > _INLINE_BYTES
        return await in_thread_if(slow, build)

    async def draft(self, chat: Chat) -> Draft:
        parent, messages = self.parent, self.messages
        large = self.request.ByteSize() > _INLINE_BYTES or len(messages) > _INLINE_MESSAGES
        if large:  # Refuse what cannot fit before spending seconds to tokenize it.
            size = sum(message.ByteSize() for message in messages) + len(self.request.summary)
            self.parts.room(size // self.parts.model.tokenizer.most_bytes_a_token, 0, "at least ")
        if self.over and self.over.match.boundary is not None:
            return await asyncio.to_thread(self.over.match.draft, chat, parent, messages)
        if self.rewrites:
            return await asyncio.to_thread(prompts.rewrite, chat, parent, messages)
        slow = large or chat.slow or bool(self.files) or not parent.history
        return await in_thread_if(slow, prompts.append, chat, parent, messages)

    def _tools(self) -> str | None:
        given = tools_of(self.request)
        return self.parent.tools_json if given is None else given

    def _record(self, draft: Draft, compactor: Compactor) -> pb.CallRecord:
        request, entries, summary = self.request, draft.history, compactor.summary
        call = pb.Call(
            call_id=request.call_id,
            parent_call_id=summary.accepted.record.call.call_id
            if summary
            else request.parent_call_id,
            conversation_name=request.conversation_name,
            purpose=pb.PURPOSE_ACTION,
            replaces_history=draft.rewritten,
            tools_json=tools_of(request),
            overridden=self.over.overridden if self.over else (),
        )
        if not request.parent_call_id and self._tools() is not None:
            entries = entries_of(draft.messages, task=True)
        history = None if entries is None else pb.History(entries=entries, tools_json=self._tools())
        progress = self._progress(draft, compactor.summarized)
        return pb.CallRecord(call=call, history=history, progress=progress)

    def _progress(self, draft: Draft, summarized: bool) -> pb.Progress:
        progress = copied(self.parent.progress)
        if draft.passed or draft.boundary is not None:
            progress.calls_since_pass = 0
            progress.tokens_after_pass = draft.prompt.length if draft.passed else 0
        progress.calls_since_pass += 1
        progress.summaries += summarized
        said = [*(entry.message for entry in self.parent.history[-1:]), *draft.messages]
        if draft.rewritten:
            progress.transcript_messages, progress.transcript_hash = 0, b""
            said = list(draft.messages)
        transcript.extend(progress, said[:-1] if draft.added.goes_on else said)
        return progress
