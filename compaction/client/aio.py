"""The asyncio client. It mirrors sync.py, method for method."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, Unpack

import grpc

from compaction import v1 as pb
from compaction.client import requests
from compaction.client.handles import ConversationBase, RolloutBase, require_member
from compaction.client.replicas import Addresses, Replicas, Tls
from compaction.client.requests import PAGE_SIZE, build
from compaction.client.state import Ledger, Reading
from compaction.client.traces import Group, RolloutDetails, RolloutInfo, Trace, fresh_group
from compaction.client.transport import ADDRESS, RETRY_SECONDS
from compaction.client.versions import MinVersion
from compaction.client.views import Call, Reply
from compaction.core.errors import GroupClosedError, RolloutExistsError, RolloutFinishedError


class AsyncClient:
    """Make it inside the event loop that uses it."""

    def __init__(
        self,
        address: Addresses = ADDRESS,
        *,
        token: str | None = None,
        tls: Tls = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._replicas = Replicas(grpc.aio, address, token, tls, retry_seconds)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._replicas.channels:
            await channel.close()

    async def start_rollout(
        self, rollout_id: str | None = None, **options: Unpack[requests.StartOptions]
    ) -> "AsyncRollout":
        request = requests.start(rollout_id, options)
        started = await self._send("StartRollout", request)
        return AsyncRollout(self, Ledger(request.rollout_id, started.settings.clock), started)

    async def resume_rollout(
        self, rollout_id: str, *, call_id: str | None = None
    ) -> "AsyncRollout":
        found = await self._get(rollout_id)
        calls = [call async for call in self.list_calls(rollout_id)] if call_id else []
        ledger = Ledger.resumed(found, call_id, calls)
        for line in ledger.named.values():
            line.last_reply = (await self.get_call(rollout_id, line.heads[-1])).reply
        return AsyncRollout(self, ledger, found)

    async def fail_rollout(
        self,
        rollout_id: str,
        *,
        run: str | None = None,
        group_id: str | None = None,
        group_size: int | None = None,
    ) -> None:
        try:
            await self.start_rollout(rollout_id, run=run, group_id=group_id, group_size=group_size)
        except GroupClosedError:
            return
        except RolloutExistsError:
            require_member(await self.get_rollout(rollout_id), run, group_id)
        with suppress(RolloutFinishedError):
            await self._send(
                "FinishRollout", requests.finish(rollout_id, None, None, {"status": "failed"})
            )

    def list_traces(
        self,
        run: str | None = None,
        *,
        cursor: str | None = None,
        follow: bool = False,
        skip_deleted: bool = False,
    ) -> AsyncIterator[Trace]:
        reading = Reading(run=run, cursor=cursor, follow=follow, skip_deleted=skip_deleted)
        return (trace async for whole in self._read(reading) for trace in whole)

    def list_groups(
        self,
        run: str | None = None,
        *,
        cursor: str | None = None,
        follow: bool = False,
        skip_deleted: bool = False,
        rank: int = 0,
        world_size: int = 1,
        min_version: MinVersion = None,
    ) -> AsyncIterator[Group]:
        place = {"run": run, "cursor": cursor, "rank": rank, "world_size": world_size}
        reading = Reading(groups=True, follow=follow, skip_deleted=skip_deleted, **place)
        return (
            one async for whole in self._read(reading) for one in fresh_group(whole, min_version)
        )

    async def get_traces(self, rollout_id: str) -> list[Trace]:
        return [
            trace async for whole in self._read(Reading(rollout_id=rollout_id)) for trace in whole
        ]

    async def get_rollout(self, rollout_id: str) -> RolloutDetails:
        return RolloutDetails(await self._get(rollout_id))

    async def get_call(self, rollout_id: str, call_id: str) -> Call:
        return Call.with_prompt(await self._get(rollout_id, call_id=call_id))

    async def list_calls(self, rollout_id: str) -> AsyncIterator[Call]:
        request = build(pb.GetRolloutRequest, rollout_id=rollout_id, page_size=PAGE_SIZE)
        async for page in self._pages("GetRollout", request):
            for call in page.calls:
                yield Call(rollout_id, call)

    async def list_rollouts(self, run: str | None = None) -> AsyncIterator[RolloutInfo]:
        request = build(pb.ListRolloutsRequest, run=run, page_size=PAGE_SIZE)
        async for page in self._pages("ListRollouts", request):
            for rollout in page.rollouts:
                yield RolloutInfo(rollout)

    async def delete_rollouts(
        self,
        *,
        run: str | None = None,
        rollout_ids: Iterable[str] | None = None,
        finished_before: float | None = None,
    ) -> int:
        request = requests.delete(run, rollout_ids, finished_before)
        return int((await self._send("DeleteRollouts", request)).deleted)

    async def set_weight_version(self, version: int | str) -> None:
        await self._send("UpdateEngines", requests.weight_version(version))

    @asynccontextmanager
    async def updating_weights(self, version: int | str) -> AsyncIterator[None]:
        done = requests.weight_version(version)
        await self._send("UpdateEngines", pb.UpdateEnginesRequest(updating=True))
        yield
        await self._send("UpdateEngines", done)

    async def add_engines(self, urls: str | Iterable[str]) -> None:
        await self._send("UpdateEngines", requests.engines("add_urls", urls))

    async def remove_engines(self, urls: str | Iterable[str]) -> None:
        await self._send("UpdateEngines", requests.engines("remove_urls", urls))

    async def list_engines(self) -> list[str]:
        return list((await self._send("UpdateEngines", pb.UpdateEnginesRequest())).urls)

    async def _read(self, reading: Reading) -> AsyncIterator[list[Trace]]:
        retry = self._replicas.retry()
        while True:
            stream = self._replicas.call("ListTraces", reading.restart(), retry)
            try:
                async for message in stream:
                    retry.reset()
                    if whole := reading.add(message):
                        yield whole
                return
            except grpc.RpcError as failure:
                await asyncio.sleep(retry.pause_after(failure))
            finally:
                stream.cancel()

    async def _get(self, rollout_id: str, **fields: str) -> Any:
        return await self._send(
            "GetRollout", build(pb.GetRolloutRequest, rollout_id=rollout_id, **fields)
        )

    async def _pages(self, rpc: str, request: Any) -> AsyncIterator[Any]:
        while True:
            yield (page := await self._send(rpc, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _send(self, rpc: str, request: Any, timeout: float | None = None) -> Any:
        retry = self._replicas.retry(timeout)
        while True:
            try:
                response = await self._replicas.call(rpc, request, retry)
                return self._replicas.answered(request, retry, response)
            except grpc.RpcError as failure:
                await asyncio.sleep(retry.pause_after(failure))


class AsyncConversation(ConversationBase[AsyncClient]):
    async def generate(
        self,
        messages: requests.Messages = (),
        *,
        timeout: float | None = None,
        **options: Unpack[requests.GenerateOptions],
    ) -> Reply:
        with self._line.sending(messages, options) as request:
            response = await self._client._send("CompactAndGenerate", request, timeout)
            return self._line.receive(request, response)

    def branch(self, at: Reply | str | None = None) -> "AsyncConversation":
        return AsyncConversation(self._client, self._line.branch(at))


class AsyncRollout(RolloutBase[AsyncClient], AsyncConversation):
    def conversation(self, name: str, *, tools: requests.Tools | None = None) -> AsyncConversation:
        return AsyncConversation(self._client, self._ledger.line(name, tools))

    async def finish(
        self, reward: float | None = None, **options: Unpack[requests.FinishOptions]
    ) -> None:
        await self._client._send("FinishRollout", self._finish_request(reward, options))
