"""Finds flags that are set inside text: scripts, overrides, and JSON or YAML held in a string."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from compaction.recipes.shell import commands
from compaction.recipes.source import STAMPED, UNKNOWN, literal

_FLAG = STAMPED.pattern
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|\$\{[^{}]*\}|[^\s,;}\]]+(?:,(?i:true|false)\b)*)"""
_FORMS = [
    re.compile(form, re.MULTILINE)
    for form in (
        # {"flag": value}, {flag: value}, or a line of YAML
        rf"""(?:^[ \t]*|(?<!\$)[{{,]\s*)\\*["']?(?:\w+\.)*{_FLAG}\\*["']?\s*:\s*{_VALUE}""",
        # +a.flag=value, but not Hydra's deletion, ~a.flag=value
        rf"""(?:^|;)[ \t]*+(?!~)(?>[^\s;]*?{_FLAG}["'\]]*[ \t]*=(?!=))"""
        rf"""[ \t]*{_VALUE}(?=[ \t]*(?:$|[,;}}]))""",
        # --a.flag value
        rf"^--[\w.-]*{_FLAG}(?:$| (?!-){_VALUE}| -)",
    )
]
_DATA = re.compile(r"""\s*(?:\S*=)?['"]?[{\[]""")
_COMMAND = re.compile(r"\.(?:py|sh)\b|\bpython|(?:^|\s)(?:--|\+)\w|\w\.\w+=|^\w+=\S+\s+\w+=")
_JINJA_OR_COMMENT = re.compile(
    r"""\{%(?:(?!\{%).)*?%\}|(?<!\\)(\\"[^"\\\n]*\\"|"(?:\\.|[^"\\\n])*")|(?<!\S)#[^\n]*""",
    re.DOTALL,
)
_AWAITS_VALUE = re.compile(rf'{_FLAG}(?:\]?:?|":)$')


class Mention(NamedTuple):
    flag: str
    line: int
    value: object


def in_script(script: str) -> Iterator[Mention]:
    for words in commands(script):
        for index, word in enumerate(words):
            if _AWAITS_VALUE.search(word) and len(word.split()) == 1:
                yield from _in_data(" ".join(words[index : index + 3]))
            elif len(word.split()) > 1 and (name := re.match(r"[A-Z_]+=", word)):
                yield from in_string(word[name.end() :])
            else:
                yield from in_string(word)


def in_string(text: str) -> Iterator[Mention]:
    if not STAMPED.search(text):
        return
    # Such as `COMMAND="uv run train.py ..."`, whose quotes a second shell will remove.
    is_command = len(text.split()) > 1 and _COMMAND.search(text)
    if is_command:
        yield from in_script(text)
    if not is_command or _DATA.match(text):
        yield from _in_data(_JINJA_OR_COMMENT.sub(lambda match: match[1] or "", text))


def _in_data(text: str) -> Iterator[Mention]:
    for form in _FORMS:
        for match in form.finditer(text):
            yield Mention(match["flag"], int(match["line"]), _value(match["value"]))


def _value(written: str | None) -> object:
    if written is None or re.search(r"`|\$(?!\{)", written):
        return UNKNOWN
    return literal(written)
