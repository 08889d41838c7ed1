"""`compaction plan`."""

import argparse
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice

import uvloop
from rich.console import Console

from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.model import ChatModel
from compaction.cli.reading import connect
from compaction.core.errors import InvalidRequestError, TemplateRefusedError
from compaction.core.presets import PRESETS
from compaction.documents import to_strategy
from compaction.planning.episodes import Episode, recorded, transcripts
from compaction.planning.replay import Cost, planner

logger = logging.getLogger(__name__)

_Source = tuple[ChatModel, Iterator[Episode]]
_HEADINGS = [
    ["", "traces per", "peak", "prefilled", "trainer", "per trained", ""],
    ["strategy", "rollout", "context", "again", "tokens", "token", "overflows"],
]


def run(arguments: argparse.Namespace) -> int:
    names = arguments.strategies or [
        "none",
        *(n for n, s in PRESETS.items() if s.HasField("trigger")),
    ]
    strategies = {name: to_strategy({} if name == "none" else name) for name in names}
    with (_from_file if arguments.file else _from_server)(arguments) as (model, episodes):
        if not (window := arguments.window or model.window):
            raise InvalidRequestError("The model's config gives no window. Pass --window.")
        episodes = (_capped(e, arguments.max_tokens) for e in islice(episodes, arguments.limit))
        costs = uvloop.run(price(model, episodes, strategies, window, arguments.summary_tokens))
    _print(costs, window, arguments.summary_tokens)
    return 0


async def price(
    model: ChatModel,
    episodes: Iterable[Episode],
    strategies: Mapping[str, pb.Strategy],
    window: int,
    summary_tokens: int,
) -> dict[str, Cost]:
    costs = {name: Cost() for name in strategies}
    with Console(stderr=True).status("") as status:
        async with planner(model, window, summary_tokens) as replay:
            for number, episode in enumerate(episodes, 1):
                status.update(f"episode {number}")
                try:
                    found = {name: await replay.cost(episode, s) for name, s in strategies.items()}
                except TemplateRefusedError as error:  # For all, so that they stay comparable.
                    logger.warning("Skipping %r: %s", episode.start.rollout_id, error)
                    continue
                for name, cost in found.items():
                    costs[name].add(cost)
    return costs


def _capped(episode: Episode, max_tokens: int | None) -> Episode:
    if max_tokens:
        episode.start.sampling.max_tokens = max_tokens
    return episode


@contextmanager
def _from_file(arguments: argparse.Namespace) -> Iterator[_Source]:
    if not arguments.model:
        raise InvalidRequestError("Transcripts need --model, for its tokenizer and template.")
    model = _load(arguments.model, arguments)
    yield model, transcripts(arguments.file, model)


@contextmanager
def _from_server(arguments: argparse.Namespace) -> Iterator[_Source]:
    with connect(arguments.address) as client:
        found = client.list_rollouts(arguments.run)
        ids = (one.rollout_id for one in found if one.finished_at and one.call_count)
        if (first := next(ids, None)) is None:
            raise InvalidRequestError("The server has no finished rollout to replay.")
        settings = client.get_rollout(first).settings
        model = _load(arguments.model or settings.model, arguments, settings.image_options_json)
        yield model, recorded(client, chain([first], ids), model, bool(arguments.chat_template))


def _load(name: str, arguments: argparse.Namespace, image_options_json: str = "") -> ChatModel:
    files = read_model(name, arguments.chat_template or "")
    return ChatModel(files, pb.ReplyFormat(), image_options_json)


def _print(costs: Mapping[str, Cost], window: int, summary_tokens: int) -> None:
    count = next(iter(costs.values())).episodes
    if not count:
        raise InvalidRequestError("There is no episode to replay.")
    rows = [[name + "*" * bool(cost.summaries), *cells(cost)] for name, cost in costs.items()]
    rows = [*_HEADINGS, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    print(f"Episodes: {count}. Window: {window:,} tokens. Token counts are means per rollout.")
    for name, *figures in rows:
        print("  ".join([name.ljust(first), *map(str.rjust, figures, widths)]).rstrip())
    if any(cost.overflows for cost in costs.values()):
        print("An episode that overflows is counted only up to there.")
    if any(cost.summaries for cost in costs.values()):
        print(f"* Summary lengths are assumed: {summary_tokens} tokens (--summary-tokens).")


def cells(cost: Cost) -> list[str]:
    forwarded = sum(cost.trace_lengths)
    return [
        f"{len(cost.trace_lengths) / cost.episodes:.1f}",
        f"{cost.peak_context:,}",
        f"{cost.prefilled_again / cost.episodes:,.0f}",
        f"{forwarded / cost.episodes:,.0f}",
        f"{forwarded / cost.trained_tokens:.1f}" if cost.trained_tokens else "-",
        str(cost.overflows),
    ]
