"""Merges a recipe with what its `defaults:` names, by the rules of NeMo-RL or of Hydra."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from compaction.recipes.source import read, unstamp
from compaction.recipes.tree import UNREADABLE, Node, Tree, children, parse

_HEADER = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")
_YAML = (".yaml", ".yml")
_MAX_ENTRIES = 1000


@dataclass(frozen=True)
class _Place:
    """A file, its Hydra config group, and the keys under which its content goes."""

    path: Path
    group: str = ""
    package: tuple[str, ...] = ()


class Composer:
    """Composes one recipe. `missing` collects the parents that could not be found."""

    def __init__(self, recipe: Path, document: object) -> None:
        self.missing: list[str] = []
        self._recipe, self._document = recipe, document
        self._folders = list(_search_path(recipe, document))
        self._overrides: dict[tuple[str, tuple[str, ...]], object] = {}
        self._entries = 0

    def compose(self) -> object:
        return self._compose(_Place(self._recipe), self._document, (self._recipe.resolve(),))

    def _compose(self, place: _Place, body: object, chain: tuple[Path, ...]) -> object:
        entries = _entries(body)
        self._entries += len(entries) or 1
        if self._entries > _MAX_ENTRIES:
            raise ValueError(f"`defaults` leads to more than {_MAX_ENTRIES} entries")
        if isinstance(body, dict) and entries:
            body = {key: node for key, node in body.items() if key != "defaults"}
        for key in reversed(place.package):
            body = {key: Node(body, place.path)}
        if not entries:
            return body
        by_path = all(not group and str(name).endswith(_YAML) for group, name in entries)
        if ("", "_self_") not in entries:
            entries.append(("", "_self_"))
        layers = []
        # Backwards, because an `override` changes the entries before it.
        for group, name in reversed(entries):
            if (group, name) == ("", "_self_"):
                layers.append(body)
            elif by_path:
                layers += self._load(replace(place, path=place.path.parent / str(name)), chain)
            else:
                layers += self._hydra(place, group, _fill(name, entries), chain)
        merged: object = {}
        for layer in reversed(layers):
            merged = _merge(*_replace_sections(merged, layer), {})
        return merged

    def _hydra(
        self, parent: _Place, key: str, choice: object, chain: tuple[Path, ...]
    ) -> Iterator[object]:
        *keywords, target = key.split() or [str(choice)]
        written, _, explicit = target.partition("@")
        if not key:
            written, choice = posixpath.split(written)
        group = posixpath.normpath(posixpath.join(parent.group, written)).lstrip("/")
        package = _package(parent.package, explicit or written.replace("/", "."), group)
        if "override" in keywords:
            self._overrides.setdefault((group, package), choice)
            return
        choice = self._overrides.get((group, package), choice) if key else choice
        for name in reversed([node.value for node in children(choice).values()] or [choice]):
            if name in (None, "???", []) or group.split("/")[0] == "hydra":
                continue
            file = Path(group, str(name) if str(name).endswith(_YAML) else f"{name}.yaml")
            paths = [folder / file for folder in self._folders]
            path = next(filter(Path.is_file, paths), paths[0])
            if path.is_file() or "optional" not in keywords:
                yield from self._load(_Place(path, group, package), chain, header=not explicit)

    def _load(self, place: _Place, chain: tuple[Path, ...], header: bool = False) -> list[object]:
        if place.path.resolve() in chain:
            raise ValueError(f"`defaults` leads in a circle, back to {place.path}")
        if not place.path.is_file():
            self.missing.append(f"`defaults` leads to {place.path}, which is not a file")
            return []
        try:
            text = read(place.path)
            documents = parse(text, place.path)
        except UNREADABLE as error:
            raise ValueError(f"its parent {place.path}: {error}") from None
        if header and (declared := _HEADER.match(text)):
            place = replace(place, package=_package((), declared[1], place.group))
        chain = (*chain, place.path.resolve())
        return [self._compose(place, body, chain) for body in documents if body is not None]


def _entries(body: object) -> list[tuple[str, object]]:
    """(group, choice) pairs, where a plain name has no group. Other tools use the key `defaults`
    for ordinary settings, which gives no pairs."""
    node = children(body).get("defaults")
    if node is None or isinstance(node.value, dict):
        return []
    if isinstance(node.value, str):
        return [("", unstamp(node.value))] if node.value.endswith(_YAML) else []
    entries: list[tuple[str, object]] = []
    for item in children(node.value).values():
        pairs = list(children(item.value).items())
        if isinstance(item.value, str):
            entries.append(("", unstamp(item.value)))
        elif len(pairs) == 1 and isinstance(pairs[0][1].value, str | list | None):
            entries.append((pairs[0][0], pairs[0][1].value))
        else:
            return []
    return entries


def _fill(choice: object, entries: list[tuple[str, object]]) -> object:
    """In a defaults list, `${group}` is the choice made for that group."""
    if not isinstance(choice, str):
        return choice
    chosen = {group: name for group, name in entries if isinstance(name, str)}
    return re.sub(r"\$\{([^{}]+)\}", lambda m: chosen.get(m[1], m[0]), unstamp(choice))


def _package(parent: tuple[str, ...], written: str, group: str) -> tuple[str, ...]:
    if written == "_group_":
        parent, written = (), group.replace("/", ".")
    keys = list(parent)
    for key in written.split("."):
        if key == "_global_":
            keys.clear()
        elif key not in ("", "_here_"):
            keys.append(key)
    return tuple(keys)


def _search_path(recipe: Path, document: object) -> Iterator[Path]:
    """Hydra's root and working directory are set at launch, so any folder above may be either."""
    above = recipe.resolve().parents
    yield recipe.parent
    for key in ("hydra", "searchpath"):
        document = node.value if (node := children(document).get(key)) else None
    for node in children(document).values():
        scheme, _, folder = str(node.value).rpartition("://")
        folder = folder.replace(".", "/") if scheme == "pkg" else folder
        yield from (base / folder for base in (Path(), *above))
    yield from above


def _replace_sections(base: object, layer: object) -> tuple[Tree, Tree]:
    """NeMo-RL honours `_override_: true` in top-level sections only, and then removes it."""
    base, layer = dict(children(base)), dict(children(layer))
    for key, node in layer.items():
        section = dict(children(node.value))
        if (marker := section.pop("_override_", None)) and marker.value:
            base.pop(key, None)
            layer[key] = replace(node, value=section)
    return base, layer


def _merge(base: Tree, layer: Tree, merged: dict[tuple[int, int], Tree]) -> Tree:
    """`merged` holds each pair's result, as aliases can repeat a pair without end."""
    pair = id(base), id(layer)
    if pair not in merged:
        tree = merged[pair] = dict(base)
        for key, node in layer.items():
            old = base.get(key)
            if old and isinstance(old.value, dict) and isinstance(node.value, dict):
                tree[key] = replace(node, value=_merge(old.value, node.value, merged))
            elif not (old and node.value == "???"):
                tree[key] = node
    return merged[pair]
