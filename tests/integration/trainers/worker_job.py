"""An AsyncLLM behind a bare FastAPI app in a thread, as a NeMo-RL worker holds one."""

import asyncio
import sys

import uvicorn
from fastapi import FastAPI
from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from compaction.training.token_route import add_token_route


async def main(model, port):
    arguments = AsyncEngineArgs(
        model=model,
        dtype="float32",
        max_model_len=4096,
        kv_cache_memory_bytes=2**29,
        enforce_eager=True,
        logprobs_mode="processed_logprobs",
    )
    app, llm = FastAPI(), AsyncLLM.from_engine_args(arguments)
    add_token_route(app, llm)
    app.get("/running")(lambda: llm.output_processor.get_num_unfinished_requests())
    await asyncio.to_thread(uvicorn.run, app, host="127.0.0.1", port=int(port), access_log=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
