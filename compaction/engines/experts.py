"""Routed experts: one row for each token that the model took as input."""

import io
from typing import Any

import numpy as np
import numpy.typing as npt

from compaction.core.errors import EngineFailedError


def aligned(rows: npt.NDArray[Any] | None, first: int, tokens: int) -> npt.NDArray[Any]:
    """The rows from `first` on, of a prompt and reply of `tokens` together."""
    if rows is None:
        raise EngineFailedError(
            "The rollout asks for routed experts, and the engine returned none. Start it with "
            "--enable-return-routed-experts, on a mixture-of-experts model."
        )
    wanted = tokens - 1 - first
    # An engine that does not know how to leave the first rows out sends them all.
    if rows.ndim != 3 or rows.dtype.kind not in "iu" or len(rows) not in (wanted, tokens - 1):
        raise EngineFailedError(
            f"The engine returned routed experts of shape {rows.shape} and type {rows.dtype}, "
            f"where {wanted} rows of integers by layer and top-k were due."
        )
    return rows[len(rows) - wanted :]


def from_npy(data: bytes) -> npt.NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(data))
    except (ValueError, EOFError, MemoryError) as error:
        raise EngineFailedError(f"The engine's routed experts are not valid: {error}") from None


def to_npy(rows: npt.NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), rows)
    return file.getvalue()
