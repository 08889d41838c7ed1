"""An AsyncLLM behind a bare FastAPI app in a thread, as a NeMo-RL worker holds one."""

import asyncio
import json
import socket
import sys

import uvicorn
from fastapi import FastAPI
from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from compaction.training.token_route import add_token_route


async def main(descriptor, settings):
    arguments = AsyncEngineArgs(
        dtype="float32",
        max_model_len=4096,
        kv_cache_memory_bytes=2**29,
        enforce_eager=True,
        logprobs_mode="processed_logprobs",
        **json.loads(settings),
    )
    app, llm = FastAPI(), AsyncLLM.from_engine_args(arguments)
    add_token_route(app, llm)
    app.get("/running")(lambda: llm.output_processor.get_num_unfinished_requests())
    server = uvicorn.Server(uvicorn.Config(app, access_log=False))
    listener = socket.socket(fileno=int(descriptor))
    await asyncio.to_thread(server.run, [listener])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
