"""The channels to a service's replicas, and which one a request goes to."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from compaction import v1 as pb
from compaction.client.transport import Retry
from compaction.core.errors import InvalidRequestError
from compaction.core.keys import TOKEN_VARIABLE, checked_token
from compaction.v1.service_pb2_grpc import CompactionServiceStub

Addresses = str | Sequence[str]
Tls = bool | str | os.PathLike[str] | None

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A generation can be silent for hours. Pings keep proxies from cutting it, and find dead peers.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC's own wait between reconnections grows to two minutes, and is shared by the process.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),
    # We try again ourselves. gRPC can spin on a new connection that a stopping server has closed.
    ("grpc.enable_retries", 0),
    # Where one name has several addresses, clients spread over them.
    ("grpc.service_config", '{"loadBalancingConfig":[{"pick_first":{"shuffleAddressList":true}}]}'),
]


class Replicas:
    """`library` is grpc or grpc.aio."""

    def __init__(
        self, library: Any, address: Addresses, token: str | None, tls: Tls, retry_seconds: float
    ) -> None:
        given = address.split(",") if isinstance(address, str) else address
        self._addresses = sorted({one.strip() for one in given})
        if not (self._addresses and all(self._addresses)):
            raise InvalidRequestError("The service's address is empty.")
        token, tls = access(token, tls)
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._credentials, self._retry_seconds = _credentials(tls), retry_seconds
        self.channels = [self._channel(library, one) for one in self._addresses]
        self._stubs = list(map(CompactionServiceStub, self.channels))

    def retry(self, timeout: float | None = None) -> Retry:
        return Retry(self._retry_seconds, timeout, len(self._stubs))

    def call(self, rpc: str, request: Any, retry: Retry) -> Any:
        method = getattr(self._stubs[self._index(request, retry)], rpc)
        return method(request, timeout=retry.timeout(), metadata=self._metadata)

    def answered(self, request: Any, retry: Retry, response: Any) -> Any:
        """Only the client knows the name by which it reached the replica's HTTP port."""
        http: pb.HttpAccess | None = getattr(response, "http", None)
        if http is not None and http.port and not http.url:
            host = self._addresses[self._index(request, retry)].rpartition("/")[2]
            scheme = "https" if self._credentials else "http"
            http.url = f"{scheme}://{host.rpartition(':')[0] or host}:{http.port}"
        return response

    def _index(self, request: Any, retry: Retry) -> int:
        """A rollout goes to the replica that has its context in memory. If that fails it tries
        the others in an order of its own, so that they share the load."""
        count = len(self._stubs)
        order, home = divmod(zlib.crc32(getattr(request, "rollout_id", "").encode()), count)
        if tried := retry.failures % count:
            return (home + 1 + (order + tried) % (count - 1)) % count
        return home

    def _channel(self, library: Any, address: str) -> Any:
        if self._credentials:
            return library.secure_channel(address, self._credentials, _OPTIONS)
        return library.insecure_channel(address, _OPTIONS)


def access(token: str | None, tls: Tls) -> tuple[str, bool | str | os.PathLike[str]]:
    """What is not given comes from the environment."""
    if tls is None:
        given = os.environ.get("COMPACTION_TLS", "")
        tls = {"": False, "0": False, "false": False, "1": True, "true": True}.get(given, given)
    return checked_token(os.environ.get(TOKEN_VARIABLE, "") if token is None else token), tls


def _credentials(tls: bool | str | os.PathLike[str]) -> grpc.ChannelCredentials | None:
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials() if tls else None
    try:
        return grpc.ssl_channel_credentials(Path(tls).read_bytes())
    except OSError as error:
        raise InvalidRequestError(f"Cannot read the certificates to trust: {error}") from None
