"""The right tokens for an episode, from one render of its whole history by transformers."""

import zlib

import numpy as np
from msgspec import json

from benchmarks import workload
from benchmarks.engine import LOGPROB


class Episode:
    def __init__(self, model, results):
        # What each turn sends. The first sends the task.
        self.texts = [None, *results]
        reply, sampled = workload.reply_message(model), workload.reply_ids(model)
        turns = [m for text in results for m in (reply, {"role": "tool", "content": text})]
        prompt = model.render([*workload.TASK, *turns], workload.TOOLS)
        self.ids = model.encode(prompt) + sampled
        starts = [at for at, token in enumerate(self.ids) if token == sampled[0]]
        self.spans = [[start, start + len(sampled)] for start in starts]
        assert [self.ids[start:end] for start, end in self.spans] == [sampled] * len(self.texts)
        # Of each turn's prompt, as the engine logs it.
        self.checksums, checksum = [], 0
        for before, start in zip([0, *starts], starts, strict=False):
            added = b"," * bool(before) + json.encode(self.ids[before:start])[1:-1]
            self.checksums.append(checksum := zlib.crc32(added, checksum))

    def check(self, name, trace):
        """`trace` is what the trainer gets. Its logprobs are those of its spans."""
        assert trace["ids"] == self.ids, f"{name} has wrong tokens"
        assert trace["spans"] == self.spans, f"{name} trains on the wrong tokens"
        expected = np.full(len(self.spans) * workload.REPLY_TOKENS, LOGPROB, np.float32)
        assert np.array_equal(np.float32(trace["logprobs"]), expected), f"{name} has wrong logprobs"
