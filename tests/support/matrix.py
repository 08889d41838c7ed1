"""Plays one shape of conversation on a template, and judges it by the template's own render.

The model is scripted to sample what the template writes for each reply. The reference is always
a render of the whole history by transformers, which the service never makes.
"""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from os.path import commonprefix
from types import SimpleNamespace
from unittest.mock import patch

from compaction import TemplateRefusedError
from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.imitation import imitate
from compaction.chat.model import ChatModel
from tests.support.stack import TOOLS, system, user

EXACT, KEPT_STOP, REFUSED, UNSUPPORTED = "=", "+", "R", "·"

# A shape is a list of rounds: how the model replies, and the roles of the messages that answer.
SHAPES = {
    "user": [("text", ["user"])],
    "result": [("call", ["tool"])],
    "results": [("calls", ["tool", "tool"])],
    "reminder": [("call", ["tool", "user"])],
    "rounds": [("call", ["tool"])] * 2
    + [("text", ["user"]), ("call", ["tool"]), ("text", ["user"])],
    "cut": [("cut", ["user"])],
    "empty": [("empty", ["user"])],
    "foreign": [("foreign", ["user"])],
    "system": [("text", ["system", "user"])],
    "none": [("text", [])],
    "text + call": [("both", ["tool"])],
}
FOREIGN = "<file_sep>"
# Stops that a template writes only on a last turn, and what it has there in history.
IN_HISTORY = {"<|return|>": "<|end|>", "<|endoftext|>": "<|im_end|>"}

_REASONING = re.compile(
    r"<\|channel\|>analysis<\|message\|>.*?<\|end\|><\|start\|>assistant"
    r"|<\|content_thinking\|>.*?<\|end_message\|><\|message_model\|>"
    r"| to=self<\|message\|>.*?<\|eom\|><\|start\|>assistant"
    r"|\s*(?:<\|channel>thought|<channel\|>|</?think>|\[/?THINK\]|thought\d+)\s*"
    # DeepSeek R1 prompts with these, but in history leaves them out before all calls but the first.
    r"|(?:<｜tool▁outputs▁end｜>|<｜Assistant｜>)?(?:<think>\nthought\d+\n</think>)?\s*"
    r"(?:<｜tool▁calls▁begin｜>)?(?=<｜tool▁call▁begin｜>)",
    re.S,
)
# GLM ends a reply by opening the user's turn. It was sampled, so it stays if no user follows.
_UNANSWERED_STOP = re.compile(r"<\|user\|>(?=<\|(?:system|assistant)\|>)")


class UnsupportedError(Exception):
    """The template itself fails on these messages, or leaves one out."""


@dataclass
class Sampled:
    message: dict
    label: str
    text: str
    # What the model wrote behind the label, and the stop that it wrote, if it was the proper one.
    rest: str
    stop: str


