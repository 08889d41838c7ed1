"""The service in a thread of your own program."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import uvloop

from compaction import v1 as pb
from compaction.api.server import serving
from compaction.settings import from_environment, to_config


def serve(*, module: Any = None, **settings: Any) -> AbstractContextManager[str]:
    """Serves within a `with` block, and gives the address. `settings` are the config file's.

    `module` is a transformers model for the in-process engine to sample from, in place of its own
    copy: your optimizer's steps then reach it at once.
    """
    return serving_in_thread(to_config(from_environment() | settings), module)


@contextmanager
def serving_in_thread(config: pb.ServerConfig, module: Any = None) -> Iterator[str]:
    ready: concurrent.futures.Future[str] = concurrent.futures.Future()
    done: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def run() -> None:
        try:
            async with serving(config, module) as address:
                ready.set_result(address)
                await asyncio.wrap_future(done)
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)

    thread = threading.Thread(target=uvloop.run, args=(run(),), name="compaction", daemon=True)
    thread.start()
    try:
        yield ready.result()
    finally:
        done.set_result(None)
        if ready.done():
            thread.join()
