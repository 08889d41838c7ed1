"""Us beside our peers, in one run on one engine: `python -m benchmarks.peers`.

Each system is a process of its own. All play the same episodes, taking turns every 30 calls.
A round is four episodes at once for CPU, and then one alone for latency. Every prompt that
reaches the engine, and every trace, must equal the template's own render.
"""

import argparse
from contextlib import AsyncExitStack
from itertools import islice

import aiohttp
import uvloop

from benchmarks import agents, workload
from benchmarks.measure import instant_engine, launch, scratch, serve
from benchmarks.peers import report
from benchmarks.peers.install import python_of
from benchmarks.peers.reference import Episode
from benchmarks.peers.report import Played
from benchmarks.peers.systems import Molt, Ours, Renderers, Rllm
from compaction import AsyncClient

AT_ONCE, STRETCH, WARM_UP = 4, 30, 12
OURS = {"grpc": agents.over_grpc, "openai": agents.over_openai, "anthropic": agents.over_anthropic}


async def open_system(key, stack, folder, model, engine):
    def peer(name, *arguments):
        module = f"benchmarks.peers.run_{name}"
        return stack.enter_context(launch(module, *arguments, python=python_of(name)))

    # Below the 5 s after which uvicorn closes an idle connection.
    connector = aiohttp.TCPConnector(keepalive_timeout=3)
    session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
    match key:
        case "renderers" | "bare":
            return Renderers(peer("renderers", model.folder, engine.url, key))
        case "molt":
            return Molt(peer("molt", model.folder, engine.url, workload.WINDOW), session)
        case "rllm":
            return Rllm(peer("rllm", engine.url), session)
    # A server each, so that none finds the texts in its tokenizer's cache.
    process = stack.enter_context(serve(model, engine, folder / f"{key}.db"))
    client = await stack.enter_async_context(AsyncClient(process.address))
    return Ours(process, session, client, OURS[key])


async def play(systems, engine, episodes):
    played = {key: Played(len(episodes)) for key in systems}
    texts = list(zip(*(episode.texts for episode in episodes), strict=True))
    for system in systems.values():
        await system.start(len(episodes))
    for first in range(0, len(texts), STRETCH):
        stretch = slice(first, first + STRETCH)
        expected = sorted(one for episode in episodes for one in episode.checksums[stretch])
        for key, system in systems.items():
            played[key].turns += [await system.turn(new) for new in texts[stretch]]
            checksums, seconds = zip(*engine.log(), strict=True)
            assert sorted(checksums) == expected, f"{key} sent the engine a wrong prompt"
            played[key].engine_seconds += seconds
    for key, system in systems.items():
        for episode, trace in zip(episodes, await system.finish(), strict=True):
            episode.check(key, trace)
            played[key].sent = trace.get("sent")
    return played


async def measure(keys, rounds, turns):
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(scratch())
        model = workload.make_model(folder / "model")
        results = iter(workload.results(model, (rounds * turns + WARM_UP) * (AT_ONCE + 1)))
        engine = stack.enter_context(instant_engine(model))
        systems = {key: await open_system(key, stack, folder, model, engine) for key in keys}

        async def episodes(count, length):
            made = [Episode(model, list(islice(results, length - 1))) for _ in range(count)]
            return await play(systems, engine, made)

        await episodes(AT_ONCE, WARM_UP)
        return [(await episodes(AT_ONCE, turns), await episodes(1, turns)) for _ in range(rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=workload.TURNS, help="43 reach 32k tokens")
    parser.add_argument("--only", nargs="+", choices=report.NAMES, default=list(report.NAMES))
    options = parser.parse_args()
    rounds = uvloop.run(measure(options.only, options.rounds, options.turns))
    report.show(*zip(*rounds, strict=True))


if __name__ == "__main__":
    main()
