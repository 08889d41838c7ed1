"""molt's chat server, put together as its ChatAgentRunner does, but with no Ray cluster or router.

Its tuning: fastokens, uvloop, httptools, orjson for the engine's requests, and no garbage
collection.
"""

import gc
import pickle
import sys
from types import SimpleNamespace

import aiohttp
import fastokens
import orjson
import uvloop
from fastapi import FastAPI, Response
from molt.agents import Result, _chat_server
from molt.trainer.rollout.router import RouterGenerateClient
from transformers import PreTrainedTokenizerFast


def add_session_routes(app, state):
    """molt opens and reads sessions in-process; here the benchmark does."""

    @app.post("/open/{name}")
    async def open_session(name: str):
        gc.collect()
        state.open(name, "task", None, None)

    @app.post("/finish/{name}")
    async def finish_session(name: str):
        (found,) = _chat_server.stitch_session(state, name, Result(reward=1.0))
        state.discard(name)
        spans = found.action_ranges
        logprobs = [one for start, end in spans for one in found.rollout_log_probs[start:end]]
        trace = {"ids": found.observation_tokens, "spans": spans, "logprobs": logprobs}
        return Response(orjson.dumps(trace | {"sent": len(pickle.dumps(found))}))


async def main(folder, engine_url, window):
    fastokens.patch_transformers()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, model_max_length=int(window))
    session = aiohttp.ClientSession(engine_url, json_serialize=lambda b: orjson.dumps(b).decode())
    # In place of vLLM's SamplingParams, which costs more to copy.
    sampling = SimpleNamespace(temperature=1.0, top_p=1.0, max_tokens=None, logprobs=None)
    transport = RouterGenerateClient(session, model_name="instant")
    state = _chat_server.ChatServerState(transport, tokenizer, "instant", int(window), sampling)
    app = FastAPI()
    _chat_server.mount_session_capture(app, state)
    add_session_routes(app, state)
    port, serving = await _chat_server.serve_on_current_loop(app)
    gc.freeze()
    gc.disable()
    print(f"Serving on http://127.0.0.1:{port}", flush=True)
    await serving
    await session.close()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
