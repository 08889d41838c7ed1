"""From sampled ids to a reply."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.chat.parser import Parsed
from compaction.chat.sandbox import to_json
from compaction.chat.tokenizer import Tokenizer


class Read(NamedTuple):
    message: pb.Message
    malformed: list[pb.MalformedToolCall]
    written: pb.Written
    # All of the ids, decoded.
    text: str


def read_reply(
    chat: Chat, ids: Sequence[int], opening: str, sampling: pb.Sampling, salt: str
) -> Read:
    """`salt` makes the ids of this reply's tool calls, where the model writes none."""
    markers = chat.tokenizer.markers
    # A caller's own stop token may be part of the format, as </tool_call> is, so it is parsed.
    closed = ids[-1] in chat.stop_ids
    whole = chat.tokenizer.decode(ids)
    text = whole.removesuffix(chat.tokenizer.marker_of[ids[-1]]) if closed else whole
    parsed = chat.dialect.parser.parse(text, opening, chat.schemas)
    content = markers.reveal(parsed.content)
    if not closed:
        content = _before_stop(chat.tokenizer, content, ids, sampling)
    calls = [
        pb.ToolCall(
            id=markers.reveal(call.id) or _call_id(salt, n),
            name=markers.reveal(call.name),
            arguments_json=to_json(markers.reveal_in(call.arguments)),
        )
        for n, call in enumerate(parsed.calls)
    ]
    message = pb.Message(
        role="assistant",
        content=content,
        reasoning=markers.reveal(parsed.reasoning),
        tool_calls=calls,
    )
    malformed = [
        pb.MalformedToolCall(text=markers.reveal(call.text), error=markers.reveal(call.error))
        for call in parsed.malformed
    ]
    own_stop = not closed and ids[-1] in sampling.stop_token_ids
    stop = chat.tokenizer.decode(ids[-1:]) if own_stop else ""
    return Read(message, malformed, _written(chat, parsed, stop, salt), markers.reveal(whole))


def _written(chat: Chat, parsed: Parsed, stop: str, salt: str) -> pb.Written:
    written, markers = pb.Written(), chat.tokenizer.markers
    texts = [parsed.content.removesuffix(stop), *(call.text for call in parsed.malformed)]
    if parsed.malformed or markers.pattern.search(texts[0]):
        written.pieces.extend(markers.to_pieces("\n".join(filter(None, texts))))
    for n, call in enumerate(parsed.malformed if chat.dialect.results_need_calls else ()):
        written.attempts.add(id=_call_id(salt, -1 - n), name=markers.reveal(call.name) or "unknown")
    return written


def read_raw(tokenizer: Tokenizer, ids: Sequence[int], sampling: pb.Sampling) -> Read:
    """A reply in a conversation of token ids has no format: it is all content."""
    content = _before_stop(tokenizer, text := tokenizer.text(ids), ids, sampling)
    return Read(pb.Message(role="assistant", content=content), [], pb.Written(), text)


def _before_stop(tokenizer: Tokenizer, text: str, ids: Sequence[int], sampling: pb.Sampling) -> str:
    """The tokens that stopped a reply are kept whole, but its content ends before them."""
    if ids[-1] in sampling.stop_token_ids:
        text = text.removesuffix(tokenizer.text(ids[-1:]))
    found = [index for stop in sampling.stop if (index := text.find(stop)) >= 0]
    return text[: min(found, default=None)]


def _call_id(salt: str, index: int) -> str:
    # Nine letters and digits is the one form that every template accepts.
    return hashlib.sha256(f"{salt}/{index}".encode()).hexdigest()[:9]
