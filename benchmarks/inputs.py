"""Episodes that the service was not tuned to, beside the one that it was."""

import json
import random
from dataclasses import dataclass, field, replace

from benchmarks import workload
from compaction import messages
from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.imitation import imitate
from compaction.chat.model import ChatModel
from tests.support.stack import tool

TEMPLATES = ["gpt_oss", "glm4_5", "qwen3_coder", "mistral_medium_3_5", "gemma4_e2b", "lfm2_5"]


@dataclass(frozen=True)
class Input:
    name: str
    turns: int
    texts: list[str]
    thought: str
    tools: list = field(default_factory=lambda: workload.TOOLS)


def inputs(model, scale):
    """`scale` divides their turns."""
    thought = workload.reply_message(model)["reasoning_content"]
    usual = Input("the workload", workload.TURNS // scale, workload.results(model, 1000), thought)
    foreign = _foreign(model, 1000)
    tools = [tool(f"tool_{n}", path="string", lines="integer") for n in range(1000)]
    lines = [text[:40] for text in usual.texts]
    return [
        usual,
        replace(usual, name="non-English text", texts=foreign, thought=foreign[0][:500]),
        replace(usual, name="1,000 tools", tools=[*workload.TOOLS, *tools]),
        replace(usual, name="short turns", turns=1000 // scale, texts=lines, thought="Next."),
    ]


def _foreign(model, count):
    """Runs of the vocabulary's Cyrillic, Arabic, Chinese and other such words."""
    pieces = model.tokenizer.decode_batch([[n] for n in range(100_000, 128_000)])
    words = [piece for piece in pieces if not piece.isascii() and "\ufffd" not in piece]
    pick = random.Random(0).choices
    return ["".join(pick(words, k=workload.RESULT_TOKENS - 40)) for _ in range(count)]


class Replies:
    """Replies as a model with this template would sample them."""

    def __init__(self, model):
        self._chat = ChatModel(read_model(str(model.folder)), pb.ReplyFormat()).chat(
            "", workload.TOOLS, 0
        )

    def calling(self, name, thought):
        function = {"name": name, "arguments": json.dumps({"path": "src/module.py"})}
        call = {"id": "call00001", "type": "function", "function": function}
        reply = {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]}
        return imitate(self._chat, messages.to_proto(reply, "reply"))

    def saying(self, text):
        return imitate(self._chat, pb.Message(role="assistant", content=text))
