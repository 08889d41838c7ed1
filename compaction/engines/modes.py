"""Which sampling settings an engine's logprobs reflect, and so which mode they are in."""

from compaction import v1 as pb
from compaction.core.errors import LogprobModeError
from compaction.core.sampling import NEUTRAL

# The settings that an engine applies before it takes logprobs.
Applied = frozenset[str]
RAW: Applied = frozenset()
PROCESSED: Applied = frozenset(NEUTRAL)


def describe(applied: Applied) -> str:
    named = {RAW: "raw logprobs", PROCESSED: "processed logprobs"}
    return named.get(applied) or f"logprobs after {', '.join(sorted(applied))}"


def mode_of(
    sampling: pb.Sampling, applied: Applied, for_processed: str, for_raw: str
) -> pb.LogprobMode:
    """Refuses an engine whose logprobs are not the ones that `sampling` asks to record."""
    settings = {
        # Engines sample greedily by keeping one token, not by dividing by 0.
        "top_k" if (name, value) == ("temperature", 0) else name: f"{name}={value}"
        for name, neutral in NEUTRAL.items()
        if (value := getattr(sampling, name)) != neutral
    }
    seen = ", ".join(text for name, text in settings.items() if name in applied)
    unseen = ", ".join(text for name, text in settings.items() if name not in applied)
    if seen and sampling.raw_logprobs:
        raise LogprobModeError(
            f"raw_logprobs is set, but the engine reports logprobs after applying {seen}. "
            f"{for_raw}, or remove raw_logprobs."
        )
    if unseen and not sampling.raw_logprobs:
        raise LogprobModeError(
            f"The engine reports logprobs from before {unseen}, which are not those of the "
            f"sampling distribution. {for_processed}, or set raw_logprobs: true in the sampling "
            "settings to record raw logprobs on purpose."
        )
    raw = unseen or (not seen and "temperature" not in applied)
    return pb.LOGPROB_MODE_RAW if raw else pb.LOGPROB_MODE_PROCESSED
