"""The service: one method for each RPC."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from compaction import v1 as pb
from compaction.chat.model import ChatModel
from compaction.core.errors import CompactionError, InvalidRequestError
from compaction.core.limits import Limits
from compaction.core.tree import HTTP_SUFFIX
from compaction.engines.engine import Engine
from compaction.service import checks, reader
from compaction.service.cache import Cache
from compaction.service.call import make_call
from compaction.service.engine_state import EngineState
from compaction.service.flights import Flights
from compaction.service.gate import Gate
from compaction.service.generation import Parts
from compaction.service.harness import Harnesses
from compaction.service.metrics import Metrics
from compaction.service.pins import Pins
from compaction.service.sampler import Sampler
from compaction.service.upkeep import Upkeep
from compaction.store import log, rollouts, shared
from compaction.store.database import Database

_PAGE_SIZE, _LARGEST_PAGE = 100, 10_000


class Service:
    def __init__(
        self,
        model: ChatModel,
        engine: Engine,
        db: Database,
        pins: Pins,
        limits: Limits,
        secret: bytes = b"",
    ) -> None:
        """`secret` signs rollouts' keys."""
        self.limits, self.metrics = limits, Metrics()
        self._engine, self._db, self._pins = engine, db, pins
        self.engine_state = EngineState(db, engine)
        most = limits.values
        self._cache = Cache(db, pins, most.cache_bytes, self.metrics)
        gate = Gate(most)
        sampler = Sampler(engine, self.engine_state, model.tokenizer.text)
        self._parts = Parts(model, engine, sampler, db, self._cache, gate, limits, self.metrics)
        self._flights = Flights(most.calls_in_flight + most.calls_waiting, self.metrics)
        self._reader = reader.TraceReader(db)
        self._upkeep = Upkeep(db, self._flights, self._reader, limits)
        self.harnesses = Harnesses(self._parts, self._flights, secret)
        # Where the HTTP endpoints listen, once they do.
        self.http: pb.HttpAccess | None = None

    async def start_rollout(self, request: pb.StartRolloutRequest) -> pb.StartRolloutResponse:
        checks.check_start(request, self.limits)
        digest = checks.request_hash(request)
        # A retry gets what was pinned, even if the server's defaults have changed since.
        settings = await self._db.peek(rollouts.started, request, digest)
        if settings is None:
            tools = await self._cache.tools(request.tools_json)
            pinned = await asyncio.to_thread(self._pins.pin, request, tools)
            await self._pins.fit(pinned, self._engine)
            settings = await self._db.write(rollouts.start, request, digest, pinned)
        http = self._access(request.rollout_id, settings)
        return pb.StartRolloutResponse(settings=settings, http=http)

    async def compact_and_generate(
        self, request: pb.CompactAndGenerateRequest
    ) -> pb.CompactAndGenerateResponse:
        checks.check_call(request, self.limits)
        digest = checks.call_hash(request)
        run = partial(make_call, self._parts, request, digest)
        call = await self._flights.join(request.rollout_id, request.call_id, digest, run)
        boundary = call.boundary if call.HasField("boundary") else None
        return pb.CompactAndGenerateResponse(reply=call.reply, boundary=boundary, usage=call.usage)

    async def finish_rollout(self, request: pb.FinishRolloutRequest) -> pb.FinishRolloutResponse:
        self.limits.check_id(request.rollout_id, "rollout_id", required=True)
        request.outcome.status = request.outcome.status or pb.ROLLOUT_STATUS_COMPLETED
        checks.check_outcome(request.outcome, self.limits)
        # The write goes through even if the client leaves, so what follows it must too.
        await asyncio.shield(self._finish(request))
        return pb.FinishRolloutResponse()

    def list_traces(self, request: pb.ListTracesRequest) -> AsyncIterator[pb.ListTracesResponse]:
        self.limits.check_id(request.run, "run")
        if request.rank >= (request.world_size or 1) or (request.world_size and not request.groups):
            raise InvalidRequestError("rank must be below world_size, and both are for groups.")
        if not request.rollout_id:
            return self._reader.stream(request)
        if len(request.ListFields()) > 1:
            raise InvalidRequestError(
                "ListTraces takes a rollout_id, or a run and cursor, not both."
            )
        return self._reader.one(request.rollout_id)

    async def get_rollout(self, request: pb.GetRolloutRequest) -> pb.GetRolloutResponse:
        self.limits.check_id(request.rollout_id, "rollout_id", required=True)
        # Taken first, so that a call which commits meanwhile is not missed by both.
        pending = self._flights.pending(request.rollout_id)
        response = await self._db.read(reader.get_rollout, request)
        # An agent on HTTP outlives the worker that resumes, and still gets its reply.
        response.pending_call_ids.extend(c for c in pending if not c.endswith(HTTP_SUFFIX))
        if http := self._access(request.rollout_id, response.settings):
            response.http.CopyFrom(http)
        return response

    async def list_rollouts(self, request: pb.ListRolloutsRequest) -> pb.ListRolloutsResponse:
        self.limits.check_id(request.run, "run")
        after = reader.page_position(request.page_token)
        size = min(request.page_size or _PAGE_SIZE, _LARGEST_PAGE)
        return await self._db.read(rollouts.page, request.run, after, size)

    async def delete_rollouts(self, request: pb.DeleteRolloutsRequest) -> pb.DeleteRolloutsResponse:
        if not request.ListFields():
            raise InvalidRequestError("Say what to delete: a run, rollout_ids or finished_before.")
        self.limits.check_id(request.run, "run")
        for rollout_id in request.rollout_ids:
            self.limits.check_id(rollout_id, "rollout_ids")
        batches = await self._db.read(log.deletable, request)
        counts = [await self._db.write(log.delete, keys) for keys in batches]
        return pb.DeleteRolloutsResponse(deleted=sum(counts))

    async def update_engines(self, request: pb.UpdateEnginesRequest) -> pb.UpdateEnginesResponse:
        required = request.HasField("weight_version")
        self.limits.check_id(request.weight_version, "weight_version", required=required)
        return await self.engine_state.update(request)

    async def measure(self) -> Metrics:
        with suppress(CompactionError):  # The other figures matter most when the store is away.
            self.metrics.open_rollouts.set(await self._db.read(shared.open_rollouts))
        return self.metrics

    async def drain(self, seconds: float) -> None:
        """Sends readers away, and lets the calls in flight end."""
        self._reader.stop()
        await self._flights.drain(seconds)

    async def stop(self) -> None:
        """Sends waiting callers away with UNAVAILABLE, so that they come back after a restart."""
        self._upkeep.stop()
        self._reader.stop()
        await self._flights.stop()

    def _access(self, rollout_id: str, settings: pb.RolloutSettings) -> pb.HttpAccess | None:
        if self.http is None:
            return None
        key = self.harnesses.key(rollout_id, settings.clock)
        return pb.HttpAccess(api_key=key, url=self.http.url, port=self.http.port)

    async def _finish(self, request: pb.FinishRolloutRequest) -> None:
        await self.harnesses.deliveries.settle(request.rollout_id)
        row, numbers = await self._db.write(
            log.finish, request.rollout_id, request.outcome, request.clock
        )
        self._flights.cancel(request.rollout_id)
        self._cache.forget(row, numbers)
        self._reader.wake()
