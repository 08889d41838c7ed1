"""A rollout as one HTML page that runs nothing and loads nothing."""

from bisect import bisect
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from compaction import Call, Image, Trace
from compaction.chat.tokenizer import Tokenizer
from compaction.images import data_url
from compaction.show import report as words
from compaction.show.decode import Passage, passages
from compaction.show.report import Report
from compaction.show.text import abridged, count, printable

# The logprobs at which a trained token's colour changes, negated.
_SHADES = (0.1, 0.5, 1, 2, 4)
_LONGEST_REPEAT = 2000
_REPEAT_EDGE = 200


class _Token(NamedTuple):
    text: str
    shade: int
    logprobs: str


class _Block(NamedTuple):
    call: Call
    # Text, each with the number of characters that are left out after it.
    masked: list[tuple[str, int]]
    trained: list[_Token]
    excluded: str
    images: list[Image]


def render(report: Report, tokenizer: Tokenizer) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("compaction.show", "."),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, abridged=abridged, count=count, shades=_SHADES)
    seen: set[str] = set()
    return environment.get_template("page.html.jinja").render(
        report=report,
        data_url=data_url,
        embedded={},
        ticks=_ticks(max(map(_largest_context, report.calls.values()), default=1)),
        call_ticks=_ticks(len(report.calls)),
        traces=((trace, _blocks(report, trace, tokenizer, seen)) for trace in report.traces),
    )


def _printable(value: object) -> object:
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value), keep="\n\t") if plain else value


def _largest_context(call: Call) -> int:
    usage, boundary = call.reply.usage, call.reply.boundary
    return max(
        usage.prompt_tokens + usage.sampled_tokens, boundary.tokens_before if boundary else 0
    )


def _ticks(largest: int) -> range:
    """A few round numbers, from 0 to `largest` or just past it."""
    steps = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    step = next(step for step in steps if step * 6 >= largest)
    return range(0, largest + step, step)


def _blocks(report: Report, trace: Trace, tokenizer: Tokenizer, seen: set[str]) -> list[_Block]:
    """`seen` holds the lines of earlier traces, and gains this one's."""
    blocks, text = list[_Block](), list[str]()
    for passage in passages(trace, tokenizer):
        masked, span, sampled, images = passage
        kept = trace.boundary and not blocks
        blocks.append(
            _Block(
                call=report.calls[span.call_id],
                masked=list(_without_repeats(masked, seen)) if kept else [(masked, 0)],
                trained=[] if span.excluded else list(_tokens(trace, passage)),
                excluded="".join(sampled) if span.excluded else "",
                images=images,
            )
        )
        text += [masked, *sampled]
    seen.update("".join(text).splitlines(keepends=True))
    return blocks


def _without_repeats(prompt: str, seen: set[str]) -> Iterator[tuple[str, int]]:
    """Every trace repeats the history that it kept. Whole, that would make the page quadratic."""
    for repeated, lines in groupby(prompt.splitlines(keepends=True), seen.__contains__):
        text = "".join(lines)
        if repeated and len(text) > _LONGEST_REPEAT:
            yield text[:_REPEAT_EDGE], len(text) - 2 * _REPEAT_EDGE
            text = text[-_REPEAT_EDGE:]
        yield text, 0


def _tokens(trace: Trace, passage: Passage) -> Iterator[_Token]:
    """Tokens that only together make a character are shown as one."""
    logprobs, start = trace.logprobs[passage.span.start : passage.span.end].tolist(), 0
    for end, text in enumerate(passage.sampled, 1):
        if text or end == len(logprobs):
            own, start = logprobs[start:end], end
            yield _Token(text, bisect(_SHADES, -sum(own)), " ".join(f"{x:.3g}" for x in own))
