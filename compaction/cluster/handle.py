"""What a job's tasks and actors need to reach the service."""

from typing import Any

from compaction.client.aio import AsyncClient
from compaction.client.replicas import Addresses, Tls, access
from compaction.client.sync import Client
from compaction.client.transport import RETRY_SECONDS
from compaction.core.errors import InvalidRequestError


class ServiceHandle:
    """Takes what Client takes, and can be sent to any task or actor of the job."""

    def __init__(
        self,
        address: Addresses,
        *,
        token: str | None = None,
        tls: Tls = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        # Read here, because workers do not have the driver's environment.
        self.token, tls = access(token, tls)
        self._address = address
        self._options: dict[str, Any] = {
            "token": self.token,
            "tls": tls,
            "retry_seconds": retry_seconds,
        }

    def client(self) -> Client:
        return Client(self._address, **self._options)

    def async_client(self) -> AsyncClient:
        return AsyncClient(self._address, **self._options)


def require_handle(service: object) -> None:
    if not isinstance(service, ServiceHandle):
        raise InvalidRequestError(
            f"Pass start_service(...) or ServiceHandle(address), not a {type(service).__name__}."
        )
