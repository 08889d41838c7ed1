"""A trace's tokens as text, cut where its spans and its tokens start."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from compaction import Image, Span, Trace
from compaction.chat.tokenizer import Tokenizer
from compaction.show.report import image_title

# Bytes that stay incomplete for this many pieces are invalid. Waiting on would be quadratic.
_LONGEST_WAIT = 32


class Passage(NamedTuple):
    """A span, and the masked text between it and the span before."""

    masked: str
    span: Span
    # One for each token. A character that is split across tokens goes to the last of them.
    sampled: list[str]
    # Those in the masked text.
    images: list[Image]


def passages(trace: Trace, tokenizer: Tokenizer) -> Iterator[Passage]:
    """An image's tokens are given as a note."""
    ends = [end for span in trace.spans for end in range(span.start, span.end + 1)]
    ends += [end for image in trace.images for end in (image.start, image.end)]
    pieces, waiting = (
        _pieces(trace.token_ids.tolist(), sorted(ends), tokenizer),
        deque(trace.images),
    )
    for span in trace.spans:
        masked, images = next(pieces), []
        while waiting and waiting[0].start < span.start:
            images.append(image := waiting.popleft())
            _, after = islice(pieces, 2)
            masked += f"[{image_title(image)}]{after}"
        yield Passage(masked, span, list(islice(pieces, span.end - span.start)), images)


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
