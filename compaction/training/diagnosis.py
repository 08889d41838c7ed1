"""Compares a trainer's logprobs with the recorded ones, and names the likely cause of a gap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from compaction.client.traces import Trace
from compaction.core.errors import InvalidRequestError
from compaction.core.sampling import reshaping

Cause = Literal[
    "none",
    "not_finite",
    "shifted",
    "context",
    "stale_weights",
    "temperature",
    "truncation",
    "noise",
]
Floats = npt.NDArray[np.float64]

# float32 agrees within 1e-4. bfloat16 is off by 0.04 on average, and by 0.3 at most.
_EXACT, _NOISE_MEAN, _NOISE_LARGEST = 1e-3, 0.06, 1.0
# One part of the tokens stands out if its mean error is this many times another's.
_STANDS_OUT = 3
# Fewer tokens than this show a pattern by chance.
_FEWEST = 10
# The mean logprob of text falls by more than this only if the wrong tokens are being scored.
_UNRELATED = 5.0


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    explanation: str
    # Absolute, over the trained tokens.
    mean_error: float
    max_error: float
    tokens: int

    def __str__(self) -> str:
        return (
            f"{self.tokens:,} logprobs differ by {self.mean_error:.2g} on average and "
            f"{self.max_error:.2g} at most. {self.explanation}"
        )


class _Tokens:
    """Arrays with a value for each trained token."""

    def __init__(self, traces: Sequence[Trace], rows: Sequence[Floats]) -> None:
        trained = np.concatenate([trace.loss_mask for trace in traces]) == 1
        self.ours = np.concatenate([trace.logprobs for trace in traces])[trained]
        self.theirs = np.concatenate(rows)[trained]
        self.gap = self.theirs - self.ours
        self.error = np.abs(self.gap)
        # Which of them directly follow another.
        self.follows = np.diff(np.flatnonzero(trained)) == 1
        crossed = [trace.boundary is not None for trace in traces]
        self.after_boundary = np.repeat(crossed, [len(row) for row in rows])[trained]
        self.versions = np.concatenate([_versions(trace) for trace in traces])[trained]
        spans = [span for trace in traces for span in trace.spans if not span.excluded]
        processed = [span.sampling for span in spans if span.logprob_mode != "raw"]
        self.settings = sorted({text for sampling in processed for text in reshaping(sampling)})


def diagnose(traces: Sequence[Trace], logprobs: Sequence[npt.ArrayLike]) -> Diagnosis:
    """`logprobs` has a row for each trace, unshifted: value i is of token i given those before it.
    Only trained tokens are compared."""
    rows = _rows(traces, logprobs)
    tokens = _Tokens(traces, rows)
    cause, explanation = next((cause, text) for cause, test in _TESTS if (text := test(tokens)))
    error = tokens.error
    return Diagnosis(cause, explanation, float(error.mean()), float(error.max()), len(error))


def _rows(traces: Sequence[Trace], logprobs: Sequence[npt.ArrayLike]) -> list[Floats]:
    rows = [np.asarray(row, np.float64) for row in logprobs]
    if len(rows) != len(traces):
        raise InvalidRequestError(
            f"There are {len(traces)} traces and {len(rows)} rows of logprobs."
        )
    for index, (trace, row) in enumerate(zip(traces, rows, strict=True)):
        if row.shape != trace.token_ids.shape:
            raise InvalidRequestError(
                f"Row {index} has the shape {row.shape}, and its trace {len(trace.token_ids)} "
                "tokens. Cut padding off, and put a 0 before a row that starts at the second token."
            )
    if not any(trace.loss_mask.any() for trace in traces):
        raise InvalidRequestError("The traces have no trained token to compare.")
    return rows


def _versions(trace: Trace) -> npt.NDArray[np.object_]:
    versions = np.full(len(trace.token_ids), "", object)
    for span in trace.spans:
        for part in span.weight_versions:
            versions[span.start + part.start : span.start + part.end] = part.version
    return versions


def _none(tokens: _Tokens) -> str:
    return "They agree." if tokens.error.max() <= _EXACT else ""


def _not_finite(tokens: _Tokens) -> str:
    bad = (~np.isfinite(tokens.theirs)).sum()
    return f"{bad:,} of the trainer's are NaN or infinite." if bad else ""


def _shifted(tokens: _Tokens) -> str:
    ours, theirs, follows = tokens.ours, tokens.theirs, tokens.follows
    for way, gap in (("early", theirs[:-1] - ours[1:]), ("late", theirs[1:] - ours[:-1])):
        if follows.any() and _stands_out(tokens.error, np.abs(gap[follows])):
            return f"The trainer's lie one position too {way}. Logprob i belongs to token i."
    if tokens.gap.mean() < -_UNRELATED:
        return (
            "The trainer finds these tokens all but impossible, as when it scores token i with "
            "the logits at position i. They are at i - 1. Another model would also do this."
        )
    return ""


def _stands_out(errors: Floats, others: Floats) -> bool:
    enough = min(len(errors), len(others)) >= _FEWEST
    return enough and bool(errors.mean() > max(_STANDS_OUT * others.mean(), _EXACT))


def _some_versions(tokens: _Tokens) -> str:
    """Judged among traces of one kind, so that a wrong context is not taken for a version."""
    for kind in (~tokens.after_boundary, tokens.after_boundary):
        versions, error = tokens.versions[kind], tokens.error[kind]
        by_version = {version: error[versions == version] for version in set(versions)}
        best = min(by_version, key=lambda version: by_version[version].mean(), default="")
        if len(by_version) > 1 and _stands_out(error[versions != best], by_version[best]):
            return (
                f"The trainer's weights are closest to version {best!r}; others sampled the rest."
            )
    return ""


def _context(tokens: _Tokens) -> str:
    after, error, versions = tokens.after_boundary, tokens.error, tokens.versions
    if not _stands_out(error[after], error[~after]):
        return ""
    shared = set(versions[after]) & set(versions[~after])
    return (
        "The gap is in traces that start at a boundary. Each trace must be a sequence of its own, "
        "with positions from 0 and no attention to another."
        + ("" if shared else " Other weight versions sampled them, which may be the cause instead.")
    )


def _temperature(tokens: _Tokens) -> str:
    """A lower temperature raises every probability above a half, and lowers the small ones."""
    likely = tokens.gap[(tokens.ours > np.log(0.5)) & (tokens.ours < np.log(0.995))]
    if len(likely) < _FEWEST or not tokens.gap.std():
        return ""
    trend = np.corrcoef(tokens.ours, tokens.gap)[0, 1]
    for sign, way in ((1, "lower"), (-1, "higher")):
        if (sign * likely > 0).mean() >= 0.9 and sign * trend > 0.5:
            recorded = ", ".join(tokens.settings) or "temperature=1.0"
            return f"The trainer's temperature is {way} than that of the logprobs ({recorded})."
    return ""


def _truncation(tokens: _Tokens) -> str:
    """Cutting the tail off raises the probability of every token that is left."""
    greedy = "temperature=0.0"
    cuts = [
        text for text in tokens.settings if text.startswith(("top_", "min_p")) or text == greedy
    ]
    if cuts and np.maximum(tokens.gap, 0).sum() < 0.1 * tokens.error.sum():
        return f"The logprobs were recorded after {', '.join(cuts)}, which the trainer leaves out."
    return ""


def _noise(tokens: _Tokens) -> str:
    if tokens.error.mean() <= _NOISE_MEAN and np.quantile(tokens.error, 0.999) <= _NOISE_LARGEST:
        return "That is the size of bfloat16 rounding, which can hide a small change of weights."
    return ""


def _all_versions(_: _Tokens) -> str:
    return (
        "The gap has no pattern, so the trainer's weights are probably not those that sampled. A "
        "context that is wrong in every trace looks the same."
    )


# The first that explains the gap is its cause.
_TESTS: list[tuple[Cause, Callable[[_Tokens], str]]] = [
    ("none", _none),
    ("not_finite", _not_finite),
    ("shifted", _shifted),
    ("stale_weights", _some_versions),
    ("context", _context),
    ("truncation", _truncation),
    ("temperature", _temperature),
    ("noise", _noise),
    ("stale_weights", _all_versions),
]
