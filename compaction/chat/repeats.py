"""Turns of one rebuild that differ only in their calls' ids, as those with cleared results do."""

from collections.abc import Hashable

from compaction import v1 as pb
from compaction.chat.append import Entries
from compaction.chat.dialect import Dialect

_SHORT = 256


def repeat_key(dialect: Dialect, reply: pb.Entry, new: Entries) -> Hashable | None:
    """All that the append rule gives the template for this turn, but the ids. None if those or
    the history may matter, or if the turn is not likely to come again."""
    needs = dialect.needs_history or dialect.marks_first_result or dialect.looks_up_calls
    if needs or dialect.template.names_ids:
        return None
    results = []
    for entry in new:
        message = entry.message
        if message.role != "tool" or message.images or len(content := message.content) > _SHORT:
            return None
        results.append((content, message.name, message.markers))
    names = [call.name for call in reply.message.tool_calls[:]]
    return (bool(reply.message.content.strip()), *names, *results) if names else None


def shows_no_id(text: str, reply: pb.Entry, new: Entries) -> bool:
    """A template that names no id can still print a whole message. No escape hides a plain id."""
    ids = [call.id for call in reply.message.tool_calls] + [e.message.tool_call_id for e in new]
    return all(one.isascii() and one.isalnum() and one not in text for one in ids)
