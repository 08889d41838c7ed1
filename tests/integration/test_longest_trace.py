"""A trace at the limit of 4M tokens, with default settings on both ends."""

import asyncio
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from compaction import AsyncClient, Client, LimitExceededError
from tests.support.commands import command

LIMIT, CALLS, SAMPLED = 4 * 2**20, 4, 1000


async def read(address):
    async with AsyncClient(address) as client:
        return [trace async for trace in client.list_traces()]


def test_it_streams_through_the_sdk_and_exports_and_verifies(start, capsys, tmp_path):
    stack = start(engine={"window": 2 * LIMIT})
    ids = np.random.default_rng(0).integers(100, 40_000, LIMIT)
    with Client(stack.address) as client:
        rollout = client.start_rollout()
        for piece in np.split(ids, CALLS):
            stack.engine.say(piece[-SAMPLED:].tolist())
            rollout.generate(token_ids=piece[:-SAMPLED].tolist())
        with pytest.raises(LimitExceededError, match="trace_tokens"):
            rollout.generate(token_ids=[100])
        rollout.finish(1.0)
        (trace,), (group,) = client.list_traces(), client.list_groups()

    logprobs = np.zeros((CALLS, LIMIT // CALLS))
    logprobs[:, -SAMPLED:] = [logged.logprobs for logged in stack.engine.log]
    expected = {"token_ids": ids, "logprobs": logprobs.ravel(), "loss_mask": logprobs.ravel() != 0}
    export = command(capsys, "export", stack.address)
    export(tmp_path / "a.parquet")
    export(tmp_path / "a.jsonl")
    table, line = (
        pq.read_table(tmp_path / "a.parquet"),
        json.loads((tmp_path / "a.jsonl").read_text()),
    )
    views = [trace, *group.traces, *asyncio.run(read(stack.address))]
    assert len(views) == 3
    for name, values in expected.items():
        for found in (*(getattr(view, name) for view in views), table[name][0].values, line[name]):
            assert np.array_equal(found, values)
    assert "Passed" in command(capsys, "verify", stack.address)()
