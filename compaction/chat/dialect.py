"""What is known about one template under one set of options. probe.py finds it out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from compaction.chat.markers import Markers
from compaction.chat.parser import Parser
from compaction.chat.template import Template


@dataclass(frozen=True)
class Dialect:
    template: Template
    markers: Markers
    parser: Parser
    # The markers that end a reply.
    stops: frozenset[str]
    # A stop written only on a last turn, and what history has in its place.
    stands_for: Mapping[str, str] = field(default_factory=dict)
    shows_tools: bool = False
    writes_calls: bool = False
    arguments_as_text: bool = False
    # It fails on two user messages in a row.
    alternates: bool = False
    # What must be rendered along with new messages for them to come out right.
    needs_tools: bool = True
    needs_history: bool = True
    # Less than that will do if it only writes a conversation's first result differently,
    marks_first_result: bool = False
    # or only looks through the history for the call that a result answers.
    looks_up_calls: bool = False
    # What it writes after a reply depends on that reply's text.
    reads_replies: bool = False
    # The roles whose messages the template writes differently once more messages follow.
    rewrites: frozenset[str] = frozenset()
    refuses_empty_replies: bool = False
    results_need_calls: bool = False
    # What follows a reply in the usual turns, with "%s" for each message's content.
    frames: Mapping[tuple[object, ...], str] = field(default_factory=dict)

    @cached_property
    def ends(self) -> frozenset[str]:
        """The markers that end a reply, on a last turn or in history."""
        return self.stops | set(self.stands_for.values())
