"""Each feature over each interface, on small and large inputs: `python -m benchmarks.wide`.

Every figure is process CPU in ms, with one request at a time. "Small" is an episode's first
eight turns, and "large" its last eight, or the whole of it.
"""

import inspect
import time
from contextlib import asynccontextmanager
from itertools import cycle
from statistics import median

import aiohttp
import uvloop

from benchmarks import workload
from benchmarks.agents import SdkAgent, over_anthropic, over_grpc, over_openai
from benchmarks.inputs import TEMPLATES, Replies, inputs
from benchmarks.measure import chosen, command, figure, instant_engine, scratch, serve, table
from compaction import AsyncClient, Client
from compaction.training import make_batch
from tests.support.models import ROOT, SMOL3, Model

FEW, REPEATS = 8, 3
STEPS = {
    "drop_reasoning": {},
    "clear_tool_results": {"keep": 3},
    "drop_turns": {"keep": 3},
    "fold": {"start_tool": "run", "end_tool": "submit"},
    "summarize": {"keep": 0},
}
HEADINGS = {
    "A call": ["input", "interface", "start and first call", "small", "large", "large / small"],
    "A call that compacts": ["input", "step", "small", "large", "large / a plain call"],
    "Reading": ["input", "what", "small", "large", "large / small", "the server's part of large"],
    "Start-up": ["command", "ms", "/ the first row's"],
}
HEADINGS["A call"] += ["large / the first row's", "the agent's own, large"]


