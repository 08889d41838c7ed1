"""A batch's images, as the inputs that the model's processor makes of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from compaction.client.traces import Trace
from compaction.core.errors import InvalidRequestError, SettingsMismatchError


def processor_inputs(traces: Sequence[Trace], processor: Any) -> dict[str, Any]:
    """`pixel_values` and so on, as torch tensors, for one right-padded row a trace."""
    ids = np.zeros((len(traces), max((len(t.token_ids) for t in traces), default=0)), np.int64)
    for row, trace in zip(ids, traces, strict=True):
        row[: len(trace.token_ids)] = trace.token_ids
    return row_inputs([[trace] for trace in traces], ids, processor)


def row_inputs(rows: Sequence[Sequence[Trace]], input_ids: Any, processor: Any) -> dict[str, Any]:
    """`rows` holds the traces of each row of `input_ids`, in the order of their tokens."""
    shown = [trace for row in rows for trace in row if trace.images]
    if not shown:
        return {}
    if processor is None:
        raise InvalidRequestError(
            f"Rollout {shown[0].rollout_id!r} has images. Pass the model's processor."
        )
    options = shown[0].image_options
    if any(trace.image_options != options for trace in shown):
        raise SettingsMismatchError("The traces were made with different image_options.")
    from compaction.images import Processed, decode  # Pillow comes with the processor.

    pictures = [[decode(image.data) for trace in row for image in trace.images] for row in rows]
    processed = Processed(processor, pictures, options)
    if processed.token_ids != [_image_tokens(row) for row in rows]:
        raise SettingsMismatchError(
            "The processor gives these images other tokens than they were sampled with. Use the "
            "served model's processor, as it loads."
        )
    placeholder = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
    # The service refuses this in a trace with images, and cannot know what else a batch will hold.
    for trace in (trace for row in rows for trace in row if not trace.images):
        if placeholder in trace.token_ids:
            raise InvalidRequestError(
                f"Rollout {trace.rollout_id!r} has a trace with the image placeholder and no "
                "image. The model would give it another trace's, so leave its group out."
            )
    return processed.tensors | processed.token_types(input_ids)


def _image_tokens(row: Sequence[Trace]) -> list[int]:
    spans = (trace.token_ids[image.start : image.end] for trace in row for image in trace.images)
    return [token for span in spans for token in span.tolist()]
