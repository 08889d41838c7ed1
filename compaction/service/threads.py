"""Keeps slow work off the event loop, and spares quick work the trip to a thread."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def in_thread_if(slow: bool, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    return await asyncio.to_thread(work, *arguments) if slow else work(*arguments)
