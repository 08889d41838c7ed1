"""Resolves a value that is one OmegaConf interpolation. What cannot be resolved is UNKNOWN."""

import os
import re

from compaction.recipes.source import UNKNOWN, literal, unstamp
from compaction.recipes.tree import child

# The containers around a value, from the root down.
Scope = tuple[object, ...]

_WHOLE = re.compile(r"\$\{\s*+(?:(?P<resolver>[\w.]+)\s*:)?(?P<body>.*)\}")
_MISSING = object()
_MAX_STEPS = 100


def resolve(value: object, scope: Scope) -> object:
    value, _ = _Resolver().follow(value, scope)
    return UNKNOWN if value is _MISSING else value


class _Resolver:
    def __init__(self) -> None:
        self._steps = 0  # References can form a circle.

    def follow(self, value: object, scope: Scope) -> tuple[object, Scope]:
        if value == "???":
            return _MISSING, scope
        if not isinstance(value, str) or "${" not in value:
            return value, scope
        self._steps += 1
        match = _WHOLE.fullmatch(unstamp(value))
        if not match or self._steps > _MAX_STEPS:
            return UNKNOWN, scope
        if match["resolver"]:
            return self._call(match["resolver"], match["body"], scope), scope
        return self._select(match["body"].strip(), scope)

    def _select(self, key: str, scope: Scope) -> tuple[object, Scope]:
        if "$" in key:
            return UNKNOWN, scope
        dots = len(key) - len(key.lstrip("."))
        if dots > len(scope):
            return _MISSING, scope
        index = len(scope) - dots if dots else 0
        value, scope = scope[index], scope[:index]
        for part in re.findall(r"[^.\[\]]+", key):
            if not (node := child(value, part)):
                return UNKNOWN if value is UNKNOWN else _MISSING, scope
            value, scope = self.follow(node.value, (*scope, value))
        return value, scope

    def _call(self, resolver: str, arguments: str, scope: Scope) -> object:
        if resolver == "oc.decode":
            text, _ = self.follow(literal(arguments.strip()), scope)
            return literal(text) if isinstance(text, str) else text
        name, comma, written = (part.strip() for part in arguments.partition(","))
        name = str(literal(name))
        if resolver == "oc.select":
            value, _ = self._select(name, scope)
        elif resolver == "oc.env" and "$" not in name:
            value = os.environ.get(name, _MISSING)
        else:
            return UNKNOWN
        if value is not _MISSING or not comma:
            return value
        default, _ = self.follow(literal(written), scope)
        # `oc.env` turns its default into a string, so `false` reaches the template as "False".
        return str(default) if resolver == "oc.env" and isinstance(default, int) else default
