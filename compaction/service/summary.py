"""Asks the model for a summary, in the context that it has now."""

import asyncio
from typing import NamedTuple

from compaction import v1 as pb
from compaction.core import strategy
from compaction.core.context import Context
from compaction.core.copies import copied
from compaction.core.errors import ContextOverflowError, StepFailedError
from compaction.core.tree import SUMMARY_SUFFIX
from compaction.service import prompts
from compaction.service.generation import Generator, Made

_ATTEMPTS = 3


class Summary(NamedTuple):
    accepted: Made
    rejected: list[Made]

    @property
    def text(self) -> str:
        return self.accepted.record.call.reply.message.content.strip()

    @property
    def made(self) -> list[Made]:
        """The accepted one goes first, so that it is the one to continue the trace."""
        return [self.accepted, *self.rejected]


async def write_summary(
    generator: Generator,
    request: pb.CompactAndGenerateRequest,
    parent: Context,
    options: pb.Summarize,
) -> Summary:
    assert generator.chat is not None
    most = strategy.summary_tokens(options, generator.parts.window)
    sampling = _sampling(generator.settings.sampling, most)
    rejected, faults = list[Made](), list[str]()
    for attempt in range(1, _ATTEMPTS + 1):
        # The same question again would get the same answer, at a low temperature above all.
        hint = f" Your last try could not be used: {faults[-1]}." if faults else ""
        question = pb.Message(role="user", content=strategy.instructions(options) + hint)
        draft = await asyncio.to_thread(prompts.append, generator.chat, parent, [question])
        room = generator.parts.room(draft.prompt.length, reserved=0)
        call = pb.Call(
            call_id=f"{request.call_id}{SUMMARY_SUFFIX}{attempt}",
            parent_call_id=request.parent_call_id,
            purpose=pb.PURPOSE_SUMMARY,
        )
        record = pb.CallRecord(call=call, progress=parent.progress)
        made = await generator.generate(parent, draft, record, sampling, room)
        fault = _fault(record.call.reply)
        record.call.excluded = bool(fault) or (options.HasField("train") and not options.train)
        if not fault:
            return Summary(made, rejected)
        if made.context.tokens.length == generator.parts.window and room < sampling.max_tokens:
            raise ContextOverflowError(
                f"The window has room for only {room} tokens of summary. Room is kept for one "
                "only if the rollout's own strategy has a summarize step."
            )
        rejected.append(made)
        faults.append(fault)
    raise StepFailedError(
        f"The model wrote no usable summary in {_ATTEMPTS} tries ({'; '.join(faults)}). "
        "Nothing was recorded. Call again, or change the step's instructions or max_tokens."
    )


def _sampling(pinned: pb.Sampling, max_tokens: int) -> pb.Sampling:
    """The rollout's stops are meant for actions. One would end a summary early, unnoticed."""
    sampling = copied(pinned)
    sampling.max_tokens = max_tokens
    sampling.ClearField("stop")
    sampling.ClearField("stop_token_ids")
    return sampling


def _fault(reply: pb.Reply) -> str:
    if reply.finish_reason == pb.FINISH_REASON_LENGTH:
        return "it was cut"
    if reply.message.tool_calls or reply.malformed_tool_calls:
        return "it called a tool"
    return "" if reply.message.content.strip() else "it was empty"
