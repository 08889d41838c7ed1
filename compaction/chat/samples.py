"""The sample messages and conversations that templates are probed with."""

import json
from collections.abc import Iterator, Mapping

from jinja2 import nodes

from compaction import v1 as pb
from compaction.chat.numbers import rounds

Case = tuple[list[pb.Entry], pb.Entry, list[pb.Entry]]

TOOL_NAME = "lookups"
# Nine characters, which Mistral's templates demand, and of the form that Kimi's echo.
_CALL_ID = f"{TOOL_NAME}:0"
CITY = "Zanzibar"
ARGUMENTS = {"city": f"{CITY} town", "days": 3}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "description": "A count."},
    },
    "required": ["city"],
}
SCHEMAS = {TOOL_NAME: _PARAMETERS}
TOOLS = [
    {
        "type": "function",
        "function": {"name": TOOL_NAME, "description": "Finds.", "parameters": _PARAMETERS},
    }
]

_MOST_RESULTS = 8


def _say(role: str, content: str, call_id: str = _CALL_ID) -> pb.Entry:
    call_id = call_id if role == "tool" else ""
    message = pb.Message(role=role, content=content, tool_call_id=call_id, markers=True)
    return pb.Entry(message=message)


def _call(call_id: str, name: str, arguments: object) -> pb.Entry:
    call = pb.ToolCall(id=call_id, name=name, arguments_json=json.dumps(arguments))
    return pb.Entry(message=pb.Message(role="assistant", tool_calls=[call]))


SYSTEM = _say("system", "Be brief.")
USER = _say("user", "A question.")
REPLY = _say("assistant", "An answer.")
RESULT = _say("tool", "A result.")
THOUGHT = pb.Entry(message=pb.Message(role="assistant", reasoning="Hm.", content="An answer."))
CALL = _call(_CALL_ID, TOOL_NAME, ARGUMENTS)
# Unlike the others in every part, so that the probes see it if a template reads one.
EARLIER_ROUND = [_call("earlier:1", "earlier", {}), _say("tool", "Done.", "earlier:1")]


def short_conversations() -> list[Case]:
    return [*_all_next([USER]), *_all_next([SYSTEM, USER]), *_next([USER, CALL, RESULT])]


def usual_turns() -> Iterator[tuple[pb.Entry, list[pb.Entry]]]:
    """Replies, each with messages that answer it and have no content."""
    user, result = _say("user", ""), _say("tool", "")
    for reply in (REPLY, CALL):
        for count in range(_MOST_RESULTS + 1):
            yield reply, [result] * count
            yield reply, [result] * count + [user]


def conversations(syntax: nodes.Template, options: Mapping[str, object]) -> Iterator[Case]:
    """Histories that would show a counter, a first-time rule or a switch in the template."""
    for count in range(1, rounds(syntax)):
        yield from _next([USER, *[REPLY, USER] * count])
        yield from _next([USER, *[entry for n in range(count) for entry in _round(n)]])
    yield from _all_next([SYSTEM, USER, CALL, RESULT, REPLY, USER])
    yield from _all_next([USER, REPLY, SYSTEM, USER])
    yield from _next([USER, *_round(0, calls=2)])
    yield from _next([USER, CALL, USER])
    yield from _next([USER, REPLY, RESULT])
    yield from _next([USER, _call(_CALL_ID, "another", ARGUMENTS), RESULT])
    for text in [*_literals(syntax), *(x for x in options.values() if isinstance(x, str))]:
        user, reply = _say("user", text), _say("assistant", text)
        yield from _next([user, reply, user])
        yield [USER, CALL, _say("tool", text)], CALL, [RESULT]
        yield [USER, *_round(0, name=text)], CALL, [RESULT]
        yield [USER, REPLY, _say("system", text), USER], REPLY, [USER]


def varied_replies(syntax: nodes.Template) -> Iterator[tuple[pb.Entry, list[pb.Entry], pb.Entry]]:
    """A reply, others that hold what the template may look for, and an answer to any of them."""
    texts = _literals(syntax)
    names = {node.attr for node in syntax.find_all(nodes.Getattr)}
    keys = (node.arg for node in syntax.find_all(nodes.Getitem))
    names |= {str(key.value) for key in keys if isinstance(key, nodes.Const)} | {*texts}
    calls = [_call(_CALL_ID, TOOL_NAME, dict.fromkeys(names, value)) for value in (*texts, 1)]
    yield REPLY, [_say("assistant", text) for text in texts], USER
    yield CALL, calls, RESULT
    yield text_and_call("Looking."), list(map(text_and_call, texts)), RESULT


def text_and_call(text: str) -> pb.Entry:
    entry = _say("assistant", text)
    entry.message.tool_calls.extend(CALL.message.tool_calls)
    return entry


def _round(number: int, calls: int = 1, name: str = TOOL_NAME) -> list[pb.Entry]:
    """Calls with ids of their own, since some templates number a result by finding its id."""
    reply, results = _say("assistant", ""), []
    for n in range(calls):
        call = reply.message.tool_calls.add(
            id=f"call{number:03}n{n}", name=name, arguments_json=json.dumps(ARGUMENTS)
        )
        results.append(_say("tool", RESULT.message.content, call.id))
        results[-1].message.name = name
    return [reply, *results]


def _next(history: list[pb.Entry]) -> list[Case]:
    return [(history, REPLY, [USER]), (history, CALL, [RESULT])]


def _all_next(history: list[pb.Entry]) -> list[Case]:
    answers = [[], [USER], [RESULT], [USER, USER], [RESULT, RESULT], [RESULT, USER], [USER, RESULT]]
    answers += [[SYSTEM], [SYSTEM, USER], [RESULT, SYSTEM], [_say("developer", "Be kind."), USER]]
    answers += [[USER, REPLY, USER], [RESULT, CALL, RESULT]]
    return [(history, reply, new) for reply in (REPLY, CALL) for new in answers]


def _literals(syntax: nodes.Template) -> list[str]:
    """Strings that the template may look for in a message: tested, passed or assigned ones."""
    holders = syntax.find_all((nodes.Compare, nodes.Call, nodes.Test, nodes.Assign, nodes.For))
    found = set()
    for holder in holders:
        for part in holder.iter_child_nodes(exclude=("body", "else_")):
            constants = [part] if isinstance(part, nodes.Const) else part.find_all(nodes.Const)
            found |= {node.value for node in constants if isinstance(node.value, str)}
    return sorted(text for text in found if text.strip() and len(text) <= 64)
