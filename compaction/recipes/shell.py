"""Splits a launch script into the arguments that its commands get. Nothing is run.

shlex would not do: it forgets which quotes allow variables, and knows no here-documents.
"""

import os
import re
from collections.abc import Iterator

from compaction.recipes.source import unstamp

_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?:\$\{[^{}\s]*\}|[^\s'"\\;&|()<>])+""", re.S)
_TOKEN = re.compile(
    r"\\\n|#[^\n]*|>&\d"
    r"|(?<!<)<<-?[ \t]*\\?(?P<quote>['\"]?)(?P<tag>[A-Za-z_]\w*+)(?P=quote)"
    r"|(?P<end>\n|;|&&|\|\|)"
    rf"|(?P<word>[|>]|(?:{_PIECE.pattern})+)",
    re.DOTALL,
)
_TAG_LINE = re.compile(r"^\t*(\w+)$", re.MULTILINE)
_VARIABLE = re.compile(r"\\([\n\"\\$])|\$(\w+)|\$\{(\w+)(?::?[-=]((?:\$\{\w+\}|[^{}])*))?\}")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_PRELUDE = {"then", "else", "do", "{", "export", "local", "readonly", "declare"}
# Variables can double at each assignment. Past this many times the script, they are not known.
_MAX_GROWTH = 100


class _Variables(dict[str, str]):
    room = 0


def commands(script: str) -> Iterator[list[str]]:
    """Each command that does more than print. A variable that is not known stays as `$NAME`."""
    variables, words = _Variables(), list[str]()
    variables.room = _MAX_GROWTH * max(len(script), 1000)
    for token, rest, body in _tokens(script + "\n"):
        if token["word"] and (words or token["word"] not in _PRELUDE):
            pieces = _PIECE.findall(token["word"]) or [token["word"]]
            words.append("".join(_unquote(piece, variables) for piece in pieces))
        elif token["tag"]:
            body = body if token["quote"] else _expand(body, variables)
            words += [*re.findall(r"[|>](?!&)", rest), body]
        elif token["end"] and words:
            _assign(words, variables)
            if words[0] not in {"echo", "printf", "cat"} or {"|", ">"} & set(words):
                yield words
            words = []


def _tokens(script: str) -> Iterator[tuple[re.Match[str], str, str]]:
    """A here-document comes with the rest of its line, and its body. One that never ends may be
    a shift, as in `$((1<<n))`, so what follows it is still read as commands."""
    last, at = {line[1]: line.start() for line in _TAG_LINE.finditer(script)}, 0
    while token := _TOKEN.search(script, at):
        at = token.end()
        if not (tag := token["tag"]):
            yield token, "", ""
        elif last.get(tag, 0) > at:
            end = next(line for line in _TAG_LINE.finditer(script, at) if line[1] == tag)
            start = script.index("\n", at)
            yield token, script[at:start], script[start : end.start()]
            at = end.end()
        else:
            at = token.start() + len("<<")


def _assign(words: list[str], variables: _Variables) -> None:
    if words[0] in {"for", "read"}:
        variables.update({name: f"${name}" for name in words[1:] if name.isidentifier()})
    for word in words:
        if not (match := _ASSIGNMENT.fullmatch(word)):
            return
        name, value = unstamp(match[1]), match[2]
        # Which of two assignments runs can depend on a branch.
        if variables.setdefault(name, value) != value:
            variables[name] = f"${name}"


def _unquote(piece: str, variables: _Variables) -> str:
    if piece[0] == "'":
        return piece[1:-1]
    if piece[0] == "\\":
        return piece[1].strip("\n")
    return _expand(piece[1:-1] if piece[0] == '"' else piece, variables)


def _expand(text: str, variables: _Variables) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1]:
            return match[1].strip("\n")
        name = unstamp(match[2] or match[3])
        known = variables.get(name, os.environ.get(name))
        if match[4] is not None and not known:
            return _expand(match[4], variables)
        if known is None or len(known) > variables.room:
            return match[0]
        variables.room -= len(known)
        return known

    return _VARIABLE.sub(value, text)
