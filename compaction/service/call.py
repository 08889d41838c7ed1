"""One request: load parent -> strategy -> tokens -> engine -> check -> commit -> reply."""

import random
import time

from compaction import v1 as pb
from compaction.service.action import Action, OverHttp
from compaction.service.flights import require_same_request
from compaction.service.generation import Parts
from compaction.store import calls, images, records
from compaction.store.database import Connection

# Its own, so that no seed which a trainer sets in this process repeats a nonce.
_RANDOM = random.Random()


async def make_call(
    parts: Parts, request: pb.CompactAndGenerateRequest, digest: bytes, over: OverHttp | None = None
) -> pb.Call:
    place = await _locate(parts, request)
    row = place.rollout
    if place.number is not None:
        require_same_request(request.call_id, place.request_hash, digest)
        parts.metrics.retries.inc()
        return (await parts.db.read(records.one, row, place.number)).call
    calls.require_room(row, parts.limits)
    weight = await parts.cache.weight(row, place.parent) if place.parent else 0
    size = request.ByteSize() + (sum(map(len, over.files.values())) if over else 0)
    try:
        async with parts.gate.admit(weight, size):
            return await _make(parts, request, digest, place, over)
    except calls.RacedError:
        return await make_call(parts, request, digest, over)  # Now it finds the winner's reply.


async def _make(
    parts: Parts,
    request: pb.CompactAndGenerateRequest,
    digest: bytes,
    place: calls.Place,
    over: OverHttp | None,
) -> pb.Call:
    began, row = time.monotonic(), place.rollout
    action = await Action.load(parts, request, place, over)
    made = await action.run()
    kept, last, nonce = [one.record for one in made], made[-1], _RANDOM.getrandbits(63)

    def commit(db: Connection) -> int:
        number = calls.commit(db, place, request, digest, kept, parts.limits, nonce)
        images.add(db, row, action.files)
        if over:
            over.match.record(db, row, number, last.record.call.reply)
        return number

    number = await parts.db.write(commit)
    # A child takes its parent's place, unless it is a branch: then more may come.
    forked = last.record.call.boundary.kind == pb.BOUNDARY_KIND_BRANCH
    parts.cache.advance(row, None if forked else place.parent, number, nonce, last.context)
    for record in kept:
        parts.metrics.count(record.call)
    parts.metrics.service_seconds.observe(time.monotonic() - began - sum(m.seconds for m in made))
    return last.record.call


async def count_tokens(parts: Parts, request: pb.CompactAndGenerateRequest, over: OverHttp) -> int:
    """The length of the request's prompt, before any pass of the strategy."""
    action = await Action.load(parts, request, await _locate(parts, request), over)
    return (await action.draft(await action.chat())).prompt.length


async def _locate(parts: Parts, request: pb.CompactAndGenerateRequest) -> calls.Place:
    ids = (request.rollout_id, request.call_id, request.parent_call_id)
    place = await parts.db.peek(calls.locate, *ids)
    place.rollout.require_clock(request.clock)
    return place
