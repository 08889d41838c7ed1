"""Users' own steps: Python functions in the entry-point group `compaction.steps`."""

import inspect
import json
import logging
import traceback
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import entry_points
from itertools import pairwise
from typing import Any

from compaction import messages
from compaction import v1 as pb
from compaction.core.errors import InvalidRequestError, StepFailedError
from compaction.core.history import History
from compaction.core.limits import Limits
from compaction.core.steps import as_task, task_span
from compaction.core.strategy import STEP_NAMES
from compaction.service.checks import check_message

logger = logging.getLogger(__name__)

GROUP = "compaction.steps"


def check(strategy: pb.Strategy, limits: Limits) -> None:
    for step in (step.custom for step in strategy.steps if step.HasField("custom")):
        function = _load(step.name)
        options = limits.load_json(step.options_json, dict, f"The options of {step.name}")
        try:
            inspect.signature(function).bind([], [], **options)
        except TypeError as error:
            raise InvalidRequestError(f"The options of {step.name} do not fit: {error}.") from None


def run(step: pb.CustomStep, seen: History, new: History, limits: Limits) -> History:
    """The function gets and returns OpenAI-shaped dicts. Those it leaves alone keep their ids."""
    given = [messages.to_dict(entry.message) for entry in seen]
    originals = {id(message): entry for message, entry in zip(given, seen, strict=True)}
    shown = [messages.to_dict(entry.message) for entry in new]
    try:
        returned = _load(step.name)(list(given), shown, **json.loads(step.options_json or "{}"))
        copies = {entry.message.SerializeToString(): entry for entry in seen}
        kept = tuple(_entry(item, originals.get(id(item)), copies, limits) for item in returned)
    except Exception as error:  # A user's function can fail in any way.
        where = "".join(traceback.format_tb(error.__traceback__))  # Its message may quote a prompt.
        logger.error("The step %s failed with %s:\n%s", step.name, type(error).__name__, where)
        raise StepFailedError(f"The step {step.name} failed: {error!r}") from None
    if not kept + new or _parted(kept + new) - _parted(seen + new):
        raise StepFailedError(
            f"The step {step.name} left no message, or parted a tool call from its result."
        )
    if _images(kept) - _images(seen):
        raise StepFailedError(f"The step {step.name} added an image.")
    task, untouched = task_span(kept), set(map(id, seen))
    return tuple(
        as_task(entry) if at in task and id(entry) not in untouched else entry
        for at, entry in enumerate(kept)
    )


@lru_cache
def _load(name: str) -> Callable[..., Any]:
    registered = entry_points(group=GROUP)
    if name not in registered.names:
        known = ", ".join([*STEP_NAMES, *sorted(registered.names)])
        raise InvalidRequestError(f"There is no step {name!r} on the server. Steps: {known}.")
    try:
        function: Callable[..., Any] = registered[name].load()
    except Exception as error:
        raise StepFailedError(f"The step {name} cannot be imported: {error!r}") from None
    return function


def _entry(
    item: object, original: pb.Entry | None, copies: dict[bytes, pb.Entry], limits: Limits
) -> pb.Entry:
    message = messages.to_proto(item, "a message that it returned")
    if original is not None and original.message == message:
        return original
    check_message(message, "a message that it returned", limits)
    edited = pb.Entry(message=message, edited=message.role == "assistant")
    return copies.get(message.SerializeToString(), edited)


def _parted(history: History) -> Counter[str]:
    """Calls that nothing answers, results that answer nothing, and results with no reply."""
    found = [entry.message for entry in history]
    calls = Counter(call.id for message in found for call in message.tool_calls)
    results = Counter(message.tool_call_id for message in found if message.tool_call_id)
    adrift = Counter(
        ""
        for before, message in pairwise([pb.Message(), *found])
        if message.role == "tool" and before.role not in ("assistant", "tool")
    )
    return (calls - results) + (results - calls) + adrift


def _images(history: History) -> set[bytes]:
    return {image.digest for entry in history for image in entry.message.images}