class Bench:
    def __init__(self, folder, engine):
        self.folder, self.engine = folder, engine
        self.rows, self._first = {title: [] for title in HEADINGS}, None

    @asynccontextmanager
    async def serving(self, model):
        self.model, self.replies = model, Replies(model)
        self.engine.script(self.replies.saying("Ready."))
        with serve(model, self.engine, model.folder / "wide.db") as self.process:
            self.started, address = self.process.cpu(), self.process.address
            async with AsyncClient(address) as self.client, aiohttp.ClientSession() as self.session:
                with Client(address) as self.sync:
                    yield

    async def cost(self, action, *arguments, **options):
        """The action's result, the server's CPU, and this process's."""
        theirs, own = self.process.cpu(), time.process_time()
        if inspect.isawaitable(result := action(*arguments, **options)):
            result = await result
        return result, self.process.cpu() - theirs, (time.process_time() - own) * 1000

    def script(self, given, name="read_file"):
        self.engine.script(self.replies.calling(name, given.thought))

    async def over_sync(self, *_, tools):
        return SdkAgent(self.sync.start_rollout(tools=tools))

    async def calls(self, given, label, interfaces):
        self.script(given)
        texts = cycle(given.texts)
        for interface, over in interfaces.items():
            agent, start, _ = await self.cost(over, self.client, self.session, tools=given.tools)
            start += (await self.cost(agent.generate, None))[1]
            costs = [await self.cost(agent.generate, next(texts)) for _ in range(given.turns - 1)]
            (trace,) = await self.client.get_traces(agent.rollout.rollout_id)
            assert len(trace.spans) == given.turns
            small, large = (median(c[1] for c in part) for part in (costs[:FEW], costs[-FEW:]))
            self._first, own = self._first or large, median(c[2] for c in costs[-FEW:])
            found = [start, small, large, large / small, large / self._first, own]
            self.rows["A call"].append([label, interface, *map(figure, found)])

    async def episode(self, given, turns, **options):
        """Its first reply opens a fold, and its last closes it."""
        agent = await over_grpc(self.client, None, tools=given.tools, **options)
        texts = cycle(given.texts)
        for name, count in [("run", 1), ("read_file", turns - 2), ("submit", 1)]:
            self.script(given, name)
            for _ in range(count):
                await agent.generate(next(texts) if agent.rollout.last_reply else None)
        assert agent.rollout.last_reply.tool_calls
        return agent.rollout

    async def steps(self, given, label):
        small, large = [await self._steps(given, turns) for turns in (FEW, given.turns)]
        for step in STEPS:
            found = [small[step], large[step], large[step] / large[None]]
            self.rows["A call that compacts"].append([label, step, *map(figure, found)])

    async def _steps(self, given, turns):
        rollout, costs = await self.episode(given, turns), {}
        at, new = rollout.last_reply, workload.answer(rollout.last_reply, given.texts[0])
        self.engine.script(self.replies.saying("The parser is at fault."))
        await rollout.generate(new)
        for step in [None, *STEPS] * REPEATS:
            await rollout.branch(at).generate(new)  # This brings the parent into the cache.
            compact = step and {"steps": [{step: STEPS[step]}]}
            reply, spent, _ = await self.cost(rollout.branch(at).generate, new, compact=compact)
            assert reply.boundary.kind == ("compaction" if step else "branch"), step
            costs.setdefault(step, []).append(spent)
        return {step: median(spent) for step, spent in costs.items()}

    async def reading(self, given):
        small, large = [await self._reading(given, turns) for turns in (FEW, given.turns)]
        for what, (server, own) in large.items():
            found = [sum(small[what]), server + own, (server + own) / sum(small[what]), server]
            self.rows["Reading"].append([given.name, what, *map(figure, found)])

    async def _reading(self, given, turns):
        """The reader's CPU and the server's, for a run of one episode."""
        run = f"{given.name}, {turns}"
        rollout = await self.episode(given, turns, run=run, group_id=run, group_size=1)
        await rollout.finish(reward=1.0)
        groups, name = list(self.sync.list_groups(run)), rollout.rollout_id
        reads = {
            "list_traces": lambda: [trace.token_ids for trace in self.sync.list_traces(run)],
            "list_calls": lambda: list(self.sync.list_calls(name)),
            "make_batch": lambda: make_batch(groups),
        }
        costs = {}
        for what, read in reads.items():
            _, *spent = zip(*[await self.cost(read) for _ in range(REPEATS)], strict=True)
            costs[what] = [median(part) for part in spent]
        export = ["export", "--run", run, "--overwrite"]
        for what, words in {
            "show": ["show", name],
            "show --html": ["show", name, "--html", self.folder / "page.html"],
            "export, Parquet": [*export, self.folder / "traces.parquet"],
            "export, JSONL": [*export, self.folder / "traces.jsonl"],
            "verify": ["verify", name],
            "plan": ["plan", "--run", run, "--window", 131_072, "--strategy", "recommended"],
        }.items():
            own, server, _ = await self.cost(command, *words, "--address", self.process.address)
            costs[f"`{what}`"] = [server, own]
        return costs

    def start_up(self):
        costs = {
            "--version": command("--version"),
            "check": command("check", ROOT / "examples/strategy.yaml"),
            "show, a list": command("show", "--address", self.process.address),
            "doctor": command("doctor", "--model", self.model.folder, "--engine", self.engine.url),
            "serve, until it is ready": self.started,
        }
        for words, ms in costs.items():
            self.rows["Start-up"].append([words, figure(ms), figure(ms / costs["--version"])])


async def measure(parts, small):
    with scratch() as folder, instant_engine(model := workload.make_model(folder / "m")) as engine:
        bench, every = Bench(folder, engine), inputs(model, 8 if small else 1)
        two = {"async SDK": over_grpc, "OpenAI": over_openai}
        four = two | {"sync SDK": bench.over_sync, "Anthropic": over_anthropic}
        async with bench.serving(model):
            await bench.episode(every[0], FEW)
            if "start-up" in parts:
                bench.start_up()
            for given in every:
                if "calls" in parts:
                    await bench.calls(given, given.name, four)
                if "steps" in parts:
                    await bench.steps(given, given.name)
                if "reading" in parts and (not small or given is every[0]):
                    await bench.reading(given)
        for name in TEMPLATES[: 1 if small else None] if "templates" in parts else ():
            async with bench.serving(Model(folder / name, name, base=SMOL3)):
                await bench.episode(every[0], FEW)
                await bench.calls(every[0], name, two)
                await bench.steps(every[0], name)
    for title, rows in bench.rows.items():
        if rows:
            table(f"{title}: CPU, ms", HEADINGS[title], rows)


if __name__ == "__main__":
    uvloop.run(measure(*chosen(__doc__, "calls", "steps", "reading", "templates", "start-up")))
