"""Strategy steps: pure functions from the history that the model has seen to a shorter one.

A step is shown the new messages, but cannot change them. It returns untouched entries as they are.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from compaction import v1 as pb
from compaction.core.content import around_images
from compaction.core.copies import copied
from compaction.core.history import History

SYSTEM_ROLES = ("system", "developer")
RESULT_TAGS = ("<tool_response>", "</tool_response>")

_PLACEHOLDER = "[This result was removed to save space.]"
_IMAGE_PLACEHOLDER = "[An image was removed to save space.]"
_SUMMARY_LEAD = "Earlier turns were removed to save space. This is a summary of them:\n\n"


class _Result(NamedTuple):
    at: int
    tool: str
    # Where its call is: the reply's place in the history, and the call's among the reply's.
    call: tuple[int, int] | None


def drop_reasoning(options: pb.DropReasoning, seen: History, new: History) -> History:
    replies, kept = _replies(seen), list(seen)
    for at in replies[options.keep_first : max(len(replies) - options.keep, 0)]:
        # With `attempts`, the template could write neither the edited reply nor its result.
        if seen[at].message.reasoning and not seen[at].written.attempts:
            kept[at] = _edited(seen[at])
            kept[at].message.ClearField("reasoning")
    return tuple(kept)


def drop_turns(options: pb.DropTurns, seen: History, new: History) -> History:
    first, end = _old_turns(_given(options, "keep", 6), seen, new)
    return seen[:first] + tuple(filter(_stands_apart, seen[first:end])) + seen[end:]


def clear_tool_results(options: pb.ClearToolResults, seen: History, new: History) -> History:
    found = _results(seen + new, options.user_messages)
    results = [result for result in found if result.tool not in options.exclude_tools]
    placeholder, kept = _given(options, "placeholder", _PLACEHOLDER), list(seen)
    for result in results[: max(len(results) - _given(options, "keep", 3), 0)]:
        if result.at >= len(seen):
            break
        message = seen[result.at].message
        wrapped = "\n".join((RESULT_TAGS[0], placeholder, RESULT_TAGS[1]))
        text = wrapped if _is_wrapped(message) else placeholder
        if message.content != text or message.images:
            kept[result.at] = _only_text(message, text)
        if options.clear_inputs and result.call:
            at, index = result.call
            if kept[at].message.tool_calls[index].arguments_json != "{}":
                kept[at] = _edited(kept[at])
                kept[at].message.tool_calls[index].arguments_json = "{}"
    return tuple(kept)


def drop_images(options: pb.DropImages, seen: History, new: History) -> History:
    shown = [at for at, entry in enumerate(seen + new) if entry.message.images and not entry.task]
    marker, kept = _given(options, "placeholder", _IMAGE_PLACEHOLDER), list(seen)
    for at in shown[: max(len(shown) - _given(options, "keep", 3), 0)]:
        if at < len(seen):
            kept[at] = _only_text(seen[at].message, marker.join(around_images(seen[at].message)))
    return tuple(kept)


def fold(options: pb.Fold, seen: History, new: History) -> History:
    replies, opened, folded = _replies(seen), list[int](), set[int]()
    for turn, at in enumerate(replies):
        names = {call.name for call in seen[at].message.tool_calls}
        if options.end_tool in names and opened:
            folded.update(range(replies[opened.pop() + 1], at))
        if options.start_tool in names:
            opened.append(turn)
    return tuple(
        entry
        for at, entry in enumerate(seen)
        if at not in folded or entry.message.role in SYSTEM_ROLES
    )


def needs_summary(options: pb.Summarize, seen: History, new: History) -> bool:
    first, end = _old_turns(_given(options, "keep", 2), seen, new)
    return not all(map(_stands_apart, seen[first:end]))


def summarize(options: pb.Summarize, seen: History, new: History, text: str) -> History:
    first, end = _old_turns(_given(options, "keep", 2), seen, new)
    system = (entry for entry in seen[first:end] if entry.message.role in SYSTEM_ROLES)
    summary = pb.Entry(message=pb.Message(role="user", content=_SUMMARY_LEAD + text), summary=True)
    return (*seen[:first], *system, summary, *seen[end:])


# The steps that need nothing but their options.
STEPS: dict[str, Callable[[Any, History, History], History]] = {
    "drop_reasoning": drop_reasoning,
    "drop_turns": drop_turns,
    "clear_tool_results": clear_tool_results,
    "drop_images": drop_images,
    "fold": fold,
}


def task_span(history: History) -> range:
    """Where the task lies once someone else has changed the history: up to the first reply behind
    whatever is left of the old task."""
    end = _task_end(history)
    return range(next((at for at in _replies(history) if at >= end), len(history)))


def as_task(entry: pb.Entry) -> pb.Entry:
    marked = copied(entry)
    marked.task = True
    return marked


def is_result(message: pb.Message) -> bool:
    return message.role == "tool" or _is_wrapped(message)


def _is_wrapped(message: pb.Message) -> bool:
    """Many harnesses send results in user messages, with the template's tags around them."""
    text = message.content.strip() if message.role == "user" else ""
    return text.startswith(RESULT_TAGS[0]) and text.endswith(RESULT_TAGS[1])


def _given(options: Any, name: str, default: Any) -> Any:
    return getattr(options, name) if options.HasField(name) else default


def _replies(history: History) -> list[int]:
    return [
        at
        for at, entry in enumerate(history)
        if entry.message.role == "assistant" and not entry.task
    ]


def _old_turns(keep: int, seen: History, new: History) -> tuple[int, int]:
    """The range of entries that lies between the task and the last `keep` turns."""
    if any(is_result(entry.message) for entry in new):
        keep = max(keep, 1)  # A result is never parted from its call.
    first, starts = _task_end(seen), [*_replies(seen), len(seen)]
    if keep < len(starts):
        return first, starts[-1 - keep]
    return first, next(
        (n for n in range(first, len(seen)) if not _stands_apart(seen[n])), len(seen)
    )


def _task_end(history: History) -> int:
    return max((at + 1 for at, entry in enumerate(history) if entry.task), default=0)


def _stands_apart(entry: pb.Entry) -> bool:
    """It belongs to no turn."""
    return entry.summary or entry.message.role in SYSTEM_ROLES


def _results(history: History, user_messages: bool) -> Iterator[_Result]:
    """A result is matched with its call by id, or else by its place among the turn's results."""
    replies = _replies(history)
    for reply, end in zip(replies, [*replies[1:], len(history)], strict=False):
        calls = history[reply].message.tool_calls
        by_id, count = {call.id: index for index, call in enumerate(calls) if call.id}, 0
        for at in range(reply + 1, end):
            message = history[at].message
            if is_result(message) or (user_messages and message.role == "user"):
                index, count = by_id.get(message.tool_call_id, count), count + 1
                if index < len(calls):
                    yield _Result(at, calls[index].name, (reply, index))
                else:
                    yield _Result(at, message.name, None)


def _edited(entry: pb.Entry) -> pb.Entry:
    """A copy of a reply, without the sampled ids that will no longer match it."""
    return pb.Entry(message=entry.message, written=entry.written, edited=True)


def _only_text(message: pb.Message, content: str) -> pb.Entry:
    entry = pb.Entry(message=message)
    entry.message.content = content
    entry.message.ClearField("images")
    return entry
