"""The messages of a context, in the two forms that they are kept in: parsed, and as bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from compaction import v1 as pb

History = tuple[pb.Entry, ...]


class PackedHistory(Sequence[pb.Entry]):
    """A history that parses an entry when it is asked for; a call needs only the ends.

    Python's collector holds the event loop while it visits each parsed message. It skips bytes.
    """

    __slots__ = ("_packed",)

    def __init__(self, packed: tuple[bytes, ...] = ()) -> None:
        self._packed = packed

    def then(self, entries: Iterable[pb.Entry], kept: int | None = None) -> "PackedHistory":
        """`entries` behind the first `kept` of these, or behind all."""
        added = [entry.SerializeToString() for entry in entries]
        return PackedHistory(self._packed[:kept] + tuple(added))

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[pb.Entry]:
        return map(pb.Entry.FromString, self._packed)

    @overload
    def __getitem__(self, at: int) -> pb.Entry: ...
    @overload
    def __getitem__(self, at: slice) -> History: ...
    def __getitem__(self, at: int | slice) -> pb.Entry | History:
        if isinstance(at, slice):
            return tuple(map(pb.Entry.FromString, self._packed[at]))
        return pb.Entry.FromString(self._packed[at])


def entries_of(messages: Sequence[pb.Message], *, task: bool = False) -> History:
    return tuple(pb.Entry(message=message, task=task) for message in messages)
