"""Recomputes a trace's logprobs, and says why for the tokens where it cannot."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from compaction import Span, Trace
from compaction import v1 as pb
from compaction.core.sampling import reshaping

Errors = npt.NDArray[np.float64]


class Scorer(Protocol):
    applies_temperature: bool
    sees_images: bool

    def window(self, settings: pb.RolloutSettings) -> int:
        """The most tokens that it scores in one sequence."""

    def obstacle(self, settings: pb.RolloutSettings) -> str:
        """Why it can score nothing of this rollout, or ""."""

    def score(
        self, settings: pb.RolloutSettings, trace: Trace, end: int, temperature: float
    ) -> list[float]:
        """For each token up to `end`, its logprob given those before it. The first gets 0."""


class Scored(NamedTuple):
    # Absolute, for each trained token, by the weight version that sampled it.
    errors: dict[str, Errors]
    # Trained tokens that were not recomputed, by the reason.
    skipped: Counter[str]


class _Piece(NamedTuple):
    version: str
    start: int
    end: int


def score_trace(
    scorer: Scorer, settings: pb.RolloutSettings, trace: Trace, only_version: str | None
) -> Scored:
    """One pass over the trace for each temperature in it, however many calls it has."""
    wanted, skipped = defaultdict[float, list[_Piece]](list), Counter[str]()
    reach, beyond = _reach(trace, scorer.window(settings), scorer.sees_images)
    for span in (span for span in trace.spans if not span.excluded):
        temperature, obstacle = _temperature(span, scorer)
        obstacle = scorer.obstacle(settings) or obstacle
        for version, start, end in _pieces(span):
            if only_version not in (None, version):
                skipped["sampled by another weight version"] += end - start
            elif obstacle:
                skipped[obstacle] += end - start
            else:
                skipped[beyond] += max(end - max(start, reach), 0)
                if start < reach:
                    wanted[temperature].append(_Piece(version, start, min(end, reach)))
    errors = defaultdict[str, list[Errors]](list)
    for temperature, pieces in wanted.items():
        found = scorer.score(settings, trace, pieces[-1].end, temperature)
        gaps = np.abs(np.array(found) - trace.logprobs[: len(found)])
        for version, start, end in pieces:
            errors[version].append(np.nan_to_num(gaps[start:end], nan=np.inf, posinf=np.inf))
    return Scored({version: np.concatenate(parts) for version, parts in errors.items()}, +skipped)


def _reach(trace: Trace, most: int, sees_images: bool) -> tuple[int, str]:
    """Where scoring must stop, and why."""
    window = most, f"past the {most:,} tokens that can be scored"
    if not trace.images or (sees_images and len(trace.token_ids) <= most):
        return window
    why = "they follow an image, which takes --model, with a model that sees and fits the trace"
    return min(window, (trace.images[0].start, why))


def _temperature(span: Span, scorer: Scorer) -> tuple[float, str]:
    """The one that the span's logprobs were recorded at, and why they cannot be recomputed."""
    settings, temperature = reshaping(span.sampling), span.sampling.temperature
    if span.logprob_mode == "raw" or not settings:
        return 1.0, ""
    said = f"recorded after {', '.join(settings)}"
    if not temperature or settings != [f"temperature={temperature}"]:
        return 1.0, f"{said}, which recomputing does not apply"
    if not scorer.applies_temperature:
        return 1.0, f"{said}, and an engine's prompt logprobs are raw (--model can apply it)"
    return temperature, ""


def _pieces(span: Span) -> Iterator[_Piece]:
    """All of the span. The version is "" where the engine reported none."""
    done = span.start
    for part in span.weight_versions:
        start, end = max(span.start + part.start, done), span.start + part.end
        if start > done:
            yield _Piece("", done, start)
        if end > start:
            yield _Piece(part.version, start, end)
        done = max(start, end)
    if done < span.end:
        yield _Piece("", done, span.end)
