"""Splits a reply's text into reasoning, content and tool calls, by a declarative format."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice
from typing import Any, NamedTuple

import yaml

from compaction import v1 as pb
from compaction.chat import arguments
from compaction.chat.arguments import Found
from compaction.core.errors import InvalidRequestError
from compaction.core.limits import DEFAULTS, json_depth

_BUILT_IN = yaml.safe_load((files(__package__) / "formats.yaml").read_bytes())
REASONING_FORMATS = [pb.ReasoningFormat(**spec) for spec in _BUILT_IN["reasoning"]]
CALL_FORMATS = [pb.ToolCallFormat(**spec) for spec in _BUILT_IN["tool_calls"]]
NO_CALLS = pb.ToolCallFormat(name="none", syntax="none")

_SYNTAXES = ("json", "tags", "python", "gemma", "none")
_NEVER = "(?!)"
# An argument may hold the text that closes a call, so later closes are tried too. The bound
# keeps parsing linear.
_CLOSES_TRIED = 16
_strict_json = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode

Schemas = Mapping[str, object]


class Malformed(NamedTuple):
    text: str
    error: str
    # Of the tool, if that much could be read.
    name: str


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[Found] = field(default_factory=list)
    malformed: list[Malformed] = field(default_factory=list)


class Parser:
    def __init__(self, reasoning: pb.ReasoningFormat, calls: pb.ToolCallFormat) -> None:
        self.reasoning, self.calls = reasoning, calls
        _check(reasoning, calls)
        opener = _NEVER if calls.syntax == "none" else calls.open
        framing = "|".join(filter(None, [reasoning.ignore, calls.ignore])) or _NEVER
        self._next = _compile(f"(?P<call>{opener})|(?P<reasoning>{reasoning.open})|(?:{framing})")
        self.left_open = _compile(rf"(?:{reasoning.open})\s*\Z")
        self._reasoning_close = _compile(reasoning.close)
        self._head = _compile(calls.head)
        self._open = _compile(opener)
        self._another_call = _compile(f"(?:{opener})(?:{calls.head})")
        self._close = _compile(calls.close)
        self._parameter = _compile(calls.parameter_open), _compile(calls.parameter_close)

    def parse(self, text: str, opening: str, schemas: Schemas) -> Parsed:
        """`opening` is the end of the prompt, which may have opened the reasoning already."""
        parsed, content, thoughts = Parsed(), [], list[str]()
        position = self._think(text, 0, thoughts) if self.left_open.search(opening) else 0
        begun = False
        while (found := self._next.search(text, position)) and position < len(text):
            content.append(text[position : found.start()])
            begun = begun or bool(content[-1].strip())
            if found["call"] is not None:
                end, begun = self._read_call(text, found, schemas, parsed), True
            elif found["reasoning"] is not None and not begun:
                end = self._think(text, found.end(), thoughts)
            else:
                end = found.end()
                content.append(found["reasoning"] or "")  # Past the start it is only a mention.
            if end == position:
                break
            position = end
        parsed.reasoning = "\n".join(thoughts)
        parsed.content = "".join(content) + text[position:]
        if thoughts:
            parsed.content = parsed.content.lstrip("\n")
        if parsed.calls or parsed.malformed:
            parsed.content = parsed.content.rstrip()
        return parsed

    def _think(self, text: str, start: int, thoughts: list[str]) -> int:
        closed = self._reasoning_close.search(text, start)
        thoughts.append(text[start : closed.start() if closed else None].strip("\n"))
        return closed.end() if closed else len(text)

    def _read_call(self, text: str, opened: re.Match[str], schemas: Schemas, parsed: Parsed) -> int:
        """Adds the call, or reports it as malformed. Returns where it ends."""
        calls, end, why = list[Found](), 0, ""
        for closed in islice(self._close.finditer(text, opened.end()), _CLOSES_TRIED):
            if end and not self._may_be_one_value(text[end : closed.start()], bool(calls)):
                break
            try:
                calls = _exportable(
                    self._calls(text[opened.end() : closed.start()], opened, schemas)
                )
                end = closed.end()
            except (ValueError, RecursionError) as error:
                end, why = end or closed.end(), why or str(error)
        parsed.calls += calls
        if not calls:
            end = end or len(text)
            head = self._head.match(text, opened.end(), end)
            name = (opened.groupdict() | (head.groupdict() if head else {})).get("name") or ""
            why = why or "the call is not closed"
            parsed.malformed.append(Malformed(text[opened.start() : end], why, name))
        return end

    def _may_be_one_value(self, between: str, complete: bool) -> bool:
        """Whether the close before `between` may have stood inside a value. Only in unquoted
        tags can that be so for a call that was already `complete` there."""
        if self.calls.syntax != "tags":
            return not complete
        return not (self._open.search(between) or (complete and self._parameter[0].search(between)))

    def _calls(self, text: str, opened: re.Match[str], schemas: Schemas) -> list[Found]:
        head = self._head.match(text)
        if not head:
            raise ValueError("the call does not begin with a name")
        captured, body = opened.groupdict() | head.groupdict(), text[head.end() :]
        name, syntax = captured.get("name"), self.calls.syntax
        if not name:
            return (arguments.python_calls if syntax == "python" else arguments.json_calls)(body)
        if syntax == "tags":
            values = self._tagged(body, schemas.get(name))
        else:
            read = arguments.gemma_arguments if syntax == "gemma" else arguments.json_arguments
            values = read(body)
        return [Found(name, values, captured.get("id") or "")]

    def _tagged(self, body: str, schema: object) -> dict[str, Any]:
        # Nothing is quoted here, so a missing tag would let a value swallow the next call.
        if self._another_call.search(body):
            raise ValueError("the call is not closed before the next begins")
        values, tagged = {}, list(arguments.tagged_values(body, *self._parameter))
        missing = arguments.property_names(schema) - {tag["key"] for tag, _ in tagged}
        for tag, text in tagged:
            if any(inner["key"] in missing for inner in self._parameter[0].finditer(text)):
                raise ValueError(f"the argument {tag['key']!r} is not closed before the next")
            key, declared = tag["key"], tag.groupdict().get("string")
            if key in values:
                raise ValueError(f"the argument {key!r} is given twice")
            types = set() if declared else arguments.schema_types(schema, key)
            values[key] = text if declared == "true" else arguments.typed(text, types)
        return values


def _exportable(calls: list[Found]) -> list[Found]:
    """Python literals can hold what JSON and protobuf cannot: infinity and lone surrogates."""
    if any(json_depth(call.arguments) > DEFAULTS.json_depth for call in calls):
        raise ValueError("the arguments are nested too deeply")
    _strict_json(calls).encode()
    return calls


def _check(reasoning: pb.ReasoningFormat, calls: pb.ToolCallFormat) -> None:
    named = "(?P<name>" in calls.open + calls.head
    problems = {
        "reasoning needs open and close": not (reasoning.open and reasoning.close),
        f"tool_calls.syntax must be one of {', '.join(_SYNTAXES)}": calls.syntax not in _SYNTAXES,
        "tool_calls needs open and close": calls.syntax != "none"
        and not (calls.open and calls.close),
        'this syntax needs open or head to capture "name"': calls.syntax in ("tags", "gemma")
        and not named,
        'the python syntax finds the name itself: do not capture "name"': calls.syntax == "python"
        and named,
        'tags need parameter_close, and parameter_open to capture "key"': calls.syntax == "tags"
        and not ("(?P<key>" in calls.parameter_open and calls.parameter_close),
    }
    for problem, present in problems.items():
        if present:
            raise InvalidRequestError(f"reply_format: {problem}.")


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InvalidRequestError(f"reply_format: {pattern!r} does not compile: {error}") from None
