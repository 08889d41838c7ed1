"""The HTTP door for unmodified agents."""

from aiohttp import web

from compaction.service.service import Service


def application(service: Service) -> web.Application:
    return web.Application(client_max_size=service.limits.values.message_bytes)
