"""`compaction demo`: the whole job on a small model, checked against the model itself."""

import argparse
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers.utils.logging import disable_progress_bar

from compaction import Call, Client
from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.model import ChatModel
from compaction.core.history import entries_of
from compaction.embedded import serving_in_thread
from compaction.engines.local import load_model, teacher_force
from compaction.show.terminal import trace_panel
from compaction.show.text import printable

TOLERANCE = 1e-3
STRATEGY = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
QUESTIONS = [
    "I am planning a day in Paris. Name one sight, in one sentence.",
    "What should I eat for lunch there?",
    "Name a museum for the afternoon.",
    "How do I get from the sight to the museum?",
    "Suggest something for the evening.",
    "Sum the day up in one sentence.",
]

console = Console(highlight=False)


def run(arguments: argparse.Namespace) -> int:
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        console.rule("1. Start the service")
        console.print(Text(f"Loading {arguments.model}. The first run downloads it."))
        config = pb.ServerConfig(model=arguments.model, store=f"{folder}/demo.db", port=0)
        with serving_in_thread(config) as address, Client(address) as client:
            console.rule(f"2. Play an episode over gRPC, on {address}")
            calls = _play(client)
            traces = list(client.list_traces(run="demo"))
    console.rule("3. Stream its traces: trained tokens are green and in ⟦brackets⟧")
    chat_model = ChatModel(read_model(arguments.model), pb.ReplyFormat())
    for trace in traces:
        console.print(trace_panel(trace, chat_model.tokenizer))
    console.rule("4. Recompute the logprobs by teacher forcing, as a trainer would")
    model = load_model(arguments.model)
    ours = np.concatenate([_errors(model, t.token_ids, t.loss_mask, t.logprobs) for t in traces])
    flat = _errors(model, *_flattened(calls, chat_model))
    console.print(_table(len(traces), ours, flat))
    return int(ours.max() > TOLERANCE)


def _play(client: Client) -> list[Call]:
    console.print(Text(f"Strategy: {STRATEGY}"))
    sampling = {"max_tokens": 40, "seed": 0}
    rollout = client.start_rollout("demo", run="demo", strategy=STRATEGY, sampling=sampling)
    for question in QUESTIONS:
        console.print(Text.assemble(("user  ", "bold"), question))
        with console.status("sampling"):
            reply = rollout.generate([{"role": "user", "content": question}])
        if boundary := reply.boundary:
            sizes = f"{boundary.tokens_before} -> {boundary.tokens_after} tokens"
            console.print(f"      {boundary.kind} boundary: {sizes}", style="yellow")
        console.print(Text.assemble(("model ", "bold"), printable(reply.content)))
    rollout.finish(reward=1.0)
    return list(client.list_calls("demo"))


def _flattened(calls: Sequence[Call], chat_model: ChatModel) -> tuple[Any, Any, Any]:
    """The same replies in one sequence with all of its history, as if nothing was compacted."""
    chat = chat_model.chat("", [], 0)
    ids, mask, logprobs = list[int](), list[int](), list[float]()
    history: tuple[pb.Entry, ...] = ()
    for call in calls:
        new = entries_of(call.proto.messages)
        added, reply = chat.encode(history, new).ids, call.reply
        ids += [*added, *reply.token_ids]
        mask += [0] * len(added) + [1] * len(reply.token_ids)
        logprobs += [0.0] * len(added) + list(reply.logprobs)
        sampled = call.proto.reply
        history += (*new, pb.Entry(message=sampled.message, token_ids=sampled.token_ids))
    return np.array(ids), np.array(mask), np.array(logprobs)


def _errors(model: Any, ids: Any, mask: Any, logprobs: Any) -> Any:
    return np.abs(np.array(teacher_force(model, ids.tolist())) - logprobs)[mask == 1]


def _table(count: int, ours: Any, flat: Any) -> Table:
    table = Table("logprob error", f"our {count} traces", "flattened into one sequence")
    table.add_row("largest", f"{ours.max():.1e}", f"{flat.max():.1e}")
    table.add_row("mean", f"{ours.mean():.1e}", f"{flat.mean():.1e}")
    counts = (f"{(errors > TOLERANCE).sum()} of {len(errors)}" for errors in (ours, flat))
    table.add_row(f"tokens off by more than {TOLERANCE}", *counts)
    return table
