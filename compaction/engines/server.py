"""An engine's HTTP server: where it is, and what its statuses mean."""

import os
from functools import cache
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec
from yarl import URL

from compaction.core.errors import EngineFailedError, InvalidRequestError, UnavailableError
from compaction.engines.engine import PausedError

T = TypeVar("T")

# uvicorn closes idle connections after 5 s; reusing one just then fails the request.
_KEEPALIVE_SECONDS = 3
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=60)
_AWAY = {429: PausedError, 502: UnavailableError, 503: PausedError, 504: UnavailableError}


class RefusedError(EngineFailedError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Address(NamedTuple):
    """`sglang+http://host:port`. With no kind in front, the engine is vLLM."""

    kind: str
    url: URL

    @classmethod
    def parse(cls, text: str) -> "Address":
        scheme, _, rest = text.partition("://")
        kind, _, scheme = scheme.lower().rpartition("+")
        try:
            url = URL(f"{scheme}://{rest}")
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InvalidRequestError(
                "An engine is `vllm`, or a URL such as http://127.0.0.1:8000 or "
                "sglang+http://127.0.0.1:30000."
            )
        path = url.path.rstrip("/").removesuffix("/v1") + "/"
        return cls(kind or "vllm", url.with_path(path).with_query(url.query))

    def __str__(self) -> str:
        return f"{self.kind}+{self.url}".removeprefix("vllm+")

    @property
    def public(self) -> str:
        """For errors, logs and listings, which must not show a password."""
        return str(self._replace(url=self.url.with_user(None)))


class Body(aiohttp.Payload):
    """A body that goes to the socket in its parts. Joined, a long prompt would be copied twice."""

    def __init__(self, *parts: bytes) -> None:
        super().__init__(parts, content_type="application/json")
        self._parts = parts

    @property
    def size(self) -> int:
        return sum(map(len, self._parts))

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._parts).decode(encoding, errors)

    async def write(self, writer: Any) -> None:
        writer.send_headers()
        writer.transport.writelines(self._parts)
        await writer.drain()


class Server:
    def __init__(self, address: Address) -> None:
        self.url, self.name = address.url, address.public
        self._url_of = cache(lambda route: address.url / route.lstrip("/"))
        self._key_variable = f"{address.kind.upper()}_API_KEY"
        key = os.environ.get(self._key_variable)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key and not self.url.user else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def ask(self, route: str, shape: type[T], question: object = None) -> T:
        """A small request that is answered at once, even by a paused engine."""
        body = None if question is None else msgspec.json.encode(question)
        reply = await self.request(route, body, timeout=_CONTROL_TIMEOUT)
        try:
            return msgspec.json.decode(reply, type=shape)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise EngineFailedError(
                f"The engine at {self.name} does not answer {route} as its kind does: {error}."
            ) from None

    async def request(self, route: str, body: bytes | Body | None, **options: Any) -> bytes:
        method, url = "POST" if body else "GET", self._url_of(route)
        try:
            request = self._session.request(
                method, url, data=body, allow_redirects=False, **options
            )
            async with request as response:
                reply = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise UnavailableError(f"The engine at {self.name} is away: {cause}.") from None
        if response.status == 200:
            return reply
        said = f"The engine at {self.name} answered {response.status}: {reply[:500]!r}"
        if response.status in _AWAY:
            raise _AWAY[response.status](said)
        hint = f" Set {self._key_variable} to its key." if response.status == 401 else ""
        raise RefusedError(said + hint, response.status)
