"""Jinja's sandbox, in the dialect that transformers gives it.

Its checks are most of a render's time, so they are skipped where the type alone decides them.
"""

import json
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
# Attributes that always exist, and that the sandbox always hands over as they are.
_HARMLESS = {
    dict: {"get", "items", "keys", "values"},
    str: {"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace", "lower"},
    LoopContext: {"index", "index0", "first", "last", "length", "previtem", "nextitem"},
}


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(None, obj, attribute)
        if kind is Namespace and attribute[:1] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        elif attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(obj)
        if kind is Macro:
            args = (context.eval_ctx, *args)
        elif not (
            obj is Namespace or (kind is BuiltinMethodType and type(obj.__self__) in _HARMLESS)
        ):
            return super().call(context, obj, *args, **kwargs)
        # Jinja adds these for functions that take the context.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return obj(*args, **kwargs)


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for fine-tuning, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if not (ensure_ascii or sort_keys) and indent is None and separators is None:
        return to_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# json.dumps makes a new encoder for each call that gives it an option.
to_json = json.JSONEncoder(ensure_ascii=False).encode

SANDBOX = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
SANDBOX.filters["tojson"] = _tojson
SANDBOX.globals["raise_exception"] = _raise_exception
