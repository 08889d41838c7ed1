"""The strategy's part of a request: whether to make a pass, and the summary that it may need."""

import asyncio
from dataclasses import dataclass

from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.core import strategy as strategies
from compaction.core.context import Context
from compaction.core.errors import ContextOverflowError, InvalidRequestError
from compaction.core.history import entries_of
from compaction.core.presets import PRESETS
from compaction.service import custom_steps
from compaction.service.generation import Generator, Parts
from compaction.service.passes import Pass
from compaction.service.prompts import Draft
from compaction.service.summary import Summary, write_summary
from compaction.service.threads import in_thread_if

# A pass begins by parsing the whole history. This many entries take about a millisecond.
_INLINE_ENTRIES = 1000


@dataclass
class Compactor:
    generator: Generator
    request: pb.CompactAndGenerateRequest
    parent: Context
    summary: Summary | None = None
    # Whoever wrote it, the model or the client.
    summarized: bool = False

    @property
    def max_tokens(self) -> int:
        return self.request.max_tokens or self.generator.settings.sampling.max_tokens

    async def apply(self, chat: Chat, draft: Draft) -> Draft:
        """The draft after the pass that is due or demanded, if there is one."""
        parts, settings = self.generator.parts, self.generator.settings
        strategy, trigger = self._demanded(parts, settings), "request"
        if strategy is None:
            strategy, trigger = settings.strategy, self._due(parts, settings, draft)
        if not (trigger and self.parent.history):
            return draft
        long = len(self.parent.history) > _INLINE_ENTRIES
        one_pass = await in_thread_if(long, Pass, chat, self.parent, draft, trigger, parts.limits)
        for step in strategy.steps:
            text = await self._summary(one_pass, step)
            changed = await asyncio.to_thread(one_pass.apply, step, text)
            if changed and one_pass.tokens < strategy.target_tokens:
                break
        if not one_pass.changed:  # The usual case under `every_calls: 1`, and not worth a thread.
            return one_pass.draft(self.parent)
        return await asyncio.to_thread(one_pass.draft, self.follows())

    def _demanded(self, parts: Parts, settings: pb.RolloutSettings) -> pb.Strategy | None:
        request, own = self.request, settings.strategy
        if request.HasField("summary"):
            options = strategies.summarize_step(own)
            steps = (
                PRESETS["external-summary"].steps if options is None else [{"summarize": options}]
            )
            return pb.Strategy(steps=steps)
        if not request.HasField("compact"):
            return None
        if not (asked := strategies.resolve(request.compact)).steps and not own.steps:
            raise InvalidRequestError("The rollout has no strategy: give `compact` some steps.")
        custom_steps.check(asked, parts.limits)
        strategies.fit(asked, parts.window, settings.summary_reserve, self.max_tokens)
        return asked if asked.steps else own

    def _due(self, parts: Parts, settings: pb.RolloutSettings, draft: Draft) -> str:
        if not settings.strategy.steps or draft.rewritten:
            return ""
        trigger, new = settings.strategy.trigger, entries_of(draft.messages)
        sizes = (parts.window - settings.summary_reserve, self.max_tokens)
        return strategies.due(trigger, self.parent, new, draft.prompt.length, *sizes)

    async def _summary(self, one_pass: Pass, step: pb.Step) -> str | None:
        options, given = step.summarize, self.request.summary
        if not (step.HasField("summarize") and (given or one_pass.needs_summary(options))):
            return None
        if (
            options.HasField("max_summaries")
            and self.parent.progress.summaries >= options.max_summaries
        ):
            raise ContextOverflowError(
                f"The conversation needs another summary, and has had its max_summaries of "
                f"{options.max_summaries}. Finish the rollout as overlong."
            )
        self.summarized = True
        if given:
            return given
        self.summary = await write_summary(self.generator, self.request, self.parent, options)
        return self.summary.text

    def follows(self) -> Context:
        """The context that the action comes after."""
        return self.summary.accepted.context if self.summary else self.parent
