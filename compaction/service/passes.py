"""One pass of a strategy over what the model has seen."""

from msgspec.structs import replace

from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.core import removals, steps
from compaction.core.context import Context
from compaction.core.copies import copied
from compaction.core.history import History, entries_of
from compaction.core.limits import Limits
from compaction.service import custom_steps, prompts
from compaction.service.prompts import Draft


class Pass:
    """`plain` is the call as it would be without the pass."""

    def __init__(
        self, chat: Chat, parent: Context, plain: Draft, trigger: str, limits: Limits
    ) -> None:
        self._chat, self._plain, self._limits = chat, plain, limits
        self._seen, self._new = parent.history[:], entries_of(plain.messages)
        if plain.history is not None:  # Some of the new messages are known replies.
            self._new = plain.history[len(parent.history) :]
        if plain.added.goes_on:  # The reply is still being written.
            self._seen, self._new = self._seen[:-1], self._seen[-1:]
        self.tokens = plain.prompt.length
        # A rewrite stays one, whatever the pass then removes.
        self._boundary = copied(plain.boundary or pb.Boundary(kind=pb.BOUNDARY_KIND_COMPACTION))
        self._boundary.trigger, self._boundary.tokens_before = trigger, self.tokens

    @property
    def changed(self) -> bool:
        return bool(self._boundary.steps)

    def needs_summary(self, options: pb.Summarize) -> bool:
        return steps.needs_summary(options, self._seen, self._new)

    def apply(self, step: pb.Step, summary: str | None) -> bool:
        """Runs the step and measures the prompt. Returns whether it changed anything."""
        kept = self._run(step, summary)
        applied = removals.applied(step.custom.name or step.WhichOneof("step"), self._seen, kept)
        if applied is None:
            return False
        self._seen, self._whole = kept, self._chat.encode((), kept + self._new)
        applied.tokens_before, applied.tokens_after = self.tokens, len(self._whole.ids)
        self.tokens = applied.tokens_after
        self._boundary.steps.append(applied)
        return True

    def draft(self, parent: Context) -> Draft:
        """`parent` is the summary's context, if the model wrote one."""
        if not self.changed:
            return replace(self._plain, passed=True)
        draft = prompts.rebuilt(parent, self._whole, self._boundary)
        history, boundary = self._seen + self._new, draft.boundary or self._plain.boundary
        return replace(
            draft, messages=self._plain.messages, history=history, boundary=boundary, passed=True
        )

    def _run(self, step: pb.Step, summary: str | None) -> History:
        name, seen, new = step.WhichOneof("step"), self._seen, self._new
        if name == "custom":
            return custom_steps.run(step.custom, seen, new, self._limits)
        if name == "summarize":
            return seen if summary is None else steps.summarize(step.summarize, seen, new, summary)
        return steps.STEPS[name](getattr(step, name), seen, new)