class Player:
    def __init__(self, stack, thinking):
        self.stack, self.model, self.thinking = stack, stack.model, thinking
        self.options = {"enable_thinking": thinking, "thinking": thinking}
        shown = "Runs read." in self.model.render([user("U")], TOOLS, **self.options)
        self.tools = TOOLS if shown else None
        self.numbers = iter(range(100, 1000))

    def outcome(self, shape, step=None):
        """With a `step`, the last call compacts, and the prompt is rebuilt."""
        rounds = SHAPES[shape]
        if step == "drop_turns":  # A turn for it to drop.
            rounds = [rounds[0] if rounds[0][1][:1] == ["tool"] else SHAPES["user"][0], *rounds]
        self.rollout = self.stack.client.start_rollout(
            tools=self.tools,
            chat_template_kwargs=self.options,
            sampling={"stop_token_ids": [self.model.id(FOREIGN)]},
        )
        # The rollout's own time. transformers would write the local one, as it is at each render.
        clock = SimpleNamespace(
            now=lambda: datetime.fromtimestamp(self.rollout.settings.clock, UTC)
        )
        try:
            with patch("transformers.utils.chat_template_utils.datetime", clock):
                self._play(rounds, step)
        except UnsupportedError:
            return UNSUPPORTED
        except TemplateRefusedError:
            return REFUSED
        return KEPT_STOP if _UNANSWERED_STOP.search(self.stack.engine.prompt()) else EXACT

    def _play(self, rounds, step):
        history, new, last = [], [system("system1"), user("task")], None
        for kind, roles in rounds:
            sampled = self._sample(kind, history + new)
            reply = self._generate(history, new, last, sampled.text)
            self._check_parse(reply, sampled, kind)
            history, last = [*history, *new, sampled.message], sampled
            new = self._answers(roles, reply, sampled)
        compact = {"drop_turns": {"keep": len(rounds) - 1}, "drop_reasoning": {}}.get(step)
        if step == "drop_turns":
            history = history[:2] + history[3 + len(rounds[0][1]) :]
        proper = all(kind not in ("cut", "empty", "foreign") for kind, _ in rounds)
        self._generate(history, new, last, "x", step and {"steps": [{step: compact}]}, proper)
        if step == "drop_reasoning":
            assert not re.search(r"thought\d", self.stack.engine.prompt())
        elif step is None:
            assert all(thought in self.stack.engine.prompt() for thought in self.thoughts)

    def _generate(self, history, new, last, text, compact=None, proper=False):
        self.stack.engine.script.clear()
        self.stack.engine.say(text)
        try:
            reference = self._render(history + new)
        except UnsupportedError:
            self._check_drops_nothing(new, compact)
            raise
        reply = self.rollout.generate(new, compact=compact)
        prompt = self.stack.engine.prompt()
        if last is None:
            self.thoughts = []
            assert self.stack.engine.log[-1].prompt == self.model.encode(reference)
        elif reply.boundary and "drop_reasoning" in str(compact) and self.reasoned:
            assert prompt.partition(last.label)[2] == reference.partition(last.label)[2]
        else:
            self._check_tail(prompt, reference, last)
        if proper:
            assert self.stack.engine.log[-1].prompt.count(self.model.id(last.stop)) == prompt.count(
                last.stop
            )
            assert _skeleton(prompt) == _skeleton(reference)
        self.reasoned = bool(reply.reasoning)
        self.thoughts += re.findall(r"thought\d+", text)
        return reply

    def _check_drops_nothing(self, new, compact):
        """Where the template cannot do it, the service refuses, or shows each message once."""
        try:
            self.rollout.generate(new, compact=compact)
        except TemplateRefusedError:
            return
        assert all(self.stack.engine.prompt().count(message["content"]) == 1 for message in new)

    def _check_tail(self, prompt, reference, last):
        tail = reference.partition(last.label)[2]
        assert tail.startswith(last.rest)
        tail = tail.removeprefix(last.rest)
        for close in filter(None, (last.stop, IN_HISTORY.get(last.stop))):
            if tail.startswith(close):
                tail = tail.removeprefix(close)
                break
        assert prompt.endswith(last.text + tail) or self._was_rewritten(prompt, last, tail)
        ids, added = self.stack.engine.log[-1].prompt, self.model.encode(tail)
        assert ids[len(ids) - len(added) :] == added

    def _was_rewritten(self, prompt, last, tail):
        """After a compaction, the template writes a reply whose generation prompt has changed."""
        stop = IN_HISTORY.get(last.stop, last.stop)
        return last.text not in prompt and prompt.endswith(last.label + last.rest + stop + tail)

    def _check_parse(self, reply, sampled, kind):
        if kind == "empty":
            assert (reply.content, reply.tool_calls) == ("", [])
            return
        calls = [call["function"] for call in sampled.message.get("tool_calls", ())]
        found = [
            (c["function"]["name"], json.loads(c["function"]["arguments"]))
            for c in reply.tool_calls
        ]
        assert found == [(call["name"], call["arguments"]) for call in calls]
        # gpt-oss writes text beside a call in its reasoning channel.
        thought = r"thought\d+|(?<=analysis<\|message\|>)aside\d+"
        assert reply.reasoning.strip() == "".join(re.findall(thought, sampled.text))
        wrote = re.findall(r"(?:said|aside)\d+", re.sub(thought, "", sampled.text))
        assert reply.content.strip() == "".join(wrote)
        for ours, theirs in zip(
            sampled.message.get("tool_calls", ()), reply.tool_calls, strict=True
        ):
            ours["id"] = theirs["id"]

    def _answers(self, roles, reply, sampled):
        ids = iter([call["id"] for call in reply.tool_calls] or ["abcdefghi"] * 2)
        return [
            {"role": role, "content": f"{role}{next(self.numbers)}"}
            | ({"tool_call_id": next(ids)} if role == "tool" else {})
            for role in roles
        ]

    def _sample(self, kind, history):
        number = next(self.numbers)
        message, label = self._message(kind, number)
        if "tool_calls" in message and not self._writes_calls():
            message, label = self._message("text", number)
        stop = self.model.facts["ends"]["tool_calls" in message]
        text = self._as_sampled(history, message, label, f"thought{number}")
        lead, _, rest = text.partition(label)
        rest = rest.partition(stop)[0]
        if kind in ("cut", "foreign"):
            return Sampled(message, label, lead + label + FOREIGN * (kind == "foreign"), "", "")
        return Sampled(
            message, label, stop if kind == "empty" else lead + label + rest + stop, rest, stop
        )

    def _message(self, kind, number):
        if kind not in ("call", "calls", "both"):
            return {"role": "assistant", "content": f"said{number}"}, f"said{number}"
        paths = [f"first{number}"] * (kind == "calls") + [f"path{number}"]
        calls = [
            {"id": path[:8].ljust(9, "x"), "type": "function"}
            | {"function": {"name": "read", "arguments": {"path": path}}}
            for path in paths
        ]
        content = f"aside{number}" if kind == "both" else ""
        return {"role": "assistant", "content": content, "tool_calls": calls}, paths[-1]

    def _writes_calls(self):
        message, label = self._message("call", 0)
        try:
            return label in self._render([user("task"), message], generate=False)
        except UnsupportedError:
            return False

    def _as_sampled(self, history, message, label, thought):
        """The reply as the template writes it on a last turn, less the generation prompt."""
        asked = self._render(history)
        opened = asked.rstrip().endswith(("<think>", "<|channel>thought"))
        if opened or (self.thinking and not (message["content"] and "tool_calls" in message)):
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        whole = self._render([*history, message], generate=False, reasoning=True)
        said = [m["content"] for m in history if m["role"] != "assistant"][-1]
        opener, whole = asked.rpartition(said)[2], whole.rpartition(said)[2]
        if label not in whole:
            raise UnsupportedError
        shared = commonprefix([opener, whole])
        if shared != opener:
            shared = re.sub(r"<[^<>]*\Z", "", shared)
        text = whole.removeprefix(shared).lstrip("\n" if shared != opener else "")
        if message["content"] not in text:  # The template has no place for it, so it is not said.
            message["content"] = ""
        if opened and thought not in text:
            text = f"{thought}\n</think>\n\n{text.removeprefix('</think>')}"
        return text

    def _render(self, messages, generate=True, reasoning=False):
        """Earlier reasoning is left out, since templates differ in whether they can keep it."""
        keys = ("reasoning_content", "reasoning", "thinking")
        bare = [{k: v for k, v in m.items() if k not in keys} for m in messages]
        for as_text in (False, True):
            try:
                chat = [*bare[:-1], messages[-1]] if reasoning else bare
                chat = arguments_as_text(chat) if as_text else chat
                text = self.model.render(chat, self.tools, generate, **self.options)
            except Exception:
                continue
            wanted = [m["content"] for m in messages[2:] if m["role"] != "assistant"]
            calls = [c for m in messages for c in m.get("tool_calls", ())]
            wanted += [call["function"]["arguments"]["path"] for call in calls]
            if all(content in text for content in wanted):
                return text
        raise UnsupportedError


