"""`compaction serve`."""

import argparse
import asyncio
import gc
import json
import logging
import signal
from contextlib import suppress
from datetime import UTC, datetime

import uvloop

from compaction import v1 as pb
from compaction.api.server import serving
from compaction.cli.config import load_config
from compaction.core.errors import InvalidRequestError


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments)
    if config.log_format not in ("", "text", "json"):
        raise InvalidRequestError("log_format is text or json.")
    if config.log_format == "json":
        for handler in logging.getLogger().handlers:
            handler.setFormatter(_JsonLines())
    logging.getLogger("compaction").setLevel(logging.INFO)
    uvloop.run(_serve(config))
    return 0


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname, "logger": record.name}
        return json.dumps(fields | {"message": super().format(record)})


async def _serve(config: pb.ServerConfig) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        async with serving(config) as address:
            # A full collection holds the event loop, and most of it would go on imported modules.
            gc.freeze()
            print(f"Serving {config.model} on {address}", flush=True)
            await asyncio.Event().wait()
