"""Rollouts for a terminal. Rich gets only Text, in which it reads no markup."""

import sys
from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from compaction import Boundary, Call, RolloutInfo, Trace
from compaction import v1 as pb
from compaction.chat.tokenizer import Tokenizer
from compaction.core.tokens import unpack
from compaction.show import report as words
from compaction.show.decode import passages
from compaction.show.report import Report
from compaction.show.text import abridged, count, printable

_MOST_MESSAGES = 6
_MOST_REMOVED = 3
_MOST_CHARACTERS = 400
# Past this, a call gets three lines and a trace one.
_MOST_CALLS_IN_FULL = 20


def listing(rollouts: Iterable[RolloutInfo]) -> str:
    """One line a rollout, never cut or wrapped, so that ids can be copied and searched for."""
    rows = [["rollout", "run", "group", "status", "reward", "calls", "started"]]
    for r in rollouts:
        ids = map(printable, (r.rollout_id, r.run, r.group_id or "-"))
        rows.append([*ids, r.status, words.reward(r), str(r.call_count), words.started(r)])
    widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join(_padded(row, widths) for row in rows)


def print_rollout(console: Console, report: Report, tokenizer: Tokenizer) -> None:
    console.print(Text(printable(f"rollout {report.rollout.rollout_id}"), "bold"))
    for name, value in report.facts().items():
        console.print(_line(name, abridged(value, _MOST_CHARACTERS)), soft_wrap=True)
    brief = len(report.calls) > _MOST_CALLS_IN_FULL
    for number, call in enumerate(report.calls.values(), 1):
        if number == 1 or call.reply.boundary or not brief:
            console.print()
        if call.reply.boundary:
            _print_cut(console, _boundary_lines(call.reply.boundary))
        notes = printable(", ".join(report.call_notes(call)))
        console.print(Text.assemble((f"call {number}  ", "bold"), notes), soft_wrap=True)
        sent, reply = list(_sent_lines(call, tokenizer)), list(_reply_lines(call))
        _print_cut(console, sent[-1:] + reply[-1:] if brief else sent + reply)
    if brief:
        _print_trace_titles(console, report)
    elif report.traces:
        console.print("\nTrained tokens are in ⟦brackets⟧.")
        console.print(*(trace_panel(t, tokenizer, _MOST_CHARACTERS) for t in report.traces))


def trace_panel(trace: Trace, tokenizer: Tokenizer, most: int = sys.maxsize) -> Panel:
    """Trained tokens are in brackets as well as green, for output without colour."""
    text = Text()
    for masked, span, sampled, _ in passages(trace, tokenizer):
        prompt, reply = (printable(abridged(t, most)) for t in (masked, "".join(sampled)))
        text.append(prompt, "dim")
        text.append(*((reply, "dim") if span.excluded else (f"⟦{reply}⟧", "bold green")))
    return Panel(text, title=Text(printable(words.trace_title(trace))), title_align="left")


def _print_trace_titles(console: Console, report: Report) -> None:
    console.print("\nTo see every message and token, add --html FILE.")
    for trace in report.traces:
        first, last = (report.numbers[trace.spans[n].call_id] for n in (0, -1))
        title = f"{words.trace_title(trace)}, calls {first} to {last}"
        console.print(Text(printable(title)), soft_wrap=True)


def _boundary_lines(boundary: Boundary) -> Iterator[Text]:
    yield Text(printable(f"== {words.boundary_title(boundary)}"), "bold yellow")
    for step in boundary.steps:
        yield Text(printable(f"   {words.step_title(step)}"), "yellow")
        for removed in step.removed[:_MOST_REMOVED]:
            yield Text(printable(f"   - {words.removed_title(removed)}: {removed.preview}"), "dim")
        if step.messages > _MOST_REMOVED:
            yield Text(f"   - and {step.messages - _MOST_REMOVED:,} more", "dim")


def _sent_lines(call: Call, tokenizer: Tokenizer) -> Iterator[Text]:
    messages = call.proto.messages
    for message in messages[: _MOST_MESSAGES - 1]:
        yield from _message_lines(message.role, message)
    if len(messages) > _MOST_MESSAGES:
        yield _line("", f"… {count(len(messages) - _MOST_MESSAGES, 'more message')}")
    if len(messages) >= _MOST_MESSAGES:
        yield from _message_lines(messages[-1].role, messages[-1])
    if not messages and (added := unpack(call.proto.added_token_ids)):
        yield _line("tokens", tokenizer.text(list(added)))


def _reply_lines(call: Call) -> Iterator[Text]:
    yield from _message_lines("reply", call.proto.reply.message, "green")
    for malformed in call.reply.malformed_tool_calls:
        yield _line("malformed", f"{malformed.text} ({malformed.error})", "red")


def _message_lines(label: str, message: pb.Message, style: str = "") -> Iterator[Text]:
    if message.reasoning:
        yield _line("reasoning", message.reasoning, style)
    if message.content or not message.tool_calls:
        yield _line(label, words.content(message), style)
    for call in message.tool_calls:
        yield _line("tool call", f"{call.name} {call.arguments_json}", style)


def _line(label: str, text: str, style: str = "") -> Text:
    shown = printable(abridged(text, 2 * _MOST_CHARACTERS))
    return Text.assemble((f"  {printable(label):<10}", "dim"), (shown, style))


def _print_cut(console: Console, lines: Iterable[Text]) -> None:
    console.print(Text("\n").join(lines), no_wrap=True, overflow="ellipsis")


def _padded(row: list[str], widths: list[int]) -> str:
    cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
    return "".join(cells).rstrip()
