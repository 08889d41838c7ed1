"""The blocking client. docs/api.md describes every method."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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


class Client:
    """Safe to share between threads. While the service is away, a request is sent again for up
    to `retry_seconds`."""

    def __init__(
        self,
        address: Addresses = ADDRESS,
        *,
        token: str | None = None,
        tls: Tls = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._replicas = Replicas(grpc, address, token, tls, retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._replicas.channels:
            channel.close()

    def start_rollout(
        self, rollout_id: str | None = None, **options: Unpack[requests.StartOptions]
    ) -> "Rollout":
        request = requests.start(rollout_id, options)
        started = self._send("StartRollout", request)
        return Rollout(self, Ledger(request.rollout_id, started.settings.clock), started)

    def resume_rollout(self, rollout_id: str, *, call_id: str | None = None) -> "Rollout":
        """Goes on from the last committed call, or from `call_id`, the last that was acted on."""
        found = self._get(rollout_id)
        calls = list(self.list_calls(rollout_id)) if call_id else []
        ledger = Ledger.resumed(found, call_id, calls)
        for line in ledger.named.values():
            line.last_reply = self.get_call(rollout_id, line.heads[-1]).reply
        return Rollout(self, ledger, found)

    def fail_rollout(
        self,
        rollout_id: str,
        *,
        run: str | None = None,
        group_id: str | None = None,
        group_size: int | None = None,
    ) -> None:
        """Finishes a rollout whose worker cannot, started or not, so that its group can close."""
        try:
            self.start_rollout(rollout_id, run=run, group_id=group_id, group_size=group_size)
        except GroupClosedError:
            return
        except RolloutExistsError:
            require_member(self.get_rollout(rollout_id), run, group_id)
        with suppress(RolloutFinishedError):
            self._send(
                "FinishRollout", requests.finish(rollout_id, None, None, {"status": "failed"})
            )

    def list_traces(
        self,
        run: str | None = None,
        *,
        cursor: str | None = None,
        follow: bool = False,
        skip_deleted: bool = False,
    ) -> Iterator[Trace]:
        reading = Reading(run=run, cursor=cursor, follow=follow, skip_deleted=skip_deleted)
        return (trace for whole in self._read(reading) for trace in whole)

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
    ) -> Iterator[Group]:
        place = {"run": run, "cursor": cursor, "rank": rank, "world_size": world_size}
        reading = Reading(groups=True, follow=follow, skip_deleted=skip_deleted, **place)
        return (one for whole in self._read(reading) for one in fresh_group(whole, min_version))

    def get_traces(self, rollout_id: str) -> list[Trace]:
        """One rollout's traces, for inspection. An open one is read as if it finished now."""
        return [trace for whole in self._read(Reading(rollout_id=rollout_id)) for trace in whole]

    def get_rollout(self, rollout_id: str) -> RolloutDetails:
        return RolloutDetails(self._get(rollout_id))

    def get_call(self, rollout_id: str, call_id: str) -> Call:
        return Call.with_prompt(self._get(rollout_id, call_id=call_id))

    def list_calls(self, rollout_id: str) -> Iterator[Call]:
        request = build(pb.GetRolloutRequest, rollout_id=rollout_id, page_size=PAGE_SIZE)
        for page in self._pages("GetRollout", request):
            yield from (Call(rollout_id, call) for call in page.calls)

    def list_rollouts(self, run: str | None = None) -> Iterator[RolloutInfo]:
        request = build(pb.ListRolloutsRequest, run=run, page_size=PAGE_SIZE)
        for page in self._pages("ListRollouts", request):
            yield from map(RolloutInfo, page.rollouts)

    def delete_rollouts(
        self,
        *,
        run: str | None = None,
        rollout_ids: Iterable[str] | None = None,
        finished_before: float | None = None,
    ) -> int:
        request = requests.delete(run, rollout_ids, finished_before)
        return int(self._send("DeleteRollouts", request).deleted)

    def set_weight_version(self, version: int | str) -> None:
        self._send("UpdateEngines", requests.weight_version(version))

    @contextmanager
    def updating_weights(self, version: int | str) -> Iterator[None]:
        """New generations wait until the block ends. If it raises, nobody knows what the engines
        hold, so they go on waiting until a version is set."""
        done = requests.weight_version(version)
        self._send("UpdateEngines", pb.UpdateEnginesRequest(updating=True))
        yield
        self._send("UpdateEngines", done)

    def add_engines(self, urls: str | Iterable[str]) -> None:
        self._send("UpdateEngines", requests.engines("add_urls", urls))

    def remove_engines(self, urls: str | Iterable[str]) -> None:
        self._send("UpdateEngines", requests.engines("remove_urls", urls))

    def list_engines(self) -> list[str]:
        return list(self._send("UpdateEngines", pb.UpdateEnginesRequest()).urls)

    def _read(self, reading: Reading) -> Iterator[list[Trace]]:
        retry = self._replicas.retry()
        while True:
            stream = self._replicas.call("ListTraces", reading.restart(), retry)
            try:
                for message in stream:
                    retry.reset()
                    if whole := reading.add(message):
                        yield whole
                return
            except grpc.RpcError as failure:
                time.sleep(retry.pause_after(failure))
            finally:
                stream.cancel()

    def _get(self, rollout_id: str, **fields: str) -> Any:
        return self._send(
            "GetRollout", build(pb.GetRolloutRequest, rollout_id=rollout_id, **fields)
        )

    def _pages(self, rpc: str, request: Any) -> Iterator[Any]:
        while True:
            yield (page := self._send(rpc, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _send(self, rpc: str, request: Any, timeout: float | None = None) -> Any:
        retry = self._replicas.retry(timeout)
        while True:
            try:
                response = self._replicas.call(rpc, request, retry)
                return self._replicas.answered(request, retry, response)
            except grpc.RpcError as failure:
                time.sleep(retry.pause_after(failure))


class Conversation(ConversationBase[Client]):
    def generate(
        self,
        messages: requests.Messages = (),
        *,
        timeout: float | None = None,
        **options: Unpack[requests.GenerateOptions],
    ) -> Reply:
        """Sends only what is new since the last reply."""
        with self._line.sending(messages, options) as request:
            response = self._client._send("CompactAndGenerate", request, timeout)
            return self._line.receive(request, response)

    def branch(self, at: Reply | str | None = None) -> "Conversation":
        """Goes on from a reply, by default the last, and leaves this conversation where it is."""
        return Conversation(self._client, self._line.branch(at))


class Rollout(RolloutBase[Client], Conversation):
    def conversation(self, name: str, *, tools: requests.Tools | None = None) -> Conversation:
        """A sub-agent's own conversation. The same name gives the same one."""
        return Conversation(self._client, self._ledger.line(name, tools))

    def finish(
        self, reward: float | None = None, **options: Unpack[requests.FinishOptions]
    ) -> None:
        self._client._send("FinishRollout", self._finish_request(reward, options))
