"""What a model's template supports, found by trying it."""

import time
from collections.abc import Callable, Iterator

from compaction import v1 as pb
from compaction.chat import samples
from compaction.chat.append import Appender
from compaction.chat.dialect import Dialect
from compaction.chat.model import ChatModel, check_tools
from compaction.chat.samples import CALL, REPLY, RESULT, SYSTEM, THOUGHT, USER
from compaction.core.errors import TemplateRefusedError

REFUSED = "refused: "

_CALLS = pb.Entry(message=pb.Message(role="assistant", tool_calls=[*CALL.message.tool_calls] * 2))
_SHAPES = {
    "a user follow-up": (REPLY, [USER]),
    "no new message": (REPLY, []),
    "a later system message": (REPLY, [SYSTEM, USER]),
    "a tool result": (CALL, [RESULT]),
    "several tool results": (_CALLS, [RESULT, RESULT]),
    "a result and a reminder": (CALL, [RESULT, USER]),
    "text beside a tool call": (samples.text_and_call("Looking."), [RESULT]),
}


def report(model: ChatModel, options_json: str) -> Iterator[tuple[str, str]]:
    """Pairs of a topic and a finding."""
    if not model.has_template:
        yield "chat template", "none; rollouts must send token_ids"
        return
    with_tools = model.dialect(options_json, True)
    tools = samples.TOOLS if with_tools.shows_tools else []
    dialect = model.dialect(options_json, bool(tools))
    yield "stop tokens", " ".join(sorted(dialect.stops)) or "none"
    yield "reasoning format", dialect.parser.reasoning.name or "as configured"
    yield "tool-call format", dialect.parser.calls.name or "as configured"
    yield "each append renders", _rendered(dialect)
    yield "tools", _attempt(check_tools, with_tools)
    appender = Appender(dialect, model.variables(options_json, tools, time.time()))
    yield "a system message", (shown := _attempt(appender.head, [SYSTEM, USER]))
    start = [USER] if shown.startswith(REFUSED) else [SYSTEM, USER]
    for shape, (reply, new) in _SHAPES.items():
        yield shape, _attempt(appender.after, [*start, reply], None, new)
    yield "supplied reasoning", _attempt(appender.write, start, appender.head(start), THOUGHT)


def _rendered(dialect: Dialect) -> str:
    if dialect.needs_history:
        return "the whole history, on which the template may depend (slower)"
    usual = "the new messages and the tools" if dialect.needs_tools else "the new messages"
    return usual + "; the whole history for a result of an earlier call" * dialect.looks_up_calls


def _attempt(action: Callable[..., object], *arguments: object) -> str:
    try:
        action(*arguments)
    except TemplateRefusedError as error:
        return f"{REFUSED}{error}"
    return "supported"
