"""Real servers for tests, in a thread or as a process, and the messages sent to them."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.request import urlopen

import grpc
from prometheus_client.parser import text_string_to_metric_families

from compaction import Client
from compaction import v1 as pb
from compaction.embedded import serving_in_thread
from compaction.v1.service_pb2_grpc import CompactionServiceStub
from tests.support.engine import ScriptedEngine
from tests.support.models import Model

# Above Ray's, and below those that Linux gives to whoever asks for any port.
_PORTS, _claims = iter(range(20_000, 2**15)), []


def tool(name, **properties):
    schemas = {key: {"type": kind, "description": key} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(schemas)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters},
    }


TOOLS = [tool("read", path="string", lines="integer"), tool("weather", zip="string")]


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def result(content, call=None):
    return {"role": "tool", "content": content} | ({"tool_call_id": call["id"]} if call else {})


@dataclass
class Stack:
    model: Model
    engine: ScriptedEngine
    address: str
    client: Client
    stub: CompactionServiceStub

    def traces(self, rollout):
        return [t for t in self.client.list_traces() if t.rollout_id == rollout.rollout_id]

    def shown(self, trace):
        """The trace as text, with its trained tokens in brackets."""
        text, start = "", 0
        mask = [*trace.loss_mask, None]
        for end in range(1, len(mask)):
            if mask[end] != mask[start]:
                piece = self.model.decode(trace.token_ids[start:end])
                text, start = text + (f"[{piece}]" if mask[start] else piece), end
        return text


@contextmanager
def running(model, engine, store, **settings):
    fields = {"model": str(model.folder), "engines": [engine.url], "store": str(store), "port": 0}
    fields["drain_seconds"] = 0
    with (
        serving_in_thread(pb.ServerConfig(**fields | settings)) as address,
        Client(address, retry_seconds=0) as client,
        grpc.insecure_channel(address) as channel,
    ):
        yield Stack(model, engine, address, client, CompactionServiceStub(channel))


@contextmanager
def serve_process(*arguments, env=None, python=sys.executable):
    """`compaction serve`, once it takes requests. The process has an `address`."""
    command = [python, "-m", "compaction", "serve", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving"), "the server did not start"
            process.address = line.split()[-1]
            yield process
        finally:
            process.terminate()


def free_port():
    """One that stays free until it is used, and while its server restarts.

    Its UDP twin is held for as long as this process lives, which keeps other test processes off it.
    """
    _claims.append(claim := socket.socket(type=socket.SOCK_DGRAM))
    for port in _PORTS:
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            claim.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is free.")


def scrape(port):
    with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        " ".join([sample.name.removeprefix("compaction_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value
