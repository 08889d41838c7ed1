"""What the trainer has said of the engines and their weights. The store holds it."""

import asyncio
from collections.abc import Collection

from compaction import v1 as pb
from compaction.core.errors import InvalidRequestError
from compaction.engines.engine import Engine
from compaction.engines.pool import Pool
from compaction.engines.server import Address
from compaction.store import shared
from compaction.store.database import Database

_POLL_SECONDS = 0.1


class OutdatedError(Exception):
    """The trainer spoke of its weights while a generation waited to be sent."""


class EngineState:
    def __init__(self, db: Database, engine: Engine) -> None:
        self._db = db
        self._pool = engine if isinstance(engine, Pool) else None
        self._seen: pb.EngineState | None = None
        self._waiting = asyncio.Lock()

    async def settled(self) -> pb.EngineState:
        """Waits while weights are being updated. However many wait, one of them asks the store."""
        if (state := await self._read()).updating:
            async with self._waiting:
                while (state := await self._read()).updating:
                    await asyncio.sleep(_POLL_SECONDS)
        return state

    async def confirm(self, epoch: str) -> None:
        if (state := await self._read()).updating or state.epoch != epoch:
            raise OutdatedError

    async def restore_own(self) -> None:
        """An engine that is named at start-up is wanted, even if it was once removed."""
        if self._pool and (own := self._pool.own_urls & {*(await self._read()).removed_urls}):
            await self._write(pb.UpdateEnginesRequest(), own)

    async def update(self, request: pb.UpdateEnginesRequest) -> pb.UpdateEnginesResponse:
        if request.add_urls or request.remove_urls:
            await self._check_urls(request)
        if request.ListFields():
            # The write goes through even if the client leaves, so what follows it must too.
            await asyncio.shield(self._write(request))
        state = await self._read()
        return pb.UpdateEnginesResponse(
            urls=[Address.parse(url).public for url in self._pool.urls] if self._pool else (),
            weight_version=state.weight_version,
            updating=state.updating,
        )

    async def _check_urls(self, request: pb.UpdateEnginesRequest) -> None:
        if self._pool is None:
            raise InvalidRequestError("The model runs in-process. Serve with --engine instead.")
        await self._read()
        whole = {Address.parse(url).public: url for url in self._pool.urls}
        request.add_urls[:] = [str(Address.parse(url)) for url in request.add_urls]
        removed = map(Address.parse, request.remove_urls)
        request.remove_urls[:] = [whole.get(address.public, str(address)) for address in removed]
        if set(request.add_urls) & set(request.remove_urls):
            raise InvalidRequestError("An engine cannot be both added and removed.")
        await asyncio.gather(*map(self._pool.examine, request.add_urls))

    async def _write(self, request: pb.UpdateEnginesRequest, own: Collection[str] = ()) -> None:
        try:
            await self._db.write(shared.update_engines, request, own)
        finally:
            self._seen = None

    async def _read(self) -> pb.EngineState:
        if self._seen is not None and not self._db.shared:
            return self._seen
        state = await self._db.peek(shared.engines)
        if self._pool and state != self._seen:
            self._pool.use(state.added_urls, state.removed_urls)
        self._seen = state
        return state
