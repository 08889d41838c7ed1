"""Cuts a large JSON body into its messages without parsing it.

A parser holds the interpreter's lock until it is done, so a thread alone would not keep a long
history from stalling every other request. Each piece is small enough to parse in one go.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from compaction.core.echoes import MOST_VALUES
from compaction.core.errors import LimitExceededError

_PIECE_BYTES, _MOST_MESSAGES, _BODY_VALUES = 16 * 2**20, 100_000, 4_000_000
_STRIDE = 2**18
_QUOTE = ord('"')
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_KEY = re.compile(rb'[{,]\s*"messages"\s*:\s*\[\Z')

Numbers = NDArray[np.int64]


def split(body: bytearray) -> tuple[bytes, list[memoryview]]:
    """The body with an empty list of messages, and each message."""
    view, (places, depths) = memoryview(body), _structure(body)
    cuts = _cuts(body, places, depths)
    if len(cuts) - 1 > _MOST_MESSAGES:
        raise LimitExceededError(f"A request holds at most {_MOST_MESSAGES} messages.")
    edges = places[cuts]
    _check(np.diff(edges), np.diff(cuts), "A message")
    size, values = len(body) - np.diff(edges).sum(), len(places) - np.diff(cuts).sum()
    _check(size, values, "The body, less its messages,")
    if not len(cuts):
        return bytes(body), []
    messages = [view[start + 1 : end] for start, end in pairwise(edges.tolist())]
    return b"".join((view[: edges[0] + 1], view[edges[-1] :])), messages


def _check(sizes: Numbers | np.int64, values: Numbers | np.int64, what: str) -> None:
    if np.any(sizes > _PIECE_BYTES) or np.any(values > MOST_VALUES):
        raise LimitExceededError(
            f"{what} is past the limit of {_PIECE_BYTES} bytes or {MOST_VALUES} JSON values."
        )


def _cuts(body: bytearray, places: Numbers, depths: Numbers) -> Numbers:
    """Which marks open the list of messages, separate them and close it. None if it has none."""
    outer = np.flatnonzero(depths <= 1)[:MOST_VALUES]
    for before, end in pairwise(outer.tolist()):
        start = before + 1
        if start < end and _KEY.match(body, places[before], places[start] + 1):
            inner = start + np.flatnonzero(depths[start:end] == 2)
            commas = inner[np.frombuffer(body, np.uint8)[places[inner]] == ord(",")]
            return np.concatenate(([start], commas, [end]))
    return outer[:0]


def _structure(body: bytearray) -> tuple[Numbers, Numbers]:
    """Where the brackets and commas outside strings are, and the depth after each."""
    found, count, quotes = [np.zeros(0, np.int64)], 0, 0
    for start, text in _unescaped(body):
        if quotes % 2 and _QUOTE not in text:
            continue  # Within one string, as most of an image is.
        marks = np.flatnonzero(np.frombuffer(text.translate(_IS_MARK), bool))
        is_quote = np.frombuffer(text, np.uint8)[marks] == _QUOTE
        found.append(start + marks[~is_quote & ((quotes + is_quote.cumsum()) % 2 == 0)])
        quotes, count = quotes + int(is_quote.sum()), count + len(found[-1])
        if count > _BODY_VALUES:
            raise LimitExceededError(f"The body holds more than {_BODY_VALUES} JSON values.")
    places = np.concatenate(found)
    return places, _STEP[np.frombuffer(body, np.uint8)[places]].cumsum()


def _unescaped(body: bytearray) -> Iterator[tuple[int, bytearray]]:
    """Stretches of the body, with escaped quotes blanked out."""
    start = 0
    while text := body[start : start + _STRIDE]:
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        yield start, text
        start += len(text) + text.endswith(b"\\")
