"""One conversation's way from messages to tokens."""

from collections.abc import Hashable, Mapping
from copy import copy
from typing import NamedTuple

from compaction import v1 as pb
from compaction.chat.append import Appender, Entries
from compaction.chat.dialect import Dialect
from compaction.chat.parser import Schemas
from compaction.chat.repeats import repeat_key, shows_no_id
from compaction.chat.template import Variables
from compaction.chat.tokenizer import Tokenizer
from compaction.core.context import Placed
from compaction.core.errors import TemplateRefusedError
from compaction.core.history import History
from compaction.core.tokens import WIDTH, pack, unpack


class Encoded(NamedTuple):
    ids: list[int]
    opening: str
    # The prompt ends inside a reply that was cut, and the model goes on with it.
    goes_on: bool = False
    # Counted from the start of `ids`.
    images: tuple[Placed, ...] = ()


Repeats = dict[Hashable, Encoded]


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, dialect: Dialect, variables: Variables, schemas: Schemas
    ) -> None:
        self.tokenizer, self.dialect, self.schemas = tokenizer, dialect, schemas
        self.appender = Appender(dialect, variables)
        self.stop_ids = frozenset(tokenizer.ids[marker] for marker in dialect.stops)
        # An append can take time by the size of the history or the tools, not just its own.
        self.slow = dialect.needs_history or dialect.needs_tools or dialect.looks_up_calls
        self._placeholder = -1
        self._expansions: Mapping[bytes, bytes] = {}

    def seeing(self, placeholder: int, expansions: Mapping[bytes, bytes]) -> "Chat":
        """A copy that can encode these images: each one's packed ids, by its digest."""
        chat = copy(self)
        chat._placeholder, chat._expansions = placeholder, expansions
        return chat

    def encode(self, history: Entries, entries: History) -> Encoded:
        encoded = self._encode(history, entries)
        shown = [entry.message for entry in entries if entry.message.images]
        return self._expanded(encoded, shown) if shown else encoded

    def _expanded(self, encoded: Encoded, shown: list[pb.Message]) -> Encoded:
        """Invariant 4, for images: each has exactly one placeholder."""
        digests = [image.digest for message in shown for image in message.images]
        places = [at for at, token in enumerate(encoded.ids) if token == self._placeholder]
        if len(places) != len(digests):
            roles = " and ".join(sorted({message.role for message in shown}))
            raise TemplateRefusedError(
                f"The template writes {len(places)} placeholders for {len(digests)} images in "
                f"{roles} messages. If it drops those of tool results, send them as a user."
            )
        ids, images, done = list[int](), list[Placed](), 0
        for at, digest in zip(places, digests, strict=True):
            ids += encoded.ids[done:at]
            images.append(Placed(digest, len(ids), self._expansions[digest]))
            ids += unpack(images[-1].token_ids)
            done = at + 1
        return encoded._replace(ids=ids + encoded.ids[done:], images=tuple(images))

    def _encode(self, history: Entries, entries: History) -> Encoded:
        """The ids that take a prompt from `history` through `entries` to the next reply.

        `history` is empty or ends in a sampled reply. Sampled replies among `entries` keep their
        own ids, so the same code appends a turn and rebuilds a prompt after a compaction.
        """
        last = unpack(history[-1].token_ids[-WIDTH:])[0] if history else None
        if entries and not any(map(_is_kept, entries)):  # The usual call copies no history.
            return self._asked(history, last, entries, [])
        ids: list[int] = []
        done, pending = list(history), list[pb.Entry]()
        cut = bool(done) and done[-1].cut
        repeats: Repeats = {}
        for entry in entries:
            written = _is_kept(entry) and self._through_reply(done, last, pending, entry, repeats)
            if not written:
                pending.append(entry)
                continue
            ids += written
            done += [*pending, entry]
            cut = entry.cut and pack(written).endswith(entry.token_ids)
            pending, last = [], ids[-1]
        if cut and not pending:
            return Encoded(ids, done[-1].opening, goes_on=True)
        return self._asked(done, last, pending, ids)

    def _asked(self, done: Entries, last: int | None, new: Entries, ids: list[int]) -> Encoded:
        """`ids`, and then those of `new` and the generation prompt."""
        prompt = self._text(done, last, new)
        return Encoded(ids + self.tokenizer.encode(prompt, last), self.appender.opening(prompt))

    def _through_reply(
        self, done: Entries, last: int | None, pending: Entries, entry: pb.Entry, repeats: Repeats
    ) -> list[int]:
        """The ids of `pending` and then `entry`, or none if the template must write it."""
        key = repeat_key(self.dialect, done[-1], pending) if done else None
        if (same := repeats.get((key, last))) and entry.token_ids and entry.opening == same.opening:
            return [*same.ids, *unpack(entry.token_ids)]
        prompt = self._text(done, last, pending)
        opening = self.appender.opening(prompt)
        if not (entry.token_ids and entry.opening == opening):
            if not entry.message.reasoning:
                return []
            try:
                return self.tokenizer.encode(
                    self.appender.write(done or pending, prompt, entry), last
                )
            except TemplateRefusedError:
                # Sampled ids still read rightly if both prompts open the reasoning, or neither.
                opens = self.dialect.parser.left_open.search
                if not entry.token_ids or bool(opens(entry.opening)) != bool(opens(opening)):
                    raise
        ids = self.tokenizer.encode(prompt, last)
        if key and shows_no_id(prompt, done[-1], pending):
            repeats[key, last] = Encoded(ids, opening)
        return [*ids, *unpack(entry.token_ids)]

    def _text(self, done: Entries, last: int | None, new: Entries) -> str:
        if last is None:
            return self.appender.head(new)
        ending = self.tokenizer.marker_of.get(last)
        return self.appender.after(done, ending, new)


def _is_kept(entry: pb.Entry) -> bool:
    """A reply that the template would change: it has sampled tokens, or reasoning to strip."""
    return bool(entry.token_ids or entry.message.reasoning)
