"""`compaction`, with a watch on its event loop. A line on stdin gets the longest time, in ms,
that the loop was away since the last one: held by its own work, the GIL or the collector."""

import asyncio
import sys
import time
from unittest import mock

import uvloop

from compaction.cli.main import main

TICK = 0.001


class Watch:
    def __init__(self):
        self._loop, self._longest, self._last = asyncio.get_running_loop(), 0, time.perf_counter()
        self._loop.add_reader(sys.stdin, self._tell)
        self._tick()

    def _tick(self):
        self._note()
        self._loop.call_later(TICK, self._tick)

    def _note(self):
        last, self._last = self._last, time.perf_counter()
        self._longest = max(self._longest, self._last - last)

    def _tell(self):
        if not sys.stdin.readline():
            self._loop.remove_reader(sys.stdin)
            return
        self._note()
        print(self._longest * 1000, flush=True)
        self._longest = 0


async def watching(serving):
    Watch()
    await serving


if __name__ == "__main__":
    run = uvloop.run
    with mock.patch("uvloop.run", lambda serving: run(watching(serving))):
        sys.exit(main())
