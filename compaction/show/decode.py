"""A trace's tokens as text, cut where its spans and its tokens start."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from compaction import Span, Trace
from compaction.chat.tokenizer import Tokenizer

# Bytes that stay incomplete for this many pieces are invalid. Waiting on would be quadratic.
_LONGEST_WAIT = 32


class Passage(NamedTuple):
    """A span, and the masked text between it and the span before."""

    masked: str
    span: Span
    # One for each token. A character that is split across tokens goes to the last of them.
    sampled: list[str]


def passages(trace: Trace, tokenizer: Tokenizer) -> Iterator[Passage]:
    ends = [end for span in trace.spans for end in range(span.start, span.end + 1)]
    pieces = _pieces(trace.token_ids.tolist(), ends, tokenizer)
    for span in trace.spans:
        yield Passage(next(pieces), span, list(islice(pieces, span.end - span.start)))


def _pieces(ids: list[int], ends: Sequence[int], tokenizer: Tokenizer) -> Iterator[str]:
    """The text up to each of `ends`, from the one before.

    Each is decoded behind the last whole piece, since SentencePiece drops a leading space.
    """
    context = whole = shown = waited = 0
    for end in ends:
        text = tokenizer.text(ids[context:end])
        wait = text.endswith("\ufffd") and waited < _LONGEST_WAIT and end < len(ids)
        ready = text.rstrip("\ufffd") if wait else text
        yield ready[shown:]
        if wait:
            shown, waited = max(shown, len(ready)), waited + 1
        elif end > whole:
            context, whole, waited = whole, end, 0
            shown = len(tokenizer.text(ids[context:end]))
