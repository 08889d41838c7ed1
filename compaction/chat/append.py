"""The append rule: what a template writes after a reply, found without rendering the history.

The new messages are rendered behind a stand-in for the reply, and what follows the stand-in is
taken. A second render, with every new message tagged, proves that none was dropped or repeated.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from os.path import commonprefix

from compaction import v1 as pb
from compaction.chat.dialect import Dialect
from compaction.chat.template import Turn, Variables
from compaction.chat.turns import (
    BESIDE_CALL,
    NOTHING,
    REASONING_KEYS,
    REPLY_END,
    SENTINEL,
    stand_in,
    tags,
    turn,
)
from compaction.core.errors import TemplateRefusedError
from compaction.core.steps import SYSTEM_ROLES

Entries = Sequence[pb.Entry]
System = tuple[tuple[str, str], ...]

_TAG = re.compile(rf"{SENTINEL}\d+(?:c|r|t\d+t)")
_OPENING_CHARS = 64
_FIX = "Change the messages, or serve a template that does not with --chat-template."


class Appender:
    """All text here is marked text."""

    def __init__(self, dialect: Dialect, variables: Variables) -> None:
        self._dialect = dialect
        self._variables = variables
        # A long tool list would be most of each call's work.
        self._without_tools = {**variables, "tools": None}
        self._ends = dialect.stops | set(dialect.stands_for.values())
        self._settled = lru_cache(8)(self._find_settled)

    def head(self, new: Entries) -> str:
        """The start of a prompt, up to its first reply."""
        self._guard(self._render(self._tagged(new)), new)
        return self._render(self._turns(new))

    def after(self, history: Entries, ending: str | None, new: Entries) -> str:
        """What follows the reply that ends `history`. `ending` is its last token, if a marker."""
        reply = history[-1].message
        if history[-1].written.attempts and not reply.tool_calls:
            reply = pb.Message(tool_calls=history[-1].written.attempts)
        system, shape = self._system(history), stand_in(self._dialect, reply)
        lead, tagged = [*_window(system), shape], self._tagged(new)
        # Some templates write the tools into a later system message.
        with_tools = self._dialect.needs_tools or any(e.message.role in SYSTEM_ROLES for e in new)
        render = partial(self._render, with_tools=with_tools)
        check = render([*lead, *tagged])
        self._check_past(check, self._settled(system, with_tools), new)
        # Some templates number the images.
        if self._dialect.needs_history or any(entry.message.images for entry in new):
            lead = [*self._history(history[:-1]), shape]
            check = render([*lead, *tagged])
        check = self._after_reply(check)
        self._guard(check, new)
        tail = self._after_reply(render([*lead, *self._turns(new)]))
        closes = self._first(self._ends, _before_first_message(check, new))
        end = self._first(self._ends, tail) if closes else None
        if end and ending and end[0] in (ending, self._dialect.stands_for.get(ending)):
            return tail[end.end() :]
        # The model did not close its turn as the template would, so the close is ours to add.
        if "tool_calls" not in shape:
            return tail
        if end:
            return tail[end.start() :]
        return tail.removeprefix(commonprefix([tail, self._after_reply(render(lead, False))]))

    def write(self, before: Entries, prompt: str, entry: pb.Entry) -> str:
        """`prompt` and then a reply that has no sampled ids, written as a last turn.

        That is the one place where every template that knows reasoning keeps it.
        """
        window = _window(self._system(before))
        self._guard(self._render([*window, *self._tagged([entry])], False), [entry])
        asked = self._render(window)
        answered = self._render([*window, *self._turns([entry])], False)
        shared = len(commonprefix([asked, answered]))
        if not prompt.endswith(asked[shared:]):
            raise TemplateRefusedError(f"The template cannot keep reasoning at this point. {_FIX}")
        body = answered[shared:]
        if end := self._first(self._dialect.stops, body):
            body = body[: end.start()] + self._dialect.stands_for.get(end[0], end[0])
        return prompt.removesuffix(asked[shared:]) + body.rstrip()

    def opening(self, prompt: str) -> str:
        """The end of the generation prompt, from its last marker: what sampled ids assume."""
        tail = self._dialect.markers.reveal(prompt[-8 * _OPENING_CHARS :])[-_OPENING_CHARS:]
        starts = [found.start() for found in self._dialect.markers.pattern.finditer(tail)]
        return tail[starts[-1] :] if starts else tail

    def _render(self, turns: list[Turn], generate: bool = True, with_tools: bool = True) -> str:
        variables = self._variables if with_tools else self._without_tools
        return self._dialect.template.render(turns, variables, generate).replace(NOTHING, "")

    def _turns(self, entries: Entries) -> list[Turn]:
        return self._joined(entries, [turn(self._dialect, entry) for entry in entries])

    def _tagged(self, entries: Entries) -> list[Turn]:
        turns = [turn(self._dialect, entry, f"{SENTINEL}{n}") for n, entry in enumerate(entries)]
        return self._joined(entries, turns)

    def _joined(self, entries: Entries, turns: list[Turn]) -> list[Turn]:
        """Where roles must alternate, a summary shares one message with the users' beside it."""
        if not (self._dialect.alternates and any(entry.summary for entry in entries)):
            return turns
        joined: list[Turn] = []
        for one in turns:
            if joined and joined[-1]["role"] == one["role"] == "user":
                joined[-1]["content"] += f"\n\n{one['content']}"
            else:
                joined.append(one)
        return joined

    def _history(self, entries: Entries) -> list[Turn]:
        """Only its effect on what follows matters, and some templates fail on old reasoning."""
        turns = self._turns(entries)
        return [{key: t[key] for key in t if key not in REASONING_KEYS} for t in turns]

    def _system(self, history: Entries) -> System:
        system = []
        for entry in history:
            if entry.message.role not in SYSTEM_ROLES:
                break
            system.append((entry.message.role, turn(self._dialect, entry)["content"]))
        return tuple(system)

    def _find_settled(self, system: System, with_tools: bool) -> str:
        """The part of a first prompt that must stay as it is, whatever follows."""
        renders = [self._render(_window(system), g, with_tools) for g in (True, False)]
        return settled_part(self._dialect, renders)

    def _check_past(self, rendered: str, settled: str, new: Entries) -> None:
        roles = {entry.message.role for entry in new}
        if not rendered.startswith(settled):
            raise TemplateRefusedError(
                f"After new messages ({', '.join(sorted(roles)) or 'none'}) the template changes "
                "text that the model has already seen: it moves the system message or the tools, "
                f"or rewrites an earlier message. {_FIX}"
            )
        if rewritten := sorted(roles & self._dialect.rewrites):
            raise TemplateRefusedError(
                f"The template rewrites {rewritten[0]} messages that the model has seen. {_FIX}"
            )

    def _after_reply(self, rendered: str) -> str:
        _, *tails = rendered.split(REPLY_END)
        if len(tails) != 1:
            raise TemplateRefusedError(f"The template drops or repeats the last reply. {_FIX}")
        if BESIDE_CALL in tails[0]:
            raise TemplateRefusedError(
                f"The template moves a reply's text behind its tool calls or results. {_FIX}"
            )
        return tails[0]

    def _guard(self, rendered: str, new: Entries) -> None:
        """Invariant 4: every new message reaches the prompt exactly once."""
        counts = Counter(_TAG.findall(rendered))
        for n, entry in enumerate(new):
            for tag, part in tags(entry.message, f"{SENTINEL}{n}").items():
                if counts[tag] != 1 and not entry.edited:
                    raise TemplateRefusedError(
                        f"The template {'repeats' if counts[tag] else 'drops or moves'} {part} "
                        f"of a new {entry.message.role} message. {_FIX}"
                    )
        # Images meet their placeholders by order alone.
        places = [rendered.find(f"{SENTINEL}{n}c") for n, e in enumerate(new) if e.message.images]
        if places != sorted(places):
            raise TemplateRefusedError(f"The template reorders messages with images. {_FIX}")

    def _first(self, markers: frozenset[str], text: str) -> re.Match[str] | None:
        found = self._dialect.markers.pattern.finditer(text)
        return next((marker for marker in found if marker[0] in markers), None)


def _before_first_message(tagged: str, new: Entries) -> str:
    """A tag ends its message, whose own content may hold markers written on purpose."""
    lead = _TAG.split(tagged, 1)[0]
    return lead.removesuffix(new[0].message.content) if new else lead


def _window(system: System) -> list[Turn]:
    turns = [{"role": role, "content": content} for role, content in system]
    return [*turns, {"role": "user", "content": "Hello."}]


def settled_part(dialect: Dialect, renders: list[str]) -> str:
    """Of one text with and without the generation prompt, what later messages must not change."""
    return dialect.parser.left_open.sub("", commonprefix(renders)).rstrip()


def after_prompt(prompt: str, rendered: str) -> str:
    """What a last turn adds to the generation prompt. That may open reasoning which the turn
    lacks; the two then part inside a tag, which belongs to the turn."""
    shared = commonprefix([prompt, rendered])
    if shared != prompt:
        shared = re.sub(r"[<\[][^<>\[\]\n]*\Z", "", shared)
    return rendered.removeprefix(shared)
