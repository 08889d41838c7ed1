"""Agents on the vendors' own SDKs, which send their whole history on each turn."""

import json
from typing import NamedTuple

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from compaction.verify.invariants import faults
from tests.support.stack import TOOLS, result, system, user

SYSTEM, TASK = "Be brief.", "Find the bug."


def said(text="", *paths, thought="Hmm."):
    """What a Qwen3 model samples: reasoning, text, and a call of `read` for each path."""
    calls = [json.dumps({"name": "read", "arguments": {"path": p, "lines": 5}}) for p in paths]
    parts = [text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return f"<think>\n{thought}\n</think>\n\n" + "\n".join(filter(None, parts)) + "<|im_end|>"


class Seen(NamedTuple):
    """A reply, in either dialect."""

    text: str
    reasoning: str
    # Each is an id, a name and arguments.
    calls: list
    stop: str
    usage: tuple


class Agent:
    def __init__(self, rollout, stream=False, task=TASK, prompt=SYSTEM, tools=TOOLS, **options):
        self.rollout, self.stream, self.prompt, self.tools = rollout, stream, prompt, tools
        self.history = [user(task)]
        options = {"api_key": rollout.api_key, "max_retries": 0} | options
        self.sdk = self.connect(options)

    def step(self, *results, **fields):
        """Asks, echoes the reply as the SDK gave it, and answers its tool calls."""
        seen, echo = self.ask(**fields)
        self.history.append(echo)
        if seen.calls:
            ids = [call[0] for call in seen.calls]
            self.answer(dict(zip(ids, results or ["text"] * len(ids), strict=True)))
        return seen

    def tell(self, content):
        self.history.append(user(content))


class OpenAIAgent(Agent):
    errors = openai

    def connect(self, options):
        return openai.OpenAI(**{"base_url": self.rollout.openai_base_url} | options)

    def request(self):
        messages = [system(self.prompt), *self.history]
        return {"model": "any", "messages": messages, "tools": self.tools}

    def create(self, **fields):
        return self.sdk.chat.completions.with_raw_response.create(**self.request() | fields)

    def ask(self, **fields):
        if self.stream:
            state = ChatCompletionStreamState()
            chunks = self.create(stream=True, stream_options={"include_usage": True}, **fields)
            for chunk in chunks.parse():
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.create(**fields).parse()
        message, stop = reply.choices[0].message, reply.choices[0].finish_reason
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments))
            for call in message.tool_calls or ()
        ]
        usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens)
        reasoning = getattr(message, "reasoning_content", "")
        return Seen(message.content or "", reasoning, calls, stop, usage), message.model_dump()

    def answer(self, results):
        self.history += [result(content, {"id": key}) for key, content in results.items()]

    @staticmethod
    def image(data):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


class AnthropicAgent(Agent):
    errors = anthropic

    def connect(self, options):
        return anthropic.Anthropic(**{"base_url": self.rollout.anthropic_base_url} | options)

    def request(self):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in (tool["function"] for tool in self.tools)
        ]
        return {"model": "any", "system": self.prompt, "messages": self.history, "tools": tools}

    def create(self, **fields):
        return self.sdk.messages.with_raw_response.create(**self._whole(fields))

    def ask(self, **fields):
        if self.stream:
            with self.sdk.messages.stream(**self._whole(fields)) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.create(**fields).parse()
        blocks = reply.content
        seen = Seen(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"],
            reply.stop_reason,
            (reply.usage.input_tokens, reply.usage.output_tokens),
        )
        return seen, {"role": "assistant", "content": [block.model_dump() for block in blocks]}

    def answer(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": k, "content": c} for k, c in results.items()
        ]
        self.history.append(user(blocks))

    @staticmethod
    def image(data):
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": "image", "source": source}

    def _whole(self, fields):
        return self.request() | {"max_tokens": 1000} | fields


AGENTS = [OpenAIAgent, AnthropicAgent]


def finished(stack, rollout):
    """Its traces, each checked against what the engine got and sampled, and by `verify`."""
    rollout.finish(reward=1.0)
    traces = stack.client.get_traces(rollout.rollout_id)
    logged = [(entry.prompt, entry.ids) for entry in stack.engine.log]
    for trace in traces:
        ids = trace.token_ids.tolist()
        for span in trace.spans:
            assert (ids[: span.start], ids[span.start : span.end]) in logged
    calls = [call.proto for call in stack.client.list_calls(rollout.rollout_id)]
    assert faults(traces[0], calls, traces) == [], "`compaction verify` fails a sound rollout"
    return traces


def shape(traces):
    """For each trace, the kind of its boundary and how many calls it trains."""
    return [
        (trace.boundary and trace.boundary.kind, sum(not span.excluded for span in trace.spans))
        for trace in traces
    ]
