"""The service under load: `python -m benchmarks.load`.

Many rollouts in flight, the steps that might hold its event loop, and reading traces.
"""

import asyncio
import pickle
import time
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager
from itertools import cycle, islice

import aiohttp
import grpc
import uvloop

from benchmarks import workload
from benchmarks.agents import OpenAiAgent, SdkAgent, over_anthropic, over_grpc, over_openai
from benchmarks.measure import (
    chosen,
    command,
    figure,
    instant_engine,
    launch,
    ratios,
    scratch,
    serve,
    spread,
    table,
    tell,
)
from compaction import AsyncClient

SHORT_TURNS, ENGINE_SECONDS, READS = 6, 2, 7
COMPACTIONS = [{"clear_tool_results": {"keep": 3}}, {"drop_reasoning": {}}, {"summarize": {}}]


class Bench:
    def __init__(self, folder, model, engine):
        self.folder, self.model, self.engine = folder, model, engine
        self.reply = workload.reply_ids(model)
        self.texts = cycle(workload.results(model, 1000))

    @asynccontextmanager
    async def serving(self, store, module="compaction"):
        with serve(self.model, self.engine, self.folder / store, module=module) as self.process:
            address = self.process.address
            async with AsyncClient(address) as self.client, aiohttp.ClientSession() as self.session:
                yield

    async def played(self, turns, over=over_grpc):
        agent = await over(self.client, self.session)
        for text in [None, *islice(self.texts, turns - 1)]:
            await agent.generate(text)
        return agent

    async def finished(self, turns):
        await (await self.played(turns)).rollout.finish(reward=1.0)

    @asynccontextmanager
    async def beside(self, many):
        """So many other rollouts have a call in the engine meanwhile."""
        agents = await asyncio.gather(*(self.played(1) for _ in range(many)))
        self.engine.script(self.reply, seconds=3600)
        calls = [asyncio.create_task(agent.generate("Done.")) for agent in agents]
        while self.engine.waiting() < many:
            assert not any(call.done() for call in calls)
            await asyncio.sleep(0.1)
        self.engine.script(self.reply)
        yield
        assert not any(call.done() for call in calls)
        await asyncio.gather(*(agent.rollout.finish() for agent in agents))
        await asyncio.gather(*calls, return_exceptions=True)  # Finishing cancels them.


async def in_flight(bench, many, rounds):
    async def play(agent):
        for text in list(islice(bench.texts, SHORT_TURNS)):
            await agent.generate(text)

    async def cost(at_once, times, seconds):
        """A rollout's start, first call and finish are left out."""
        spent = 0
        for _ in range(times):
            agents = await asyncio.gather(*(bench.played(1) for _ in range(at_once)))
            bench.engine.script(bench.reply, seconds=seconds)
            before = bench.process.cpu()
            await asyncio.gather(*map(play, agents))
            spent += bench.process.cpu() - before
            bench.engine.script(bench.reply)
            await asyncio.gather(*(agent.rollout.finish(reward=1.0) for agent in agents))
        assert len(bench.engine.log()) == at_once * times * (SHORT_TURNS + 1)
        return spent / (at_once * times * SHORT_TURNS)

    # On an instant engine most of the many wait in the service; on a slow one, in the engine.
    cases = [(4, 25, 0), (many, 1, 0), (many, 1, ENGINE_SECONDS), (1, 25, 0)]
    async with bench.serving("flight.db"):
        await cost(4, 5, 0)
        costs = list(zip(*[[await cost(*c) for c in cases] for _ in range(rounds)], strict=True))
    rows = [
        [f"{at_once:,}", seconds, spread(found), ratios(found, costs[0])]
        for (at_once, _, seconds), found in zip(cases, costs, strict=True)
    ]
    headings = ["in flight", "the engine takes, s", "CPU for each call, ms", "/ the first row's"]
    table("Rollouts in flight", headings, rows)


async def holds(bench, many, rounds):
    found = defaultdict(list)

    @contextmanager
    def step(label):
        tell(bench.process, None)
        yield
        found[label].append(tell(bench.process, None))

    async with bench.serving("holds.db"):
        cold = [(await bench.played(workload.TURNS)).rollout.rollout_id for _ in range(rounds)]
    async with bench.serving("holds.db", "benchmarks.watched"):
        with step(f"{many:,} rollouts that start at once, and make two calls"):
            await asyncio.gather(*(bench.finished(2) for _ in range(many)))
        async with bench.beside(many):
            found["the same, if the second calls pile up"].append(tell(bench.process, None))
            for rollout_id in cold:
                with step("nothing, for 0.2 s"):
                    await asyncio.sleep(0.2)
                await _sdk_steps(bench, step, rollout_id)
                await _http_steps(bench, step)
                await _reading_steps(bench, step)
    rows = [[label, spread(ms), f"{max(ms) / 50:.2f}"] for label, ms in found.items()]
    title = f"The longest hold of the event loop, with {many:,} rollouts in flight"
    table(title, ["during", "ms", "highest / 50 ms"], rows)


