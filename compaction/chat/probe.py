"""Finds a template's dialect by rendering samples. Nothing here knows a model's name."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from compaction import v1 as pb
from compaction.chat import guard, numbers, samples
from compaction.chat.append import Appender, after_prompt, settled_part
from compaction.chat.dialect import Dialect
from compaction.chat.parser import CALL_FORMATS, NO_CALLS, REASONING_FORMATS, Parsed, Parser
from compaction.chat.template import Turn, Variables
from compaction.chat.turns import REPLY_END, stand_in, turn, turns_of
from compaction.core.copies import copied
from compaction.core.errors import TemplateRefusedError


def probe(
    dialect: Dialect, variables: Variables, options: Variables, chosen: pb.ReplyFormat
) -> Dialect:
    """`dialect` has only its template, markers and the model's own stops so far."""
    prober = _Prober(dialect, variables)
    prober.find_stops()
    prober.find_calls()
    prober.find_formats(chosen)
    prober.find_refusals()
    prober.find_stand_in()
    prober.find_needs(options)
    prober.find_frames()
    return prober.dialect


class _Prober:
    def __init__(self, dialect: Dialect, variables: Variables) -> None:
        self.dialect = dialect
        self._variables = variables
        self._asked = dialect.template.render(self._turns(samples.USER), variables)

    def find_stops(self) -> None:
        lead = [*self._turns(samples.USER), stand_in(self.dialect, samples.REPLY.message)]
        last = self._markers_after_reply(self._render(lead, generate=False))
        earlier = self._markers_after_reply(self._render([*lead, *self._turns(samples.USER)]))
        stops = self.dialect.stops
        if last and stops.isdisjoint(last):
            # Base models often ship a template but not the token that ends its turns.
            stops |= {last[0]}
        differs = last and earlier and last[0] in stops and last[0] != earlier[0]
        # It must stand for a marker that closes messages, not for the next message's header.
        stands_for = {last[0]: earlier[0]} if differs and earlier[0] in self._closers() else {}
        self.dialect = replace(self.dialect, stops=stops, stands_for=stands_for)

    def find_calls(self) -> None:
        written = {}
        for as_text in (False, True):
            self.dialect = replace(self.dialect, writes_calls=True, arguments_as_text=as_text)
            written[as_text] = self._render(self._turns(samples.USER, samples.CALL), False)
        # A template that wants text either fails on a mapping or prints it as Python does.
        printed = repr(samples.ARGUMENTS) in written[False]
        as_text = (printed or samples.CITY not in written[False]) and samples.CITY in written[True]
        writes = samples.CITY in written[as_text]
        shows = samples.TOOL_NAME in self._asked
        self.dialect = replace(
            self.dialect, shows_tools=shows, writes_calls=writes, arguments_as_text=as_text
        )

    def find_formats(self, chosen: pb.ReplyFormat) -> None:
        reasoning = chosen.reasoning if chosen.HasField("reasoning") else self._reasoning_format()
        calls = chosen.tool_calls if chosen.HasField("tool_calls") else self._call_format(reasoning)
        self.dialect = replace(self.dialect, parser=Parser(reasoning, calls))

    def find_refusals(self) -> None:
        user, result = samples.USER, samples.RESULT
        empty = pb.Entry(message=pb.Message(role="assistant"))

        def shows_result(reply: pb.Entry) -> bool:
            return result.message.content in self._render(self._turns(user, reply, result))

        rounds = {"user": (samples.REPLY, user), "tool": (samples.CALL, result)}
        self.dialect = replace(
            self.dialect,
            rewrites=frozenset(role for role in rounds if self._rewrites(*rounds[role])),
            alternates=not self._render(self._turns(user, user)),
            refuses_empty_replies=not self._render(self._turns(user, empty, user)),
            results_need_calls=shows_result(samples.CALL) and not shows_result(samples.REPLY),
        )

    def find_stand_in(self) -> None:
        """How much of a reply it must hold for what follows to come out right."""
        cases = list(samples.varied_replies(self.dialect.template.syntax))
        for reads in (False, True):
            self.dialect = replace(self.dialect, reads_replies=reads)
            if all(
                all(self._stands_in(reply, answer) for reply in varied)
                for plain, varied, answer in cases
                if self._stands_in(plain, answer)
            ):
                return
        raise TemplateRefusedError(
            "What the template writes after a reply depends on that reply's arguments or on how "
            "its text ends. Serve one that does not with --chat-template."
        )

    def find_needs(self, options: Variables) -> None:
        syntax = self.dialect.template.syntax
        if self.dialect.reads_replies or numbers.counts_far(syntax, options):
            return
        cases = list(samples.conversations(syntax, options))
        expected = list(self._tails(self.dialect, cases))
        plain = replace(self.dialect, needs_history=False)
        wider = replace(plain, marks_first_result=True), replace(plain, looks_up_calls=True)
        for window in (plain, *wider):
            pairs = zip(expected, self._tails(window, cases), strict=True)
            if all(tail in (None, got) for tail, got in pairs):
                self.dialect = replace(window, needs_tools=self._needs_tools(window))
                return

    def find_frames(self) -> None:
        first = samples.EARLIER_ROUND * self.dialect.marks_first_result
        lead, frames = self._turns(samples.USER, *first), {}
        for reply, new in samples.usual_turns():
            shape = stand_in(self.dialect, reply.message)
            tagged = turns_of(self.dialect, new, tagged=True)
            with suppress(TemplateRefusedError):
                tail = guard.after_reply(self._render([*lead, shape, *tagged]))
                if frame := guard.frame_of(self.dialect, tail, new):
                    frames[guard.frame_key(shape, tagged)] = frame
        self.dialect = replace(self.dialect, frames=frames)

    def _stands_in(self, reply: pb.Entry, answer: pb.Entry) -> bool:
        asked, real, answered = self._turns(samples.USER, reply, answer)
        shape = stand_in(self.dialect, reply.message)
        tail = self._render([asked, shape, answered]).partition(REPLY_END)[2]
        end = self.dialect.markers.first(self.dialect.ends, tail)
        whole = self._render([asked, real, answered])
        return not whole or whole.endswith(tail[end.end() if end else 0 :])

    def _needs_tools(self, window: Dialect) -> bool:
        short, lean = samples.short_conversations(), replace(window, needs_tools=False)
        return list(self._tails(window, short)) != list(self._tails(lean, short))

    def _reasoning_format(self) -> pb.ReasoningFormat:
        """By a round trip, or else by the tags that the template mentions."""
        wanted = (samples.THOUGHT.message.reasoning, samples.THOUGHT.message.content)
        read = self._reader(samples.THOUGHT)
        for spec in REASONING_FORMATS:
            parsed = read(Parser(spec, NO_CALLS))
            if (parsed.reasoning.strip(), parsed.content.strip()) == wanted:
                return spec
        source = self.dialect.template.source
        mentioned = (spec for spec in REASONING_FORMATS if re.search(spec.open, source))
        found = copied(next(mentioned, REASONING_FORMATS[0]))
        # Whatever the template writes between a reply's text and its stop is framing.
        content = self._reader(samples.REPLY)(Parser(found, NO_CALLS)).content
        if closing := content.partition(samples.REPLY.message.content)[2].strip():
            found.ignore = "|".join(filter(None, [found.ignore, re.escape(closing)]))
        return found

    def _call_format(self, reasoning: pb.ReasoningFormat) -> pb.ToolCallFormat:
        """By a round trip, or else by how the template tells the model to write a call."""
        if not self.dialect.writes_calls:
            specs = (spec for spec in CALL_FORMATS if spec.written)
            return next((s for s in specs if s.written.partition("$")[0] in self._asked), NO_CALLS)
        read, left_over = self._reader(samples.CALL), []
        for spec in CALL_FORMATS:
            parsed = read(Parser(reasoning, spec))
            found = [(call.name, call.arguments) for call in parsed.calls]
            if found == [(samples.TOOL_NAME, samples.ARGUMENTS)] and not parsed.malformed:
                left_over.append((len(parsed.content), spec))
        return min(left_over, key=lambda pair: pair[0], default=(0, NO_CALLS))[1]

    def _reader(self, reply: pb.Entry) -> Callable[[Parser], Parsed]:
        """Parses what the model would sample for `reply`, as the template has it."""
        answered = self._render(self._turns(samples.USER, reply), generate=False)
        text = after_prompt(self._asked, answered)
        shared = answered.removesuffix(text)
        for stop in self.dialect.stops:
            text = text.partition(stop)[0]
        return lambda parser: parser.parse(text, shared, samples.SCHEMAS)

    def _rewrites(self, reply: pb.Entry, answer: pb.Entry) -> bool:
        """Whether an answer, as the model first saw it, is gone from a longer conversation."""
        turns, seen = self._turns(samples.USER), []
        for _ in range(numbers.rounds(self.dialect.template.syntax)):
            turns += [stand_in(self.dialect, reply.message), *self._turns(answer)]
            tails = [self._render(turns, g).rpartition(REPLY_END)[2] for g in (True, False)]
            seen.append(settled_part(self.dialect, tails))
        turns += self._turns(samples.REPLY, samples.USER)
        later = self._render(turns).split(REPLY_END)[1:]
        # DeepSeek R1 prompts for a reply with a marker that it leaves out before a further call.
        marker = re.compile(rf"{self.dialect.markers.pattern.pattern}\Z")
        seen[:-1] = [marker.sub("", text) for text in seen[:-1]]
        return not all(text.startswith(first) for text, first in zip(later, seen, strict=False))

    def _tails(self, dialect: Dialect, cases: list[samples.Case]) -> Iterator[str | None]:
        """What each case appends, or None if it is refused."""
        appender = Appender(dialect, self._variables)
        for before, reply, new in cases:
            try:
                yield appender.after([*before, reply], None, new)
            except TemplateRefusedError:
                yield None

    def _render(self, turns: list[Turn], generate: bool = True) -> str:
        try:
            return self.dialect.template.render(turns, self._variables, generate)
        except TemplateRefusedError:
            return ""

    def _turns(self, *entries: pb.Entry) -> list[Turn]:
        return [turn(self.dialect, entry) for entry in entries]

    def _markers_after_reply(self, rendered: str) -> list[str]:
        return self.dialect.markers.pattern.findall(rendered.partition(REPLY_END)[2])

    def _closers(self) -> list[str]:
        rendered = self._render(self._turns(samples.USER), generate=False)
        after_question = rendered.rpartition(samples.USER.message.content)[2]
        return self.dialect.markers.pattern.findall(after_question)
