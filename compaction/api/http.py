"""The HTTP door for unmodified agents: keys, bodies, streams and statuses, for any dialect."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web

from compaction.api import anthropic, bodies, histories, openai
from compaction.api.dialect import Dialect, Json
from compaction.core.errors import NotFoundError
from compaction.service.harness import Ask, History, Prepared
from compaction.service.service import Service
from compaction.store.rollouts import Row

# A stream also waits this long to begin, so that an error which comes sooner keeps its status.
KEEP_ALIVE_SECONDS = 5.0
OVERRIDDEN = "x-compaction-overridden"

_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
# By gRPC code. SDKs retry a 409 or a 429, so neither stands for what a retry cannot mend.
_STATUSES = {
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "INTERNAL": 500,
    "ABORTED": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


def application(service: Service) -> web.Application:
    in_hand = bodies.Bodies(service.limits.values)

    async def handle(step: "_Step", request: web.Request) -> web.StreamResponse:
        return await _Exchange(service, in_hand, request).run(step)

    app = web.Application()
    for method, path, step in (
        ("POST", "/v1/chat/completions", _Exchange.generate),
        ("POST", "/v1/messages", _Exchange.generate),
        ("POST", "/v1/messages/count_tokens", _Exchange.count_tokens),
        ("GET", "/v1/models", _Exchange.models),
        ("GET", "/v1/models/{name:.+}", _Exchange.models),
        ("*", "/{path:.*}", _Exchange.unknown),
    ):
        app.router.add_route(method, path, partial(handle, step))
    return app


class _Exchange:
    """One request and its response."""

    def __init__(self, service: Service, in_hand: bodies.Bodies, request: web.Request) -> None:
        self._bodies = in_hand
        self._service, self._harnesses, self._request = service, service.harnesses, request
        path, headers = request.path, request.headers
        theirs = "/messages" in path or ("/chat/" not in path and "anthropic-version" in headers)
        self._dialect: Dialect = anthropic if theirs else openai
        self._stream = web.StreamResponse(headers=_STREAM)
        self._pings: asyncio.Task[None] | None = None

    async def run(self, step: "_Step") -> web.StreamResponse:
        headers = self._request.headers
        key = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
        try:
            return await step(self, await self._harnesses.authenticate(key.strip()))
        except Exception as error:
            transport = self._request.transport
            if isinstance(error, ConnectionError) and (not transport or transport.is_closing()):
                return self._stream  # The agent has left, which is no fault of the service's.
            return await self._fail(error)
        finally:
            self._stop_pings()

    async def generate(self, row: Row) -> web.StreamResponse:
        prepared, settings = await self._prepare(row), await self._harnesses.cache.settings(row)
        ask, lost = prepared.ask, prepared.over.overridden
        headers = {OVERRIDDEN: ", ".join(lost)} if lost else {}
        self._stream.headers.update(headers)
        if ask.stream:
            self._pings = asyncio.create_task(self._keep_alive())
        async with self._harnesses.answer(row, prepared, *self._repeats()) as call:
            reply = self._dialect.reply(call, settings.model)
            if ask.stream:
                return await self._end_stream(self._dialect.events(reply, ask))
            response = _json(reply, headers=headers)
            await response.prepare(self._request)
            await response.write_eof()
            return response

    async def count_tokens(self, row: Row) -> web.StreamResponse:
        async with self._bodies.read(self._request, row.key) as body:
            count = await self._harnesses.count_tokens(row, *await self._read(row, body))
        return _json({"input_tokens": count})

    async def models(self, row: Row) -> web.StreamResponse:
        """Any name leads to the rollout's model, as it does in a request."""
        model = (await self._harnesses.cache.settings(row)).model
        card = self._dialect.card(model, row.started_at, self._harnesses.window)
        return _json(card if self._request.match_info else self._dialect.listing(card))

    async def unknown(self, row: Row) -> web.StreamResponse:
        raise NotFoundError(
            "The endpoints are POST /v1/chat/completions, /v1/messages and "
            "/v1/messages/count_tokens, and GET /v1/models."
        )

    async def _prepare(self, row: Row) -> Prepared:
        """On its own, so that the body and the history are freed before the generation."""
        async with self._bodies.read(self._request, row.key) as body:
            return await self._harnesses.prepare(row, *await self._read(row, body))

    async def _read(self, row: Row, body: bytearray) -> tuple[Ask, History]:
        return await histories.read(self._harnesses.cache, row, self._dialect, body)

    def _repeats(self) -> tuple[str, int]:
        """The request's idempotency key, and its count of retries."""
        headers = self._request.headers
        tries = headers.get("x-stainless-retry-count", "")[:6]
        return headers.get("idempotency-key", ""), int(tries) if tries.isdecimal() else 0

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self._stream.prepare(self._request)
                await self._stream.write(self._dialect.KEEP_ALIVE)

    def _stop_pings(self) -> None:
        if self._pings:
            self._pings.cancel()

    async def _end_stream(self, events: bytes) -> web.StreamResponse:
        self._stop_pings()
        await self._stream.prepare(self._request)
        await self._stream.write_eof(events)
        return self._stream

    async def _fail(self, cause: Exception) -> web.StreamResponse:
        error = self._service.metrics.failed(cause)
        status = 413 if isinstance(error, bodies.TooLargeError) else _STATUSES.get(error.code, 400)
        body = self._dialect.error(error, status, self._harnesses.window)
        if self._stream.prepared:
            return await self._end_stream(self._dialect.event(body))
        return _json(body, status)


_Step = Callable[[_Exchange, Row], Awaitable[web.StreamResponse]]


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")
