"""The async client, and what both clients do when a connection breaks."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import compaction
from compaction import AsyncClient, Client, NotFoundError, UnavailableError
from compaction.v1 import service_pb2_grpc
from tests.support.engine import Say
from tests.support.stack import free_port, user


@pytest.mark.parametrize("name", ["Client", "Rollout", "Conversation"])
def test_the_async_classes_mirror_the_sync_ones(name):
    def methods(kind):
        found = inspect.getmembers(getattr(compaction, kind), inspect.isfunction)
        return {n: list(inspect.signature(f).parameters) for n, f in found if n[0] != "_"}

    assert methods(f"Async{name}") == methods(name) != {}


def test_the_async_client_does_the_whole_job(qwen):
    async def job():
        async with AsyncClient(qwen.address) as client:
            follower = asyncio.ensure_future(anext(client.list_traces("async", follow=True)))
            await (await client.start_rollout("a1", run="async")).generate([user("U")])
            rollout = await client.resume_rollout("a1")
            others = [rollout.branch(), rollout.branch(), rollout.conversation("sub")]
            await asyncio.gather(*(other.generate([user("V")]) for other in others))
            await rollout.finish(reward=0.5)

            assert (await follower).reward == 0.5
            traces = [trace async for trace in client.list_traces(run="async")]
            assert sorted(len(trace.spans) for trace in traces) == [1, 1, 2]
            assert len([call async for call in client.list_calls("a1")]) == 4
            assert [r.status async for r in client.list_rollouts("async")] == ["completed"]
            assert await client.delete_rollouts(run="async") == 1
            with pytest.raises(NotFoundError):
                await client.get_rollout("a1")

    asyncio.run(job())


def test_asking_again_after_a_cancelled_generate_joins_it(qwen):
    slow = qwen.engine.held()

    async def job():
        async with AsyncClient(qwen.address) as client:
            rollout = await client.start_rollout()
            first = asyncio.create_task(rollout.generate([user("U")]))
            assert await asyncio.to_thread(slow.started.wait, 30)
            first.cancel()
            with pytest.raises(asyncio.CancelledError):
                await first
            slow.hold.set()
            return await rollout.generate([user("U")])

    assert asyncio.run(job()).content == "Slow."
    assert len(qwen.engine.log) == 1


def test_an_engine_that_is_briefly_away_is_ridden_out(qwen):
    qwen.engine.say(Say(status=503), Say(status=503))
    with Client(qwen.address) as client:
        assert client.start_rollout().generate([user("U")]).content == "Fine."


def test_a_service_that_stays_away_gives_a_typed_error():
    with (
        Client(f"127.0.0.1:{free_port()}", retry_seconds=0.3) as c,
        pytest.raises(UnavailableError),
    ):
        c.start_rollout()


@contextmanager
def breaking_once(stub, after):
    """A relay whose first ListTraces stream breaks after some messages."""
    breaks = [after]

    class Relay(service_pb2_grpc.CompactionServiceServicer):
        def ListTraces(self, request, context):
            stop = breaks.pop() if breaks else None
            for count, message in enumerate(stub.ListTraces(request)):
                if count == stop:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "Broken.")
                yield message

    server = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_CompactionServiceServicer_to_server(Relay(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield address
    server.stop(0).wait()


@pytest.mark.parametrize("after", range(6))
def test_a_stream_that_breaks_yields_only_whole_rollouts_and_each_once(qwen, after):
    for name in "ab":
        rollout = qwen.client.start_rollout(name)
        for number in range(3):
            rollout.generate([user(f"U{number}")], replace_history=True)
        rollout.finish()

    async def read(address):
        async with AsyncClient(address) as client:
            return "".join([trace.rollout_id async for trace in client.list_traces()])

    with breaking_once(qwen.stub, after) as address, Client(address) as client:
        assert "".join(trace.rollout_id for trace in client.list_traces()) == "aaabbb"
    with breaking_once(qwen.stub, after) as address:
        assert asyncio.run(read(address)) == "aaabbb"
    with breaking_once(qwen.stub, after) as address, Client(address, retry_seconds=0) as client:
        got = []
        with pytest.raises(UnavailableError):
            got.extend(trace.rollout_id for trace in client.list_traces())
        assert got == ["a"] * (after // 3 * 3)


@pytest.mark.parametrize("service", ["", "compaction.v1.CompactionService"])
def test_health_is_served(qwen, service):
    with grpc.insecure_channel(qwen.address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
    assert answer.status == answer.SERVING
