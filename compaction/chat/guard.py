"""Invariant 4: every new message reaches the prompt exactly once, and the past stays as it was.

There are two proofs. The render is a known frame around the messages' contents, or else a second
render, with every new message tagged, has each tag once.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from compaction import v1 as pb
from compaction.chat.dialect import Dialect
from compaction.chat.samples import TOOL_NAME
from compaction.chat.sandbox import to_json
from compaction.chat.template import Turn
from compaction.chat.turns import BESIDE_CALL, REPLY_END, SENTINEL, tags
from compaction.core.errors import TemplateRefusedError

_TAG = re.compile(rf"{SENTINEL}\d+(?:c|r|t\d+t)")
# Dozens of frames are kept for each set of options, and a template may print an option in them.
_MOST_FRAME_CHARS = 4096
# Templates write content as it is, trimmed, or as a JSON string.
_FORMS: tuple[Callable[[str], str], ...] = (str, str.strip, lambda text: to_json(text)[1:-1])


def refusal(cause: str) -> TemplateRefusedError:
    return TemplateRefusedError(
        f"{cause} Change the messages, or serve a template that does not with --chat-template."
    )


def after_reply(rendered: str) -> str:
    _, *tails = rendered.split(REPLY_END)
    if len(tails) != 1:
        raise refusal("The template drops or repeats the last reply.")
    if BESIDE_CALL in tails[0]:
        raise refusal("The template moves a reply's text behind its tool calls or results.")
    return tails[0]


def check_past(dialect: Dialect, rendered: str, settled: str, roles: set[str]) -> None:
    if not rendered.startswith(settled):
        raise refusal(
            f"After new messages ({', '.join(sorted(roles)) or 'none'}) the template changes "
            "text that the model has already seen: it moves the system message or the tools, "
            "or rewrites an earlier message."
        )
    if rewritten := sorted(roles & dialect.rewrites):
        raise refusal(f"The template rewrites {rewritten[0]} messages that the model has seen.")


def check_tags(tagged: str, new: Sequence[pb.Entry]) -> None:
    counts = Counter(_TAG.findall(tagged))
    for n, entry in enumerate(new):
        for tag, part in tags(entry.message, f"{SENTINEL}{n}").items():
            if counts[tag] != 1 and not entry.edited:
                raise refusal(
                    f"The template {'repeats' if counts[tag] else 'drops or moves'} {part} "
                    f"of a new {entry.message.role} message."
                )
    # Images meet their placeholders by order alone.
    places = [tagged.find(f"{SENTINEL}{n}c") for n, e in enumerate(new) if e.message.images]
    if places != sorted(places):
        raise refusal("The template reorders messages with images.")


def closes_reply(dialect: Dialect, tagged_tail: str, new: Sequence[pb.Entry]) -> bool:
    """Whether the template ends the reply with a stop before the first new message."""
    lead = _TAG.split(tagged_tail, 1)[0]
    # A tag ends its message, whose own content may hold markers written on purpose.
    lead = lead.removesuffix(new[0].message.content) if new else lead
    return bool(dialect.markers.first(dialect.ends, lead))


def frame_key(reply: Turn, turns: list[Turn]) -> tuple[object, ...]:
    return ("tool_calls" in reply, *[turn["role"] for turn in turns])


def frame_of(dialect: Dialect, tagged_tail: str, empty: Sequence[pb.Entry]) -> str | None:
    """What the template writes around `empty` messages, if it closes the reply before them."""
    check_tags(tagged_tail, empty)
    frame = _TAG.sub("%s", tagged_tail.replace("%", "%%"))
    usable = len(frame) <= _MOST_FRAME_CHARS and closes_reply(dialect, tagged_tail, empty)
    return frame if usable else None


def is_framed(dialect: Dialect, tail: str, reply: Turn, turns: list[Turn]) -> bool:
    """If so, each message is there once, and the reply is closed before the first."""
    frame = dialect.frames.get(frame_key(reply, turns))
    if frame is None:
        return False
    if calls := reply.get("tool_calls"):  # Some templates name the tool beside its result.
        frame = frame.replace(TOOL_NAME, calls[0]["function"]["name"].replace("%", "%%"))
    contents = [turn["content"] for turn in turns]
    return any(tail == frame % tuple(map(form, contents)) for form in _FORMS)
