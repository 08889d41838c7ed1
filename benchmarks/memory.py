"""The service's memory under overload: `python -m benchmarks.memory`.

Many open rollouts, and then many long ones that all call at once on a slow engine.
"""

import argparse
import asyncio
import re
from pathlib import Path

import uvloop

from benchmarks import workload
from benchmarks.measure import instant_engine, scratch, serve, table, tell
from compaction import AsyncClient
from compaction.core.limits import DEFAULTS
from tests.support.stack import user

AT_ONCE, ENGINE_SECONDS, MB = 64, 10, 10**6
WATCHED = "benchmarks.watched"


def peaks(process):
    """Its most bytes so far, and the longest hold of its event loop since the last look."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024, tell(process, None)


async def start(client, count, messages):
    rollouts, numbers = [], iter(range(count))

    async def work():
        for _ in numbers:
            rollouts.append(rollout := await client.start_rollout(tools=workload.TOOLS))
            await rollout.generate(messages)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    return rollouts


def long_history(model):
    """As many messages and tokens as the workload's episode ends with."""
    reply = workload.reply_message(model)
    reply["content"] += reply.pop("reasoning_content")
    history = list(workload.TASK)
    for text in workload.results(model, workload.TURNS - 4):
        history += [reply, {"role": "tool", "tool_call_id": "call_0001", "content": text}]
    return history


async def measure(folder, arguments):
    model = workload.make_model(folder / "model")
    (config := folder / "config.yaml").write_text(f"limits: {{cache_bytes: {arguments.cache}}}")
    with (
        instant_engine(model) as engine,
        serve(model, engine, folder / "bench.db", "--config", config, module=WATCHED) as process,
    ):
        async with AsyncClient(process.address) as client:
            yield "at the start", peaks(process)
            await start(client, arguments.open, workload.TASK)
            yield f"{arguments.open:,} open rollouts, each with a call", peaks(process)
            long = await start(client, arguments.long, long_history(model))
            tokens = long[0].last_reply.usage.prompt_tokens
            yield f"and {arguments.long:,} at {tokens:,} tokens", peaks(process)
            engine.script(workload.reply_ids(model), seconds=ENGINE_SECONDS)
            await asyncio.gather(*(rollout.generate([user("Go on.")]) for rollout in long))
            yield "and those all calling at once", peaks(process)


async def main(arguments):
    bound = arguments.cache + 1000 * MB
    with scratch() as folder:
        rows = [
            [what, f"{peak / MB:,.0f}", f"{peak / bound:.2f}", f"{hold:,.0f}"]
            async for what, (peak, hold) in measure(folder, arguments)
        ]
    title = f"Peak memory, with a cache of {arguments.cache / MB:,.0f} MB"
    table(title, ["", "MB", "/ (cache + 1 GB)", "the loop's longest hold, ms"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--open", type=int, default=100_000)
    parser.add_argument("--long", type=int, default=2000)
    parser.add_argument("--cache", type=int, default=DEFAULTS.cache_bytes, help="in bytes")
    uvloop.run(main(parser.parse_args()))
