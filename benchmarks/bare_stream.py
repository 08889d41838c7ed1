"""A gRPC server that answers any request with a pickled list of messages, from memory."""

import pickle
import sys
from pathlib import Path

import grpc
import uvloop


class Handler(grpc.GenericRpcHandler):
    def __init__(self, messages):
        self._messages = messages

    def service(self, _):
        return grpc.unary_stream_rpc_method_handler(self._stream)

    async def _stream(self, *_):
        for message in self._messages:
            yield message


async def main(file):
    server = grpc.aio.server(handlers=[Handler(pickle.loads(Path(file).read_bytes()))])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"Serving on 127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
