"""Anthropic's content blocks, as OpenAI-shaped messages."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Raw, Struct

from compaction.api import dialect
from compaction.core.echoes import Said
from compaction.core.errors import InvalidRequestError

_WRAPPED = "b64_"
_PLAIN_ID = re.compile(rf"(?!{_WRAPPED})[a-zA-Z0-9_-]+")


class Text(Struct, tag="text", gc=False):
    text: str


class _Source(Struct, gc=False):
    type: str
    data: str = ""


class _Image(Struct, tag="image", gc=False):
    source: _Source


class _Thinking(Struct, tag="thinking", gc=False):
    thinking: str


class _Use(Struct, tag="tool_use", gc=False):
    id: str
    name: str
    input: Raw


class _Result(Struct, tag="tool_result", gc=False):
    tool_use_id: str
    content: str | list[Text | _Image] | None = None
    is_error: bool | None = None


_Block = Text | _Image | _Thinking | _Use | _Result


class Message(Struct, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block] | None = None


def use_id(call_id: str) -> str:
    """Some models write ids outside Anthropic's pattern, which harnesses would change to fit it."""
    if _PLAIN_ID.fullmatch(call_id):
        return call_id
    return _WRAPPED + base64.urlsafe_b64encode(call_id.encode()).decode().rstrip("=")


def _call_id(given: str) -> str:
    if given.startswith(_WRAPPED):
        with suppress(ValueError):  # It is a harness's own.
            return base64.urlsafe_b64decode(given.removeprefix(_WRAPPED) + "==").decode()
    return given


def system(content: str | list[Text] | None) -> list[Said]:
    return [_said("system", content)] if content else []


def messages(message: Message) -> list[Said]:
    content = message.content or ""
    if isinstance(content, str):
        return [Said(message.role, content)]
    return [_reply(content)] if message.role == "assistant" else _answers(message.role, content)


def _answers(role: str, blocks: list[_Block]) -> list[Said]:
    """Each tool result is a message, and so is what follows them."""
    results = [_result(block) for block in blocks if isinstance(block, _Result)]
    rest = blocks[len(results) :]
    return [*results, _said(role, rest)] if rest else results


def _said(role: str, content: str | Sequence[_Block]) -> Said:
    if isinstance(content, str):
        return Said(role, content)
    text, images = dialect.joined(map(_part, content))
    return Said(role, text, images=images)


def _part(block: _Block) -> str | dialect.Image:
    if isinstance(block, Text):
        return block.text
    if not isinstance(block, _Image):
        raise InvalidRequestError(f"A {block.__struct_config__.tag} block is out of place.")
    if block.source.type != "base64":
        raise InvalidRequestError(dialect.NOT_FETCHED)
    return dialect.Image(block.source.data)


def _reply(blocks: list[_Block]) -> Said:
    rest, calls, reasoning = [], [], ""
    for block in blocks:
        if isinstance(block, _Use):
            calls.append((_call_id(block.id), block.name, _text(block.input)))
        elif isinstance(block, _Thinking):
            reasoning += block.thinking
        else:
            rest.append(block)
    said = _said("assistant", rest)
    said.reasoning, said.tool_calls = reasoning, calls
    return said


def _text(raw: Raw) -> str:
    try:
        return str(raw, "utf-8")
    except UnicodeDecodeError:
        raise InvalidRequestError("The body is not UTF-8.") from None


def _result(block: _Result) -> Said:
    content = block.content or ""
    if block.is_error:  # Templates have no such flag, and the model must still learn of it.
        content = [Text("Error: "), *([Text(content)] if isinstance(content, str) else content)]
    said = _said("tool", content)
    said.tool_call_id = _call_id(block.tool_use_id)
    return said
