"""Runs a chat template in a sandbox, in the dialect of Jinja that transformers gives it."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from compaction.core.errors import InvalidRequestError, TemplateRefusedError

Turn = dict[str, Any]
Variables = Mapping[str, Any]

# Variables that the service sets, and options that only apply_chat_template understands.
RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message"})
# Stands in a turn's content for an image, until the template gets that content as parts.
IMAGE = f"y{secrets.token_hex(6)}image"


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        try:
            self.syntax = _ENVIRONMENT.parse(source)
            self._compiled = _ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequestError(
                f"The chat template does not compile: line {error.lineno}: {error.message}"
            ) from None
        # Jinja copies a template's globals for each render, which is slow for its ChainMap.
        self._compiled.globals = dict(self._compiled.globals)
        # Some vision models' templates read content only as a list of parts.
        self._only_parts = False
        self._only_parts = not self._shows("zz0") and self._shows([{"type": "text", "text": "zz0"}])

    def render(self, messages: Sequence[Turn], variables: Variables, generate: bool = True) -> str:
        messages = [
            _in_parts(m) if self._only_parts or IMAGE in m["content"] else m for m in messages
        ]
        try:
            return self._compiled.render(
                variables, messages=messages, add_generation_prompt=generate
            )
        except Exception as error:  # A template is a program: it can fail in any way.
            raise TemplateRefusedError(f"The chat template failed: {error}") from None

    def _shows(self, content: object) -> bool:
        try:
            return "zz0" in self.render([{"role": "user", "content": content}], {})
        except TemplateRefusedError:
            return False


def _in_parts(turn: Turn) -> Turn:
    first, *rest = turn["content"].split(IMAGE)
    parts = [{"type": "text", "text": first}] * bool(first or not rest)
    for text in rest:
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return turn | {"content": parts}


def clock_variables(clock: float) -> Variables:
    return {"strftime_now": datetime.fromtimestamp(clock, UTC).strftime}


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for fine-tuning, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja reaches `message.role` through a failed attribute look-up, half of a render's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Of Jinja's dozen tests, only this one can fail for the types that templates use most.
        if type(obj) in (str, LoopContext, Namespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_DICT_ATTRIBUTES = frozenset(dir(dict))
_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
