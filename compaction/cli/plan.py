"""`compaction plan`."""

import argparse
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice

import uvloop
from rich.console import Console
from rich.text import Text

from compaction import Client
from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.model import ChatModel
from compaction.core.errors import InvalidRequestError
from compaction.core.presets import PRESETS
from compaction.documents import to_strategy
from compaction.planning.episodes import Episode, recorded, transcripts
from compaction.planning.replay import Cost, planner

_HEADINGS = [
    ["", "traces per", "peak", "prefilled", "trainer", "per trained", ""],
    ["strategy", "rollout", "context", "again", "tokens", "token", "overflows"],
]


def run(arguments: argparse.Namespace) -> int:
    for name in ("window", "max_tokens", "limit", "summary_tokens"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < 2**31:
            raise InvalidRequestError(f"--{name.replace('_', '-')} must be from 1 to 2**31.")
    names = arguments.strategies or [
        "none",
        *(n for n, s in PRESETS.items() if s.HasField("trigger")),
    ]
    strategies = {name: to_strategy({} if name == "none" else name) for name in names}
    with Client(arguments.address, retry_seconds=0) as client:
        model, episodes = (
            _from_file(arguments) if arguments.file else _from_server(arguments, client)
        )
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
                for name, strategy in strategies.items():
                    status.update(Text(f"episode {number}, {name}"))
                    await replay.add(costs[name], episode, strategy)
    return costs


def _capped(episode: Episode, max_tokens: int | None) -> Episode:
    if max_tokens:
        episode.start.sampling.max_tokens = max_tokens
    return episode


def _from_file(arguments: argparse.Namespace) -> tuple[ChatModel, Iterator[Episode]]:
    if not arguments.model:
        raise InvalidRequestError("Transcripts need --model, for its tokenizer and template.")
    model = _load(arguments.model, arguments)
    return model, transcripts(arguments.file, model)


def _from_server(
    arguments: argparse.Namespace, client: Client
) -> tuple[ChatModel, Iterator[Episode]]:
    found = client.list_rollouts(arguments.run)
    ids = (rollout.rollout_id for rollout in found if rollout.finished_at and rollout.call_count)
    if (first := next(ids, None)) is None:
        raise InvalidRequestError("The server has no finished rollout to replay.")
    settings = client.get_rollout(first).settings
    model = _load(arguments.model or settings.model, arguments, settings.image_options_json)
    return model, (recorded(client, rollout_id, model) for rollout_id in chain([first], ids))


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
