"""Strategies: checking them, fitting them to a window, and when a pass is due."""

from collections.abc import Callable

from compaction import v1 as pb
from compaction.core.context import Context
from compaction.core.copies import copied
from compaction.core.errors import InvalidRequestError
from compaction.core.history import History
from compaction.core.presets import PRESETS

STEP_NAMES = [name for name in pb.Step.DESCRIPTOR.fields_by_name if name != "custom"]

_INSTRUCTIONS = (
    "Your context is nearly full, and earlier turns are about to be removed. Write a summary that "
    "lets you go on with the task without them: what you have done, what you have found, and what "
    "remains. Keep exact names, paths and numbers. Do not call a tool. Reply with the summary only."
)
_SUMMARY_TOKENS = 4096
# For what a template writes around the instructions, and the hint on a second try.
_FRAMING_TOKENS = 64


def resolve(strategy: pb.Strategy) -> pb.Strategy:
    """A checked copy, with its preset written out so that a rollout pins the meaning."""
    if strategy.preset:
        return copied(_preset(strategy))
    trigger, steps = strategy.trigger, ", ".join(STEP_NAMES)
    names = [step.WhichOneof("step") for step in strategy.steps]
    folds = [step.fold for step in strategy.steps if step.HasField("fold")]
    summary = summarize_step(strategy) or pb.Summarize()
    problems = {
        f"has no steps. Steps: {steps}": not names and strategy != pb.Strategy(),
        f"has an entry that names no step. Steps: {steps}": None in names,
        "has a trigger that can never fire. Give it a condition, or leave it out": (
            strategy.HasField("trigger") and trigger == pb.Trigger()
        ),
        "has a share that is not between 0 and 1": not (
            0 <= trigger.window_share < 1 and 0 <= strategy.target_share < 1
        ),
        "gives a size both in tokens and as a share": (trigger.tokens and trigger.window_share)
        or (strategy.target_tokens and strategy.target_share),
        "has more than one summarize step": names.count("summarize") > 1,
        "has a summarize.max_tokens of 0": summary.HasField("max_tokens")
        and not summary.max_tokens,
        "has a fold without start_tool and end_tool": not all(
            f.start_tool and f.end_tool for f in folds
        ),
    }
    for problem, present in problems.items():
        if present:
            raise InvalidRequestError(f"The strategy {problem}.")
    return copied(strategy)


def _preset(strategy: pb.Strategy) -> pb.Strategy:
    if strategy != pb.Strategy(preset=strategy.preset):
        raise InvalidRequestError("A strategy is either a preset or a trigger and steps, not both.")
    if strategy.preset not in PRESETS:
        raise InvalidRequestError(
            f"There is no preset {strategy.preset!r}. Presets: {', '.join(PRESETS)}."
        )
    return PRESETS[strategy.preset]


def summarize_step(strategy: pb.Strategy) -> pb.Summarize | None:
    return next((step.summarize for step in strategy.steps if step.HasField("summarize")), None)


def instructions(options: pb.Summarize) -> str:
    return options.instructions or _INSTRUCTIONS


def summary_tokens(options: pb.Summarize, window: int) -> int:
    return options.max_tokens or min(_SUMMARY_TOKENS, max(window // 8, 1))


def reserve(strategy: pb.Strategy, window: int, count_tokens: Callable[[str], int]) -> int:
    """What asking for a summary and writing it take at the end of the window."""
    if (options := summarize_step(strategy)) is None:
        return 0
    return count_tokens(instructions(options)) + _FRAMING_TOKENS + summary_tokens(options, window)


def fit(strategy: pb.Strategy, window: int, reserved: int, max_tokens: int) -> None:
    """Turns the strategy's shares into tokens."""
    room = window - reserved
    room -= min(max_tokens, room // 2)
    if share := strategy.trigger.window_share:
        strategy.trigger.tokens, strategy.trigger.window_share = max(int(share * room), 1), 0
    if share := strategy.target_share:
        strategy.target_tokens, strategy.target_share = max(int(share * room), 1), 0


def check_fits(strategy: pb.Strategy, window: int, reserved: int) -> None:
    if strategy.trigger.tokens + reserved >= window:
        summary = f", of which a summary needs {reserved}," if reserved else ""
        raise InvalidRequestError(
            f"The window of {window} tokens{summary} would overflow first: trigger.tokens is "
            f"{strategy.trigger.tokens}. Lower it{' or summarize.max_tokens' * bool(reserved)}."
        )


def due(
    trigger: pb.Trigger, parent: Context, new: History, tokens: int, longest: int, max_tokens: int
) -> str:
    """The trigger that fires for a prompt of `tokens`, or "". A prompt and its reply may have
    `longest` tokens together."""
    last = parent.progress
    if trigger.tokens and tokens > trigger.tokens:
        # Without the wait, a strategy that cannot get under its trigger starts a trace a call.
        waits = trigger.tokens < last.tokens_after_pass > tokens - trigger.tokens / 4
        # Recipes often set max_tokens to the whole window, which must not undo the wait.
        wanted = min(max_tokens, (longest - trigger.tokens) // 2)
        if not waits or tokens + max(wanted, 1) > longest:
            return "tokens"
    if 0 < trigger.images < len(parent.images) + sum(len(entry.message.images) for entry in new):
        return "images"
    if trigger.every_calls and last.calls_since_pass >= trigger.every_calls:
        return "every_calls"
    if trigger.user_message and any(entry.message.role == "user" for entry in new):
        return "user_message"
    return ""
