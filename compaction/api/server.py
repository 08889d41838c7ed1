"""Runs the service behind its doors: gRPC with health checking and reflection, and HTTP."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from compaction import v1 as pb
from compaction.api import http, metrics
from compaction.api.access import Access
from compaction.api.grpc import SERVICE, handlers
from compaction.service.service import Service
from compaction.service.startup import open_service

logger = logging.getLogger(__name__)
_http_logger = logging.getLogger(f"{__name__}.http")

# With the grace, this fits the 30 s that Kubernetes gives a pod by default.
_DRAIN_SECONDS, _GRACE_SECONDS = 25, 2
_BACKLOG = 4096
_OPTIONS = {
    # By default a second server on the port would silently take half of the connections.
    "grpc.so_reuseport": 0,
    # A generation can be silent for hours. Pings keep proxies from cutting it, and find dead peers.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    # Past 1,000 requests that Python has not picked up yet, or 30 s, gRPC starts to cancel them.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
    "grpc.server_max_unrequested_time_in_server": 600,
}


def _without_quotes(record: logging.LogRecord) -> bool:
    """aiohttp's error for bad HTTP quotes the line, which may hold a key or a prompt."""
    if record.exc_info and (kind := record.exc_info[0]):
        record.msg, record.exc_info = f"{record.msg}: {kind.__name__}", None
    return True


_http_logger.addFilter(_without_quotes)


@asynccontextmanager
async def serving(config: pb.ServerConfig, module: Any = None) -> AsyncIterator[str]:
    """Yields the gRPC address once it takes requests, and drains on the way out."""
    access = Access(config)
    async with open_service(config, module) as service, AsyncExitStack() as stack:
        doors = await _open_http(config, service, access, stack)
        server, checker = _grpc_server(service, access)
        address = access.listen(server, config.port if config.HasField("port") else 50051)
        await server.start()
        try:
            await checker.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
            yield address
        finally:
            seconds = config.drain_seconds if config.HasField("drain_seconds") else _DRAIN_SECONDS
            await checker.enter_graceful_shutdown()
            # This takes no new request, and tells clients to connect again, perhaps elsewhere.
            # gRPC can queue one that comes at this instant just after it has emptied the queue,
            # which it empties again only when a connection closes. Python never sees that request.
            closing = asyncio.create_task(server.stop(seconds + _GRACE_SECONDS))
            for door in doors:
                await door.stop()
            await service.drain(seconds)
            await service.stop()
            await asyncio.gather(server.stop(_GRACE_SECONDS), closing)


def _grpc_server(service: Service, access: Access) -> tuple[grpc.aio.Server, Any]:
    size = {"grpc.max_receive_message_length": service.limits.values.message_bytes}
    options = list((_OPTIONS | size).items())
    server = grpc.aio.server(options=options, interceptors=access.interceptors())
    server.add_generic_rpc_handlers([handlers(service)])
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server, checker


async def _open_http(
    config: pb.ServerConfig, service: Service, access: Access, stack: AsyncExitStack
) -> list[web.TCPSite]:
    async def listen(app: web.Application, port: int, tls: ssl.SSLContext | None) -> web.TCPSite:
        # A handler is cancelled when its client hangs up: that is how a lost reply is noticed.
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=_http_logger,
            shutdown_timeout=_GRACE_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = web.TCPSite(runner, access.host, port, ssl_context=tls, backlog=_BACKLOG)
        try:
            await site.start()
        except OSError:
            raise access.cannot_listen(port) from None
        return site

    if config.HasField("metrics_port"):
        site = await listen(metrics.application(service), config.metrics_port, None)
        logger.info("Metrics: %s/metrics", site.name)
    if not config.HasField("http_port"):
        return []
    site = await listen(http.application(service), config.http_port, access.tls)
    service.http = pb.HttpAccess(url=config.http_url.rstrip("/"), port=site.port)
    logger.info("OpenAI and Anthropic endpoints: %s", site.name)
    return [site]
