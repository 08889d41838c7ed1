"""What every trainer adapter requires of its trainer and of the traces that it is given."""

from collections.abc import Mapping, Sequence

from compaction.client.traces import Trace
from compaction.core.errors import InvalidRequestError, SettingsMismatchError


def require(rules: Mapping[str, object]) -> None:
    """Each key says what a trainer's config must hold, and its value whether it does."""
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise SettingsMismatchError(f"Compacted rollouts need {'; '.join(broken)}.")


def rollout_rows(traces: Sequence[Trace]) -> list[Trace]:
    """The traces with a trained token, of one whole rollout that has a reward."""
    # A trainer takes the list for one rollout, so anything else would skew its baseline.
    ids = {trace.rollout_id for trace in traces}
    if len(ids) != 1 or len(traces) != max(traces[0].trace_count, 1):
        raise InvalidRequestError("Pass all the traces of one rollout, as get_traces returns them.")
    if traces[0].reward is None:
        raise InvalidRequestError(
            f"Rollout {traces[0].rollout_id!r} has no reward. An episode must return one, or "
            "finish its rollout with one."
        )
    return [trace for trace in traces if trace.loss_mask.any()]
