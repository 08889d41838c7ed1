"""Tells control tokens from text that only looks like them.

A marker is a control token's text, such as "<|im_end|>". Each has an alias that nobody outside
this process can guess. The template and the reply parser work on *marked* text, where a marker
is a control token and an alias stands for the same characters as plain text. The tokenizer knows
its control tokens by their aliases, so it sees the reverse, and `swap` goes between the two.
"""

import re
import secrets
from collections.abc import Collection
from itertools import groupby
from typing import Any


class Markers:
    def __init__(self, markers: Collection[str]) -> None:
        # Lower-case letters and digits pass unchanged through escaping, JSON and normalizers.
        nonce = f"q{secrets.token_hex(8)}"
        self.aliases = {marker: f"{nonce}{n}q" for n, marker in enumerate(sorted(markers))}
        self._swapped = self.aliases | {alias: marker for marker, alias in self.aliases.items()}
        self._nonce = nonce
        self._alias = re.compile(rf"({nonce}\d+q)")
        self.pattern = re.compile(f"({_trie(sorted(markers))})" if markers else "((?!))")

    def hide(self, text: str) -> str:
        """Plain text as marked text."""
        return self.pattern.sub(self._other, text)

    def reveal(self, marked: str) -> str:
        """Marked text as people read it."""
        return self._alias.sub(self._other, marked) if self._nonce in marked else marked

    def swap(self, text: str) -> str:
        if self._nonce not in text:
            return self.hide(text)
        pieces = self._alias.split(text)
        pieces[::2] = map(self.hide, pieces[::2])
        pieces[1::2] = map(self._swapped.__getitem__, pieces[1::2])
        return "".join(pieces)

    def first(self, among: Collection[str], marked: str) -> re.Match[str] | None:
        for found in self.pattern.finditer(marked):
            if found[0] in among:
                return found
        return None

    def hide_in(self, value: Any) -> Any:
        return _map_strings(self.hide, value)

    def reveal_in(self, value: Any) -> Any:
        return _map_strings(self.reveal, value)

    def to_pieces(self, marked: str) -> list[str]:
        """Marked text in a form that outlives this process: text and markers by turns."""
        return [self.reveal(piece) for piece in self.pattern.split(marked)]

    def from_pieces(self, pieces: Collection[str]) -> str:
        return "".join(piece if n % 2 else self.hide(piece) for n, piece in enumerate(pieces))

    def _other(self, match: re.Match[str]) -> str:
        return self._swapped[match[0]]


def _map_strings(change: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _trie(words: list[str]) -> str:
    """A pattern for the longest of the sorted `words`. A flat one would try each at every "<"."""
    branches = [
        re.escape(first) + _trie([word[1:] for word in group])
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if not branches:
        return ""
    if "" in words:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
