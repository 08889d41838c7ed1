"""`compaction prune`: shows what would be deleted, and with --yes deletes it."""

import argparse
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from compaction import InvalidRequestError, NotFoundError, RolloutInfo
from compaction.cli.reading import connect
from compaction.show.text import count, printable

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SHOWN = 20


def run(arguments: argparse.Namespace) -> int:
    ids, age = set(arguments.rollout_ids), arguments.older_than
    if not ids and arguments.run is None and age is None:
        raise InvalidRequestError("Say what to prune: rollouts, --run or --older-than.")
    before = math.inf if age is None else time.time() - _seconds(age)
    with connect(arguments.address) as client:
        found = list(client.list_rollouts(arguments.run))
        if unknown := ids - {rollout.rollout_id for rollout in found}:
            where = f" in the run {arguments.run!r}" if arguments.run else ""
            raise NotFoundError(
                f"There is no rollout {min(unknown)!r}{where}. Nothing was deleted."
            )
        matching = [rollout for rollout in found if not ids or rollout.rollout_id in ids]
        going = _going(matching, found, before)
        if not arguments.yes:
            _preview(going, found, len(matching))
            return 0
        names = [rollout.rollout_id for rollout in going]
        deleted = client.delete_rollouts(rollout_ids=names, finished_before=before) if names else 0
    print(f"Deleted {count(deleted, 'rollout')}, and kept {len(matching) - deleted:,}.")
    return 0


def _seconds(age: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", age)):
        raise InvalidRequestError(f"--older-than is {age!r}; write it as 45s, 30m, 12h or 7d.")
    return float(match[1]) * _SECONDS[match[2]]


def _group(rollout: RolloutInfo) -> tuple[str, str] | str:
    """A rollout in no group is a group of one."""
    return (rollout.run, rollout.group_id) if rollout.group_id else rollout.rollout_id


def _going(
    matching: Sequence[RolloutInfo], found: Sequence[RolloutInfo], before: float
) -> list[RolloutInfo]:
    """The service has the last word: only it knows when a group that lacks members closed."""
    held = {_group(r) for r in found if r.finished_at is None or r.finished_at >= before}
    return [rollout for rollout in matching if _group(rollout) not in held]


def _preview(going: Sequence[RolloutInfo], found: Sequence[RolloutInfo], matching: int) -> None:
    print(f"Would delete {count(len(going), 'rollout')}, and keep {matching - len(going):,}.")
    by_run = defaultdict[str, list[str]](list)
    for rollout in going:
        by_run[rollout.run].append(rollout.rollout_id)
    for name, ids in by_run.items():
        print(f"run {printable(name)}: {len(ids):,}")
        for rollout_id in ids[:_SHOWN]:
            print(f"  {printable(rollout_id)}")
        if len(ids) > _SHOWN:
            print(f"  and {len(ids) - _SHOWN:,} more")
    members, leaving = Counter(map(_group, found)), Counter(map(_group, going))
    if unsure := sum(bool(r.group_id) and members[_group(r)] != r.group_size for r in going):
        print(f"{unsure:,} of them stay if their groups, which may lack members, are still open.")
    if split := sum(number < members[group] for group, number in leaving.items()):
        print(f"{count(split, 'group')} would lose some members, and could not be read as a group.")
    if going:
        print("Nothing was deleted. Add --yes to delete them for good.")
