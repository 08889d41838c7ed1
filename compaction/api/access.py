"""Who may reach the service: its address, its token and TLS."""

import hmac
import ipaddress
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from compaction import v1 as pb
from compaction.api.grpc import RpcContext, abort
from compaction.core.errors import InvalidRequestError, UnauthenticatedError
from compaction.core.keys import TOKEN_VARIABLE, checked_token

_SHORTEST_TOKEN = 16
_OPEN = "/grpc.health.v1.Health/"


class Access:
    """Refuses, when it is made, a config that would leave the service open."""

    def __init__(self, config: pb.ServerConfig) -> None:
        self.host = (config.host or "127.0.0.1").strip("[]")
        self._token = checked_token(config.token)
        if self._token and len(self._token) < _SHORTEST_TOKEN:
            raise InvalidRequestError(f"The token must have at least {_SHORTEST_TOKEN} characters.")
        if not (self._token or _is_loopback(self.host)):
            raise InvalidRequestError(
                f"Listening on {self.host} needs a token. Set {TOKEN_VARIABLE}, for clients too."
            )
        for name in ("port", "http_port", "metrics_port"):
            if getattr(config, name) > 65535:  # gRPC would take it modulo 65536.
                port = getattr(config, name)
                raise InvalidRequestError(f"The {name} is {port}; it must be at most 65535.")
        self._files = (config.tls_key, config.tls_certificate)
        self.tls = _tls(config) if any(self._files) else None

    def interceptors(self) -> list[grpc.aio.ServerInterceptor]:
        return [_TokenCheck(self._token)] if self._token else []

    def listen(self, server: grpc.aio.Server, port: int) -> str:
        """Returns the address."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        try:
            if self.tls is None:
                return f"{host}:{server.add_insecure_port(f'{host}:{port}')}"
            key, certificate = (Path(name).read_bytes() for name in self._files)
            credentials = grpc.ssl_server_credentials([(key, certificate)])
            return f"{host}:{server.add_secure_port(f'{host}:{port}', credentials)}"
        except RuntimeError:
            raise self.cannot_listen(port) from None

    def cannot_listen(self, port: int) -> InvalidRequestError:
        return InvalidRequestError(f"Cannot listen on {self.host}:{port}. Is the port in use?")


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._wanted = f"Bearer {token}".encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        allowed = hmac.compare_digest(given.encode(errors="replace"), self._wanted)
        if allowed or handler_call_details.method.startswith(_OPEN):
            return await continuation(handler_call_details)
        # As a stream, so that the request is not read first.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: RpcContext) -> None:
    problem = f"The service's token is missing or wrong. Pass token=, or set {TOKEN_VARIABLE}."
    await abort(context, UnauthenticatedError(problem))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls(config: pb.ServerConfig) -> ssl.SSLContext:
    if not (config.tls_certificate and config.tls_key):
        raise InvalidRequestError("TLS needs both tls_certificate and tls_key.")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.tls_certificate, config.tls_key, password="")
    except OSError as error:
        raise InvalidRequestError(f"Cannot load tls_certificate and tls_key: {error}") from None
    return context
