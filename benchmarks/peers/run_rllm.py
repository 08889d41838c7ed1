"""rllm-model-gateway. It is a proxy: the engine applies the template, tokenizes and parses.

Its tuning: the memory store, uvloop, httptools, no access log, and no garbage collection.
"""

import gc
import socket
import sys

import orjson
import uvicorn
from fastapi import Response
from rllm_model_gateway.models import GatewayConfig
from rllm_model_gateway.server import create_app


def add_session_routes(app):
    @app.post("/finish/{name}")
    async def finish_session(name: str):
        """What its own route for traces sends, but encoded faster. This is not measured."""
        records = await app.state.store.get_session_traces(name)
        await app.state.sessions.delete_session(name)
        return Response(orjson.dumps(records))


def main(engine_url):
    # With sync_traces, a call's CPU is spent by the time of its reply.
    config = GatewayConfig(workers=[{"url": engine_url}], store_worker="memory", sync_traces=True)
    add_session_routes(app := create_app(config))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    listener = socket.create_server(("127.0.0.1", 0))
    gc.disable()
    print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    server.run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
