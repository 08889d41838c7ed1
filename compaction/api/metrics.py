"""The door for Prometheus. It shows only counts, so it asks for no token."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from compaction.service.service import Service


def application(service: Service) -> web.Application:
    async def show(_: web.Request) -> web.Response:
        body = generate_latest((await service.measure()).registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def alive(_: web.Request) -> web.Response:
        """For probes that cannot ask gRPC's health service through TLS."""
        return web.Response(text="OK")

    app = web.Application()
    app.router.add_get("/health", alive)
    app.router.add_get("/metrics", show)
    return app
