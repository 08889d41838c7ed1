"""Weight versions as numbers, for readers that bound staleness."""

import logging
import re
from collections.abc import Callable, Iterable

from compaction import v1 as pb
from compaction.core.errors import InvalidRequestError

logger = logging.getLogger("compaction.client")

MinVersion = int | Callable[[], int] | None


def oldest(traces: Iterable[pb.Trace]) -> int | None:
    """Of the trained tokens. None if there are none, or any has no numbered version."""
    spans = (span for trace in traces for span in trace.spans if not span.excluded)
    numbers = [number for span in spans for number in _numbers(span)]
    return None if None in numbers else min((n for n in numbers if n is not None), default=None)


def _numbers(span: pb.Span) -> list[int | None]:
    if sum(named.end - named.start for named in span.weight_versions) < span.end - span.start:
        return [None]
    return [_number(named.version) for named in span.weight_versions]


def _number(version: str) -> int | None:
    if version == "default":  # vLLM's name for the weights that it started with.
        return 0
    found = re.search(r"[0-9]+\Z", version)
    return int(found[0]) if found else None


def is_fresh(group_id: str, version: int | None, least: int | Callable[[], int]) -> bool:
    if version is None:
        raise InvalidRequestError(
            f"min_version is set, but {group_id!r} has tokens with no version that ends in a "
            "number. Call set_weight_version(0) before the first rollout."
        )
    least = least() if callable(least) else least
    if version < least:
        logger.warning("Passing over %r: version %d is below %d.", group_id, version, least)
    return version >= least
