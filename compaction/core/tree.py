"""The shape of a rollout's calls: which are heads, which are trained, which share a trace."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from compaction import v1 as pb

# In the id of every summary, and of no other call.
SUMMARY_SUFFIX = "#summary"
# Ends the id of every action that came over HTTP. The service knows whether it was delivered.
HTTP_SUFFIX = "#http"


class Node(NamedTuple):
    """A call without its tokens. Calls are numbered from 1 in commit order; 0 is no parent."""

    number: int
    parent: int
    continues: bool
    excluded: bool
    sampled_tokens: int
    call_id: str


def heads(parents: Mapping[str, str], lost: Collection[str]) -> list[str]:
    """The last action of each branch that was not lost. `parents` is in commit order."""
    behind: set[str] = set()
    found = []
    for call_id, parent in reversed(list(parents.items())):
        if call_id not in behind:
            if call_id in lost or SUMMARY_SUFFIX in call_id:
                continue
            found.append(call_id)
        behind.add(parent)
    return found[::-1]


def trained(nodes: Sequence[Node], outcome: pb.Outcome) -> set[str]:
    """The calls whose replies reached the agent and were not excluded."""
    last = set(outcome.received.call_ids)
    parents: set[int] = set()
    received = set()
    for node in reversed(nodes):
        if node.number in parents or node.call_id in last:
            parents.add(node.parent)
            if not node.excluded:
                received.add(node.call_id)
    return received - set(outcome.excluded_call_ids)


def chains(nodes: Sequence[Node], trained_ids: Collection[str]) -> list[list[Node]]:
    """The calls of each trace. Invariant 2: a call joins exactly one chain."""
    found: list[list[Node]] = []
    ending_in: dict[int, list[Node]] = {}
    for node in nodes:
        if node.continues:
            chain = ending_in.pop(node.parent)
        else:
            found.append(chain := [])
        chain.append(node)
        ending_in[node.number] = chain
    for chain in found:
        while chain and chain[-1].call_id not in trained_ids:
            chain.pop()
    return [chain for chain in found if chain]


def descendants(nodes: Sequence[Node], number: int) -> set[int]:
    """With the call itself."""
    found = {number}
    for node in nodes:
        if node.parent in found:
            found.add(node.number)
    return found
