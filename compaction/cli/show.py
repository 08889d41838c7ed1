"""`compaction show`: lists rollouts, prints one, or writes one as a page."""

import argparse
from pathlib import Path

from rich.console import Console

from compaction import Client, InvalidRequestError
from compaction.chat.pinned import pinned_tokenizer
from compaction.cli.reading import connect
from compaction.show import page, terminal
from compaction.show.report import Report


def run(arguments: argparse.Namespace) -> int:
    if arguments.rollout_id is None and arguments.html is not None:
        raise InvalidRequestError("--html needs a rollout: compaction show ROLLOUT --html FILE.")
    with connect(arguments.address) as client:
        (_list if arguments.rollout_id is None else _show)(client, arguments)
    return 0


def _list(client: Client, arguments: argparse.Namespace) -> None:
    rollouts = list(client.list_rollouts(arguments.run))
    nothing = f"No rollouts in the run {arguments.run!r}." if arguments.run else "No rollouts."
    Console().out(terminal.listing(rollouts) if rollouts else nothing, highlight=False)


def _show(client: Client, arguments: argparse.Namespace) -> None:
    report = Report(client, arguments.rollout_id)
    tokenizer = pinned_tokenizer(report.rollout.settings, arguments.model)
    if arguments.html is None:
        terminal.print_rollout(Console(highlight=False), report, tokenizer)
        return
    try:
        Path(arguments.html).write_text(page.render(report, tokenizer), encoding="utf-8")
    except OSError as error:
        raise InvalidRequestError(f"Cannot write {arguments.html!r}: {error.strerror}.") from None
    print(f"Wrote {arguments.html}")
