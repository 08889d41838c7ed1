"""`compaction verify`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from compaction import (
    Client,
    CompactionError,
    InvalidRequestError,
    NotFoundError,
    Trace,
    UnavailableError,
)
from compaction import v1 as pb
from compaction.cli.reading import connect, named_rollouts
from compaction.show.text import count, printable
from compaction.verify.invariants import Fault, faults
from compaction.verify.report import Report
from compaction.verify.scoring import Scorer, score_trace

_FAULTS_SHOWN = 10


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.tolerance >= 0 and arguments.mean_tolerance >= 0):
        raise InvalidRequestError("A tolerance must be 0 or more.")
    named = named_rollouts(arguments)
    with connect(arguments.address) as client:
        verifier = _Verifier(client, _scorer(arguments), arguments)
        listed = (r.rollout_id for r in client.list_rollouts(arguments.run) if r.finished_at)
        for rollout_id in islice(named or listed, arguments.limit):
            try:
                verifier.check(rollout_id)
            except NotFoundError:
                if named:  # One that was listed has been pruned since.
                    raise
    return verifier.conclude()


def _scorer(arguments: argparse.Namespace) -> Scorer | None:
    # Each has dependencies of its own, which checking the invariants does without.
    if arguments.engine is not None:
        from compaction.verify.vllm import VllmScorer

        return VllmScorer(arguments.engine)
    if arguments.model is not None:
        from compaction.verify.local import LocalScorer

        return LocalScorer(arguments.model)
    if arguments.weight_version is not None:
        raise InvalidRequestError("--weight-version needs --engine or --model.")
    return None


@dataclass
class _Verifier:
    client: Client
    scorer: Scorer | None
    arguments: argparse.Namespace
    report: Report = field(default_factory=Report)
    counts: Counter[str] = field(default_factory=Counter)

    def check(self, rollout_id: str) -> None:
        found = list(self._faults(rollout_id))
        self.counts.update(rollout=1, failed=bool(found))
        for fault in found[:_FAULTS_SHOWN]:
            print(printable(f"FAIL {rollout_id}: {fault.check}: {fault.detail}"), flush=True)
        if len(found) > _FAULTS_SHOWN:
            print(printable(f"FAIL {rollout_id}: and {len(found) - _FAULTS_SHOWN:,} more"))

    def conclude(self) -> int:
        if not self.counts["rollout"]:
            raise InvalidRequestError("There is no finished rollout to verify.")
        for line in self.report.lines():
            print(printable(line))
        scored = sum(gap.tokens for gap in self.report.by_version.values())
        checked = ", ".join(count(self.counts[noun], noun) for noun in ("rollout", "trace", "call"))
        recomputed = f"Recomputed {count(scored, 'logprob')}."
        print(
            f"Checked {checked}.",
            recomputed if self.scorer else "Logprobs need --engine or --model.",
        )
        if self.counts["off"]:
            print(self.report.innocent_causes(), end="")
        if failed := self.counts["failed"]:
            print(f"FAILED: {count(failed, 'rollout')}.")
        elif failed := bool(self.scorer and not scored):
            print("FAILED: no logprob could be recomputed.")
        elif skipped := self.report.skipped.total():
            print(f"Passed, leaving out {skipped:,} of {scored + skipped:,} logprobs.")
        else:
            print("Passed.")
        return int(bool(failed))

    def _faults(self, rollout_id: str) -> Iterator[Fault]:
        try:
            rollout = self.client.get_rollout(rollout_id)
            traces = self.client.get_traces(rollout_id)
            calls = [call.proto for call in self.client.list_calls(rollout_id)]
        except (NotFoundError, UnavailableError, InvalidRequestError):
            raise
        except CompactionError as error:
            yield Fault("durable", f"the service cannot read it: {error}")
            return
        self.counts.update(trace=traces[0].trace_count, call=len(calls))
        yield from (broken := faults(rollout, calls, traces))
        if self.scorer and not broken:
            for trace in traces:
                yield from self._logprobs(self.scorer, rollout.settings, trace)

    def _logprobs(
        self, scorer: Scorer, settings: pb.RolloutSettings, trace: Trace
    ) -> Iterator[Fault]:
        given = self.arguments
        gap = self.report.add(trace, score_trace(scorer, settings, trace, given.weight_version))
        if gap.largest > given.tolerance or gap.mean > given.mean_tolerance:
            self.counts["off"] += 1
            off = f"is off by {gap.mean:.2g} on average and {gap.largest:.2g} at most"
            yield Fault("logprobs", f"trace {trace.trace_index} {off}")
