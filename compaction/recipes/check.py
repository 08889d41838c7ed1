"""Judges the value that each flag ends up with."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from compaction.core.errors import HistoryFlagError, InvalidRequestError
from compaction.core.flags import KEEPS_HISTORY, drops_history
from compaction.recipes.defaults import Composer
from compaction.recipes.interpolation import Scope, resolve
from compaction.recipes.report import Finding, Report
from compaction.recipes.source import UNKNOWN, read, unstamp
from compaction.recipes.strings import in_script, in_string
from compaction.recipes.tree import SUFFIXES, UNREADABLE, Node, children, parse

_PROSE_KEYS = {"description", "help", "doc", "note", "notes", "comment", "_comment"}
# A relative interpolation can differ at each alias of a value, but aliases can nest into
# billions of places, so only the first few are visited. The last of those stands for the rest.
_MAX_VISITS = 32


def check_recipes(*paths: str | os.PathLike[str]) -> None:
    """Raises HistoryFlagError with every finding, or else InvalidRequestError if a file could not
    be checked."""
    report = scan_recipes(*paths)
    if report.findings:
        raise HistoryFlagError("\n".join([*report.errors, report.explain()]))
    if report.errors:
        raise InvalidRequestError("\n".join(report.errors))


def scan_recipes(*paths: str | os.PathLike[str]) -> Report:
    """Like `check_recipes`, but returns what it found."""
    report = Report()
    for recipe in dict.fromkeys(map(Path, paths)):
        causes: list[str] = []
        try:
            report.findings += _findings(recipe, causes)
        except UNREADABLE as error:
            causes.append(unstamp(str(error)))
        report.errors += [f"Cannot check {recipe}: {cause}" for cause in causes]
    return report


def _findings(recipe: Path, causes: list[str]) -> list[Finding]:
    found: dict[tuple[Path, int, str], Finding] = {}
    for key, node, scope in _flags(recipe, causes):
        flag, value = key.rpartition(".")[2], resolve(node.value, scope)
        if isinstance(value, dict | list):
            value = UNKNOWN
        if value is UNKNOWN or drops_history(flag, value):
            value = unstamp(value) if isinstance(value, str) else value
            finding = Finding(recipe, node.path, node.line, key, value)
            found.setdefault((node.path, node.line, flag), finding)
    return [found[place] for place in sorted(found)]


def _flags(recipe: Path, causes: list[str]) -> Iterator[tuple[str, Node, Scope]]:
    text = read(recipe)
    if recipe.suffix.lower() not in SUFFIXES:
        for flag, line, value in in_script(text):
            yield flag, Node(value, recipe, line), (UNKNOWN,)
        return
    for document in parse(text, recipe):
        composer = Composer(recipe, document)
        yield from _walk(Node(composer.compose(), recipe), (), (), Counter())
        causes += composer.missing


def _walk(
    node: Node, keys: tuple[str, ...], scope: Scope, visits: Counter[int]
) -> Iterator[tuple[str, Node, Scope]]:
    name = keys[-1].rpartition(".")[2] if keys else ""
    if name in KEEPS_HISTORY:
        yield _dotted(*keys), node, scope
        return
    is_prose = isinstance(node.value, str) and name in _PROSE_KEYS
    if is_prose or visits[id(node.value)] == _MAX_VISITS or any(node.value is up for up in scope):
        return
    visits[id(node.value)] += 1
    if visits[id(node.value)] == _MAX_VISITS:
        scope = (*scope[:1], *[UNKNOWN] * (len(scope) - 1))
    if isinstance(node.value, str):
        for flag, line, value in in_string(node.value):
            yield _dotted(*keys, flag), Node(value, node.path, line), scope or (UNKNOWN,)
    for part, child in children(node.value).items():
        yield from _walk(child, (*keys, part), (*scope, node.value), visits)


def _dotted(*keys: str) -> str:
    return ".".join(keys).lstrip(".")