def calling(model, name):
    """The ids of a reply that calls a tool, as this model would sample them."""
    chat = ChatModel(read_model(str(model.folder)), pb.ReplyFormat()).chat("", TOOLS, 0)
    call = pb.ToolCall(id="call00001", name=name, arguments_json='{"path": "a"}')
    return imitate(chat, pb.Message(role="assistant", tool_calls=[call]))


def arguments_as_text(messages):
    def as_text(call):
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}

    return [
        m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def _skeleton(text):
    """A prompt without its reasoning, or the whitespace that templates put around that."""
    for last_turn, in_history in IN_HISTORY.items():
        text = text.replace(last_turn, in_history)
    text = _REASONING.sub("", _UNANSWERED_STOP.sub("", text))
    return re.sub(r"(assistant\|?>?|model|said\d+|aside\d+)\s+", r"\1", text)


def row(stack):
    """For each shape, the worst outcome with thinking on and off, appended and rebuilt."""
    players = [Player(stack, thinking) for thinking in (True, False)]
    cells = {}
    for shape in SHAPES:
        steps = (None, "drop_turns", "drop_reasoning")
        outcomes = {player.outcome(shape, step) for player in players for step in steps}
        cells[shape] = next(
            cell for cell in (REFUSED, UNSUPPORTED, KEPT_STOP, EXACT) if cell in outcomes
        )
    return cells
