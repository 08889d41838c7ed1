"""Cuts a JSON body into its messages without parsing it.

A parser holds the interpreter's lock until it is done, so a thread alone would not keep a long
history from stalling every other request. Each piece is small enough to parse in one go.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compaction.core.echoes import MOST_VALUES
from compaction.core.errors import LimitExceededError

_PIECE_BYTES, _MOST_MESSAGES, _BODY_SIGNS = 16 * 2**20, 100_000, 4_000_000
_STRIDE, _KEY_BYTES = 2**18, 2**16
_QUOTE = ord('"')
_IS_SIGN = bytes(byte in b'"[]{},' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_KEY = re.compile(rb'[{,]\s*"messages"\s*:\s*\[(?!\s*\])')

Numbers = NDArray[np.int64]


class Split(NamedTuple):
    # The body with an empty list of messages.
    rest: bytes
    # Where each message starts, and then where the list has ended.
    starts: list[int]
    # How many brackets and commas lie outside strings.
    signs: int


def split(body: bytearray, messages: int = 0, signs: int = 0) -> Split:
    """The `messages` and `signs` that were left out of `body` count toward the limits."""
    view, (places, depths) = memoryview(body), _structure(body, _BODY_SIGNS - signs)
    cuts = _cuts(body, places, depths)
    if messages + len(cuts) - 1 > _MOST_MESSAGES:
        raise LimitExceededError(f"A request holds at most {_MOST_MESSAGES} messages.")
    if len(body) > MOST_VALUES:  # A smaller one is within these limits, whatever it holds.
        _check_pieces(len(body), places, depths, cuts)
    starts = (places[cuts] + 1).tolist()
    rest = b"".join((view[: starts[0]], view[starts[-1] - 1 :])) if starts else bytes(body)
    return Split(rest, starts, signs + len(places))


def _check_pieces(size: int, places: Numbers, depths: Numbers, cuts: Numbers) -> None:
    begins_value = np.diff(depths, prepend=0) >= 0
    sizes, values = np.diff(places[cuts]), np.diff(begins_value.cumsum()[cuts])
    _check(sizes.max(initial=0), values.max(initial=0), "A message")
    _check(size - sizes.sum(), begins_value.sum() - values.sum(), "The body, less its messages,")


def _check(size: np.int64, values: np.int64, what: str) -> None:
    if size > _PIECE_BYTES or values > MOST_VALUES:
        raise LimitExceededError(
            f"{what} is past the limit of {_PIECE_BYTES} bytes or {MOST_VALUES} JSON values."
        )


def _cuts(body: bytearray, places: Numbers, depths: Numbers) -> Numbers:
    """Which signs open the list of messages, separate them and close it. None if it has none."""
    outer = np.flatnonzero(depths <= 1)[:MOST_VALUES]
    for before, end in pairwise(outer.tolist()):
        start = before + 1
        if start < end and _KEY.match(body, places[before], places[before] + _KEY_BYTES):
            inner = start + np.flatnonzero(depths[start:end] == 2)
            commas = inner[np.frombuffer(body, np.uint8)[places[inner]] == ord(",")]
            return np.concatenate(([start], commas, [end]))
    return outer[:0]


def _structure(body: bytearray, most: int) -> tuple[Numbers, Numbers]:
    """Where the brackets and commas outside strings are, and the depth after each."""
    found, count, quotes = [np.zeros(0, np.int64)], 0, 0
    for start, text in _unescaped(body):
        if quotes % 2 and _QUOTE not in text:
            continue  # Within one string, as most of an image is.
        signs = np.flatnonzero(np.frombuffer(text.translate(_IS_SIGN), bool))
        is_quote = np.frombuffer(text, np.uint8)[signs] == _QUOTE
        found.append(start + signs[~is_quote & ((quotes + is_quote.cumsum()) % 2 == 0)])
        quotes, count = quotes + int(is_quote.sum()), count + len(found[-1])
        if count > most:
            raise LimitExceededError(f"The body holds more than {_BODY_SIGNS} brackets and commas.")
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
