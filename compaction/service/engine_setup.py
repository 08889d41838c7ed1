"""Opens the engines that a config names, and waits until they answer."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from compaction import v1 as pb
from compaction.chat.model import ChatModel
from compaction.core.errors import EngineFailedError, InvalidRequestError, UnavailableError
from compaction.core.limits import Limits
from compaction.engines.engine import Engine
from compaction.engines.http import HttpEngine
from compaction.engines.mapping import Known
from compaction.engines.pool import Pool
from compaction.engines.vllm_process import VllmProcess

logger = logging.getLogger(__name__)

_ENGINE_WAIT_SECONDS = 600
# The share of the longest generation for which an engine may be silent: 150 s by default.
_PATIENCE = 1 / 48
# Digits, spaces and accents tell tokenizers apart, and nobody can know what follows it.
_PROBE_TEXT = "Order 12345:  naïve café.\nMy favourite word is"


async def open_engine(
    config: pb.ServerConfig, model: ChatModel, stack: AsyncExitStack, module: Any = None
) -> Engine:
    """`module` is a transformers model for the in-process engine to use, instead of loading one."""
    if not config.engines:
        engine = await asyncio.to_thread(_local_engine, config.model, model, module)
    else:
        ids = model.tokenizer.encode(_PROBE_TEXT)
        known = Known(config.model, model.vocab_size, _PROBE_TEXT, ids)
        make = partial(HttpEngine, known=known, reuse_prefix_cache=config.reuse_prefix_cache)
        own = dict([await _open(url, config, make, stack) for url in config.engines])
        engine = Pool(own, make, Limits(config.limits).values.generation_seconds * _PATIENCE)
    stack.push_async_callback(engine.close)
    return engine


def _local_engine(name: str, model: ChatModel, module: Any) -> Engine:
    try:
        from compaction.engines import local  # torch takes seconds to import.
    except ImportError as error:
        raise InvalidRequestError(
            f"Running the model in-process needs the `local` extra ({error}). Install it, or pass "
            "--engine."
        ) from None
    module = local.load_model(name, model.vision.sees) if module is None else module
    return local.LocalEngine(module, model.tokenizer.text, model.vocab_size, model.vision.process)


async def _open(
    url: str, config: pb.ServerConfig, make: Callable[[str], HttpEngine], stack: AsyncExitStack
) -> tuple[str, HttpEngine]:
    options = config.image_options_json
    arguments = [*[f"--mm-processor-kwargs={options}"] * bool(options), *config.vllm_args]
    process = VllmProcess(config.model, arguments) if url == "vllm" else None
    engine = make(process.url if process else url)
    stack.push_async_callback(engine.close)
    if process is None:
        given = config.HasField("engine_wait_seconds")
        deadline = time.monotonic() + (
            config.engine_wait_seconds if given else _ENGINE_WAIT_SECONDS
        )
        await _connect(engine, lambda: time.monotonic() < deadline)
        return url, engine
    await process.start()
    stack.push_async_callback(process.stop)
    try:
        await _connect(engine, lambda: process.exit_status is None)
    except UnavailableError:
        raise EngineFailedError(
            f"vLLM exited with status {process.exit_status} while starting. Its log is above."
        ) from None
    stack.callback(asyncio.create_task(process.supervise()).cancel)
    return process.url, engine


async def _connect(engine: HttpEngine, keep_waiting: Callable[[], bool]) -> None:
    said = ""
    while True:
        try:
            return await engine.connect()
        except UnavailableError as error:
            if not keep_waiting():
                raise
            if said != (said := str(error)):
                logger.info("Waiting. %s", said)
            await asyncio.sleep(0.5)
