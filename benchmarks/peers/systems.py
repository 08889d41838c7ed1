"""Each system behind the same three steps: start some episodes, play a turn of all, and finish."""

import asyncio
import time
import uuid
from typing import NamedTuple

import msgspec

from benchmarks import workload
from benchmarks.agents import OpenAiAgent
from benchmarks.measure import tell


class Turn(NamedTuple):
    # In ms, for all of the turn's calls: of the system's process, and of the agents' own.
    cpu: float
    agent_cpu: float
    # Of each call, as its agent saw it.
    seconds: list[float]


class _Server:
    def __init__(self, process, session):
        self._process, self._session, self._agents = process, session, []

    async def start(self, count):
        self._agents = [await self._open() for _ in range(count)]
        self._cpu = self._process.cpu()

    async def turn(self, texts):
        before = time.process_time()
        seconds = await asyncio.gather(*map(_timed, self._agents, texts))
        own = (time.process_time() - before) * 1000
        # From the end of the last turn, so that work which follows a reply is counted.
        last, self._cpu = self._cpu, self._process.cpu()
        return Turn(self._cpu - last, own, seconds)

    async def finish(self):
        return [await self._trace(agent) for agent in self._agents]

    async def _ask(self, method, path):
        async with self._session.request(method, self._process.address + path) as response:
            response.raise_for_status()
            return await response.read()

    def _agent(self, prefix):
        name = uuid.uuid4().hex
        agent = OpenAiAgent(self._session, f"{self._process.address}/{prefix}/{name}/v1")
        agent.name = name
        return agent


async def _timed(agent, text):
    began = time.perf_counter()
    await agent.generate(text)
    return time.perf_counter() - began


class Ours(_Server):
    def __init__(self, process, session, client, over):
        super().__init__(process, session)
        self._client, self._over = client, over

    async def _open(self):
        return await self._over(self._client, self._session)

    async def _trace(self, agent):
        await agent.rollout.finish(reward=1.0)
        (trace,) = await self._client.get_traces(agent.rollout.rollout_id)
        return {
            "ids": trace.token_ids.tolist(),
            "spans": [[span.start, span.end] for span in trace.spans],
            "logprobs": trace.logprobs[trace.loss_mask == 1],
            "sent": trace.proto.ByteSize(),
        }


class Molt(_Server):
    async def _open(self):
        agent = self._agent("s")
        await self._ask("POST", f"/open/{agent.name}")
        return agent

    async def _trace(self, agent):
        return msgspec.json.decode(await self._ask("POST", f"/finish/{agent.name}"))


class _Record(msgspec.Struct):
    prompt_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]


class Rllm(_Server):
    """It has a record of each call, with that call's whole prompt."""

    async def _open(self):
        return self._agent("sessions")

    async def _trace(self, agent):
        body = await self._ask("POST", f"/finish/{agent.name}")
        trace = {"ids": [], "spans": [], "logprobs": [], "sent": len(body)}
        for record in msgspec.json.decode(body, type=list[_Record]):
            prompt, ids = record.prompt_token_ids, trace["ids"]
            assert prompt[: len(ids)] == ids, "a prompt does not extend the last"
            trace["ids"] = prompt + record.completion_token_ids
            trace["spans"].append([len(prompt), len(trace["ids"])])
            trace["logprobs"] += record.logprobs
        return trace


class Renderers:
    """The worker times itself, which leaves out its talk with this process."""

    def __init__(self, process):
        self._process = process

    async def start(self, count):
        tell(self._process, ["start", count, workload.TASK, workload.TOOLS])

    async def turn(self, texts):
        cpu, seconds = tell(self._process, ["turn", texts])
        return Turn(cpu, 0, seconds)

    async def finish(self):
        return tell(self._process, ["finish"])
