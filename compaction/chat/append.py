"""The append rule: what a template writes after a reply, found without rendering the history.

The new messages are rendered behind a stand-in for the reply, and what follows the stand-in is
taken, once guard.py has shown that none was dropped or repeated.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix

from compaction import v1 as pb
from compaction.chat import guard
from compaction.chat.dialect import Dialect
from compaction.chat.samples import EARLIER_ROUND
from compaction.chat.template import Turn, Variables
from compaction.chat.turns import NOTHING, REASONING_KEYS, stand_in, turn, turns_of
from compaction.core.steps import SYSTEM_ROLES

Entries = Sequence[pb.Entry]
System = tuple[tuple[str, str], ...]

_OPENING_CHARS = 64
_SYSTEMS_KEPT = 8


class Appender:
    """All text here is marked text."""

    def __init__(self, dialect: Dialect, variables: Variables) -> None:
        self._dialect = dialect
        self._variables = variables
        # A long tool list would be most of each call's work.
        self._without_tools = {**variables, "tools": None}
        # An lru_cache of a method would be a cycle, which only a full collection frees.
        self._settled: dict[tuple[System, bool], str] = {}

    def head(self, new: Entries) -> str:
        """The start of a prompt, up to its first reply."""
        guard.check_tags(self._render(turns_of(self._dialect, new, tagged=True)), new)
        return self._render(turns_of(self._dialect, new))

    def after(self, history: Entries, ending: str | None, new: Entries) -> str:
        """What follows the reply that ends `history`. `ending` is its last token, if a marker."""
        dialect, last = self._dialect, history[-1]
        reply = last.message
        if not reply.tool_calls and last.written.attempts:
            reply = pb.Message(tool_calls=last.written.attempts)
        system, shape = self._system(history), stand_in(dialect, reply)
        turns = turns_of(dialect, new)
        roles = {one["role"] for one in turns}
        lead = [*_window(system), *self._earlier_round(history, roles), shape]
        # Some templates write the tools into a later system message.
        tools = dialect.needs_tools or not roles.isdisjoint(SYSTEM_ROLES)
        rendered = self._render(lead + turns, True, tools)
        guard.check_past(dialect, rendered, self._find_settled(system, tools), roles)
        if self._needs_history(reply, new):
            lead = [*self._history(history[:-1]), shape]
            rendered = self._render(lead + turns, True, tools)
        tail = guard.after_reply(rendered)
        closes = guard.is_framed(dialect, tail, shape, turns)
        if not closes:
            tagged = self._render(lead + turns_of(dialect, new, tagged=True), True, tools)
            tagged = guard.after_reply(tagged)
            guard.check_tags(tagged, new)
            closes = guard.closes_reply(dialect, tagged, new)
        end = dialect.markers.first(dialect.ends, tail) if closes else None
        if end and ending and end[0] in (ending, dialect.stands_for.get(ending)):
            return tail[end.end() :]
        # The model did not close its turn as the template would, so the close is ours to add.
        if "tool_calls" not in shape:
            return tail
        if end:
            return tail[end.start() :]
        alone = guard.after_reply(self._render(lead, False, tools))
        return tail.removeprefix(commonprefix([tail, alone]))

    def write(self, before: Entries, prompt: str, entry: pb.Entry) -> str:
        """`prompt` and then a reply that has no sampled ids, written as a last turn.

        That is the one place where every template that knows reasoning keeps it.
        """
        window = _window(self._system(before))
        tagged = turns_of(self._dialect, [entry], tagged=True)
        guard.check_tags(self._render(window + tagged, False), [entry])
        asked = self._render(window)
        answered = self._render([*window, turn(self._dialect, entry)], False)
        shared = len(commonprefix([asked, answered]))
        if not prompt.endswith(asked[shared:]):
            raise guard.refusal("The template cannot keep reasoning at this point.")
        body = answered[shared:]
        if end := self._dialect.markers.first(self._dialect.stops, body):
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

    def _earlier_round(self, history: Entries, roles: set[str]) -> list[Turn]:
        """Stands for the history's results, where the template must know that there were some."""
        asked = self._dialect.marks_first_result and "tool" in roles
        if asked and any(entry.message.role == "tool" for entry in history):
            return turns_of(self._dialect, EARLIER_ROUND)
        return []

    def _needs_history(self, reply: pb.Message, new: Entries) -> bool:
        if self._dialect.looks_up_calls:
            answered = {e.message.tool_call_id for e in new if e.message.role == "tool"}
            if not answered <= {call.id for call in reply.tool_calls}:
                return True
        # Some templates number the images.
        return self._dialect.needs_history or any(entry.message.images for entry in new)

    def _history(self, entries: Entries) -> list[Turn]:
        """Only its effect on what follows matters, and some templates fail on old reasoning."""
        turns = turns_of(self._dialect, entries)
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
        if (settled := self._settled.get((system, with_tools))) is None:
            if len(self._settled) >= _SYSTEMS_KEPT:
                self._settled.clear()
            renders = [self._render(_window(system), g, with_tools) for g in (True, False)]
            settled = self._settled[system, with_tools] = settled_part(self._dialect, renders)
        return settled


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
