"""Parses YAML, JSON and TOML into one kind of tree, which remembers where each key is written."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

import yaml

from compaction.recipes.source import STAMPED, UNKNOWN, unstamp

SUFFIXES = {".yaml", ".yml", ".json", ".toml"}
# PyYAML raises KeyError for a `!!bool` that is not one.
UNREADABLE = (OSError, ValueError, KeyError, RecursionError, yaml.YAMLError)
# The group is what stays: a string, or all that follows a quote or comment which never ends.
_JSON_STRING_OR_COMMENT = re.compile(
    r'(?://|#)[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\])*"|".*|/\*.*)', re.DOTALL
)
# tomllib takes time and memory by the square of a key's parts.
_DEEP_TOML_KEY = re.compile(
    r"""(?:^[ \t\[]*+|[{,][ \t]*+)"""
    r"""(?:(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){200}""",
    re.MULTILINE,
)
_CORE = "tag:yaml.org,2002:"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`value` is a scalar, a Tree or a list of nodes. Only a flag's node has a `line`."""

    value: object
    path: Path
    line: int = 0


Tree = dict[str, Node]


def parse(text: str, path: Path) -> list[object]:
    """One value for each document in the file."""
    if path.suffix.lower() == ".toml":
        if _DEEP_TOML_KEY.search(text):
            raise ValueError("a key has more than 200 parts")
        return [_from_data(tomllib.loads(text), path)]
    if path.suffix.lower() == ".json":
        bare = _JSON_STRING_OR_COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), text)
        return [_from_data(json.loads(bare), path)]
    return [_from_yaml(node, path, {}) for node in yaml.compose_all(text, yaml.SafeLoader)]


def children(value: object) -> Tree:
    if isinstance(value, list):
        return {str(index): node for index, node in enumerate(value)}
    return value if isinstance(value, dict) else {}


def child(value: object, key: str) -> Node | None:
    """Like `children(value).get(key)`, without going through a list."""
    if isinstance(value, list):
        return value[int(key)] if key.isdecimal() and int(key) < len(value) else None
    return children(value).get(key)


def _entry(key: str, value: object, path: Path) -> tuple[str, Node]:
    stamp = STAMPED.search(key)
    return unstamp(key), Node(value, path, int(stamp["line"]) if stamp else 0)


def _from_data(data: object, path: Path) -> object:
    if isinstance(data, dict):
        return dict(_entry(key, _from_data(value, path), path) for key, value in data.items())
    if isinstance(data, list):
        return [Node(_from_data(item, path), path) for item in data]
    return data


def _from_yaml(node: yaml.Node, path: Path, built: dict[yaml.Node, object]) -> object:
    """Builds each node once, where PyYAML's own merging of `<<` can take exponential time."""
    if node in built:
        return built[node]
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node)
    if isinstance(node, yaml.SequenceNode):
        items: list[Node] = []
        built[node] = items
        items.extend(Node(_from_yaml(item, path, built), path) for item in node.value)
        return items
    tree: Tree = {}
    built[node] = tree
    for key, written in node.value:
        value = _from_yaml(written, path, built)
        if key.tag == f"{_CORE}merge":
            for base in [item.value for item in value] if isinstance(value, list) else [value]:
                tree.update({k: v for k, v in children(base).items() if k not in tree})
        else:
            name = key.value if isinstance(key, yaml.ScalarNode) else f"?{len(tree)}"
            tree.update([_entry(name, value, path)])
    return tree


def _scalar(node: yaml.ScalarNode) -> object:
    kind = node.tag.removeprefix(_CORE)
    # PyYAML reads `1:1:1:...` as a number in base 60, in quadratic time.
    if kind in {"bool", "int", "float", "null"} and len(node.value) < 300:
        return yaml.constructor.SafeConstructor().construct_object(node)
    return node.value if kind == "str" or STAMPED.search(node.value) else UNKNOWN
