"""A short run of benchmarks/faults.py, in which each kind of fault strikes once."""

from dataclasses import replace

import pytest

from benchmarks import faults

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def logs(models):
    return faults.run(models("qwen3"), seed=0, rounds=1)


def test_no_answered_call_is_lost_or_trained_twice_and_each_rollout_is_read_once(logs, models):
    print(dict(logs.counts))
    assert not any((broken := faults.audit(logs, models("qwen3"))).values()), broken
    assert logs.counts["most open at once"] == 256
    assert logs.counts["calls committed"] > logs.counts["calls answered"]
    assert all(logs.counts[f"generations {k}"] for k in ("that hung", "that failed", "of garbage"))


def test_the_audit_notices_logs_that_disagree(logs, models):
    first = next(trace for trace in logs.traces if not trace.trace_index)
    altered = [replace(logged, prompt=logged.prompt[1:]) for logged in logs.engine]
    for promise, change in {
        "answered calls lost": {"traces": logs.traces[1:]},
        "samples trained twice": {"traces": [*logs.traces, first]},
        "trained but never answered": {"answered": dict(list(logs.answered.items())[1:])},
        "not as the engine logged": {"engine": altered},
        "rollouts not followed once": {"traces": [*logs.traces, first]},
        "rollouts not in one whole group": {"groups": logs.groups[1:]},
    }.items():
        assert faults.audit(replace(logs, **change), models("qwen3"))[promise], promise
