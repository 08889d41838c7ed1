"""From a parent's context and a request to the next prompt: an append or a rewrite."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from compaction import v1 as pb
from compaction.chat.chat import Chat, Encoded
from compaction.core.context import Context, Placed
from compaction.core.history import History, entries_of
from compaction.core.steps import as_task, task_span
from compaction.core.tokens import Prompt


class Draft(msgspec.Struct, frozen=True):
    """A call before its generation."""

    prompt: Prompt
    # What the record stores of the prompt: its end, or after a boundary all of it.
    added: Encoded
    messages: Sequence[pb.Message] = ()
    # Set if the history is no longer the parent's plus `messages`.
    history: History | None = None
    boundary: pb.Boundary | None = None
    # A strategy made a pass, whether or not it changed anything.
    passed: bool = False
    # `messages` are a whole history, which takes the place of the parent's.
    rewritten: bool = False

    @property
    def added_images(self) -> list[Placed]:
        """Counted from the start of the prompt."""
        before = self.prompt.length - len(self.added.ids)
        return [image.moved(before) for image in self.added.images]


def append(chat: Chat, parent: Context, messages: Sequence[pb.Message]) -> Draft:
    added = chat.encode(parent.history, entries_of(messages))
    return Draft(parent.tokens.extend(added.ids), added, messages)


def append_ids(parent: Context, ids: Sequence[int]) -> Draft:
    return Draft(parent.tokens.extend(ids), Encoded(list(ids), ""))


def rewrite(chat: Chat, parent: Context, messages: Sequence[pb.Message]) -> Draft:
    """A message that the history already holds keeps its entry, and so its sampled ids."""
    seen, shared = parent.history[:], 0
    for entry, message in zip(seen, messages, strict=False):
        if entry.message != message:
            break
        shared += 1
    known = {entry.message.SerializeToString(): entry for entry in seen[shared:]}
    history = seen[:shared] + tuple(
        known.get(message.SerializeToString(), pb.Entry(message=message))
        for message in messages[shared:]
    )
    return replaced(chat, parent, messages, history, _rewritten(parent))


def replaced(
    chat: Chat,
    parent: Context,
    messages: Sequence[pb.Message],
    history: History,
    boundary: pb.Boundary,
) -> Draft:
    task = task_span(history)
    history = tuple(as_task(entry) if at in task else entry for at, entry in enumerate(history))
    boundary.tokens_before = parent.tokens.length
    draft = rebuilt(parent, chat.encode((), history), boundary)
    return replace(draft, messages=messages, history=history, rewritten=True)


def diverged(
    chat: Chat,
    parent: Context,
    messages: Sequence[pb.Message],
    entries: History,
    boundary: pb.Boundary,
) -> Draft:
    """An append that takes the place of what followed the parent before."""
    added = chat.encode(parent.history, entries)
    prompt = parent.tokens.extend(added.ids)
    boundary.tokens_before, boundary.tokens_after = parent.tokens.length, prompt.length
    history = parent.history[:] + entries if any(entry.token_ids for entry in entries) else None
    return Draft(prompt, added, messages, history, boundary)


def rewrite_ids(parent: Context, ids: Sequence[int]) -> Draft:
    return rebuilt(parent, Encoded(list(ids), ""), _rewritten(parent))


def _rewritten(parent: Context) -> pb.Boundary:
    return pb.Boundary(kind=pb.BOUNDARY_KIND_REWRITE, tokens_before=parent.tokens.length)


def rebuilt(parent: Context, whole: Encoded, boundary: pb.Boundary) -> Draft:
    """Invariant 3: there is a boundary exactly when the prompt no longer extends the parent."""
    known, seen = parent.tokens.length, len(parent.images)
    extends = len(whole.ids) >= known and whole.ids[:known] == parent.tokens.ids()
    if extends and whole.images[:seen] == parent.images:  # Images of one size have equal tokens.
        images = tuple(image.moved(-known) for image in whole.images[seen:])
        added = whole._replace(ids=whole.ids[known:], images=images)
        return Draft(parent.tokens.extend(added.ids), added)
    boundary.tokens_after = len(whole.ids)
    return Draft(Prompt().extend(whole.ids), whole, boundary=boundary)