async def _sdk_steps(bench, step, cold_id):
    with step("a cold resume at 128k, and its call"):
        await SdkAgent(await bench.client.resume_rollout(cold_id)).generate("Done.")
    for one in COMPACTIONS:
        rollout = (await bench.played(workload.TURNS)).rollout
        new = workload.answer(rollout.last_reply, "Done.")
        bench.engine.script(bench.model.encode("The parser is at fault.<|im_end|>"))
        with step(f"`{next(iter(one))}` at 128k"):
            assert (await rollout.generate(new, compact={"steps": [one]})).boundary
        bench.engine.script(bench.reply)
        await rollout.finish(reward=1.0)
    agent, text = await bench.played(1), "".join(islice(bench.texts, 1000))[: 10**6]
    with step("a 1 MB tool result"):
        await agent.generate(text)


async def _http_steps(bench, step):
    for label, over in [("Anthropic", over_anthropic), ("OpenAI", over_openai)]:
        agent = await bench.played(workload.TURNS - 1, over)
        with step(f"an {label} request at 128k"):
            await agent.generate("Done.")
    rollout = await bench.client.start_rollout()
    stranger = OpenAiAgent(bench.session, rollout.openai_base_url, rollout.api_key, agent.history)
    with step("an OpenAI request of 128k that is all new"):
        await stranger.generate(None)


async def _reading_steps(bench, step):
    with step("ListTraces"):
        assert [trace async for trace in bench.client.list_traces()]
    with step("`compaction export`"):
        file = bench.folder / "traces.parquet"
        command("export", file, "--overwrite", "--address", bench.process.address)


async def reading(bench, episodes):
    async with bench.serving("read.db"):
        for _ in range(episodes):
            await bench.finished(workload.TURNS)
        async for trace in bench.client.list_traces():
            assert trace.token_ids[trace.loss_mask == 1].tolist() == bench.reply * workload.TURNS
        messages = _stream(bench.process)[0]
        (file := bench.folder / "messages").write_bytes(pickle.dumps(messages))
        with launch("benchmarks.bare_stream", file) as bare:
            reads = [[_stream(one) for one in (bench.process, bare)] for _ in range(READS)]
    assert all(read[0] == messages for pair in reads for read in pair)
    rows = []
    for index, label in [(1, "time at the reader"), (2, "the server's CPU")]:
        ours, theirs = ([pair[n][index] / episodes for pair in reads] for n in (0, 1))
        rows.append([label, spread(ours), spread(theirs), ratios(ours, theirs)])
    table("Reading an episode, ms", ["", "ListTraces", "a bare stream", "ratio"], rows)
    stored = sum(path.stat().st_size for path in bench.folder.glob("read.db*"))
    sizes = [figure(size / episodes / 1e6) for size in (sum(map(len, messages)), stored)]
    headings = ["tokens", "MB to the trainer", "MB stored"]
    table("An episode", headings, [[f"{len(trace.token_ids):,}", *sizes]])


def _stream(process):
    """The messages as bytes, the time that they took, and the server's CPU."""
    with grpc.insecure_channel(process.address) as channel:
        grpc.channel_ready_future(channel).result()
        call = channel.unary_stream("/compaction.v1.CompactionService/ListTraces")
        cpu, began = process.cpu(), time.perf_counter()
        messages = list(call(b""))
        return messages, (time.perf_counter() - began) * 1000, process.cpu() - cpu


async def measure(parts, small):
    many, rounds, episodes = (200, 1, 6) if small else (1000, 3, 32)
    with scratch() as folder, instant_engine(model := workload.make_model(folder / "m")) as engine:
        bench = Bench(folder, model, engine)
        if "flight" in parts:
            await in_flight(bench, many, rounds)
        if "holds" in parts:
            await holds(bench, many, rounds)
        if "reading" in parts:
            await reading(bench, episodes)


if __name__ == "__main__":
    uvloop.run(measure(*chosen(__doc__, "flight", "holds", "reading")))
