"""Sums logprob errors up by trace, boundary and weight version, in constant memory."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from compaction import Trace
from compaction.verify.scoring import Errors, Scored

_WORST_SHOWN = 10
_BFLOAT16_LARGEST, _BFLOAT16_MEAN = 1, 0.08


@dataclass(order=True)
class Gap:
    largest: float = 0.0
    total: float = 0.0
    tokens: int = 0

    def add(self, errors: Errors) -> None:
        self.largest = max(self.largest, float(errors.max()))
        self.total += float(errors.sum())
        self.tokens += len(errors)

    @property
    def mean(self) -> float:
        return self.total / max(self.tokens, 1)


@dataclass
class Report:
    by_boundary: defaultdict[str, Gap] = field(default_factory=lambda: defaultdict(Gap))
    by_version: defaultdict[str, Gap] = field(default_factory=lambda: defaultdict(Gap))
    worst: list[tuple[Gap, str]] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)

    def add(self, trace: Trace, scored: Scored) -> Gap:
        """Returns the trace's own gap."""
        own, kind = Gap(), trace.boundary.kind if trace.boundary else "(none)"
        for version, errors in scored.errors.items():
            for gap in (own, self.by_boundary[kind], self.by_version[version or "(none)"]):
                gap.add(errors)
        if own.tokens:
            entry = own, f"{trace.rollout_id}, trace {trace.trace_index}"
            self.worst = heapq.nlargest(_WORST_SHOWN, [*self.worst, entry])
        self.skipped += scored.skipped
        return own

    def lines(self) -> Iterator[str]:
        if self.worst:
            yield from _table("worst traces", ((name, gap) for gap, name in self.worst))
            yield from _table("boundary", self.by_boundary.items())
            yield from _table("weight version", self.by_version.items())
            yield ""
        for reason, tokens in self.skipped.most_common():
            yield f"Not recomputed ({tokens:,} of the trained tokens): {reason}."

    def innocent_causes(self) -> str:
        """Lines on what would give these errors though every record is right."""
        gaps, said = self.by_version.values(), ""
        if len(gaps) > 1:
            said += "A model holds one version of the weights. Name it with --weight-version.\n"
        if all(gap.largest <= _BFLOAT16_LARGEST and gap.mean <= _BFLOAT16_MEAN for gap in gaps):
            options = f"--tolerance {_BFLOAT16_LARGEST} --mean-tolerance {_BFLOAT16_MEAN}"
            said += f"If either side ran in bfloat16, its rounding needs {options}.\n"
        return said


def _table(heading: str, gaps: Iterable[tuple[str, Gap]]) -> Iterator[str]:
    yield ""
    yield f"{'tokens':>11}  {'mean error':>10}  {'largest':>8}  {heading}"
    for name, gap in gaps:
        yield f"{gap.tokens:>11,}  {gap.mean:>10.1e}  {gap.largest:>8.1e}  {name}"
