"""What the benchmarks share: processes, their CPU clocks, and tables."""

import argparse
import ctypes
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from msgspec import json

from benchmarks import workload
from tests.support.environments import CACHE
from tests.support.models import ROOT

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
}


def chosen(description, *parts):
    """From the command line: the parts to run, and whether to run them small."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="a quick run")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    return options.only, options.small


def cpu_clock(pid):
    """User and system time of all threads, in ms. It is exact, where /proc counts in ticks."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(f"No CPU clock for process {pid}")
    return lambda: time.clock_gettime(clock.value) * 1000


@contextmanager
def scratch():
    """Beside the checkout, because a temporary folder may be in memory, where fsync is free."""
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        yield Path(name)


@contextmanager
def launch(module, *arguments, python=sys.executable):
    """A process, once it has said "Serving". It has a `cpu` clock, and that line's `address`."""
    words = [python, "-m", module, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env=ENVIRONMENT, **pipes) as process:
        try:
            line = next((line for line in process.stdout if line.startswith(b"Serving")), None)
            assert line, f"{module} did not start"
            process.address, process.cpu = line.split()[-1].decode(), cpu_clock(process.pid)
            yield process
        finally:
            process.terminate()


def tell(process, message):
    """One line of JSON to a process of ours, and one back."""
    process.stdin.write(json.encode(message) + b"\n")
    process.stdin.flush()
    return json.decode(process.stdout.readline())


class Engine:
    """The handle of benchmarks/engine.py."""

    def __init__(self, url):
        self.url = url

    def script(self, ids, **more):
        urlopen(f"{self.url}/script", json.encode({"ids": ids, **more})).close()

    def log(self):
        return self._get("log")

    def waiting(self):
        return self._get("waiting")

    def _get(self, route):
        with urlopen(f"{self.url}/{route}") as response:
            return json.decode(response.read())


@contextmanager
def instant_engine(model):
    with launch("benchmarks.engine", model.folder) as process:
        engine = Engine(process.address)
        engine.script(workload.reply_ids(model), message=workload.reply_message(model))
        yield engine


def serve(model, engine, store, *more, module="compaction"):
    """`compaction serve`, with default settings."""
    options = ["--model", model.folder, "--engine", engine.url, "--store", store]
    return launch(module, "serve", *options, "--port", 0, "--http-port", 0, *more)


@contextmanager
def service(folder, *more):
    """Yields the workload's model, and a service on an instant engine. Its store is bench.db."""
    model = workload.make_model(folder / "model")
    with instant_engine(model) as engine, serve(model, engine, folder / "bench.db", *more) as ours:
        yield model, ours


def command(*arguments):
    """Runs `compaction`, and returns its CPU in ms."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    words = [sys.executable, "-m", "compaction", *map(str, arguments)]
    ended = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(values):
    if len(values) == 1:
        return figure(values[0])
    return f"{figure(statistics.median(values))} ({figure(min(values))}–{figure(max(values))})"


def ratios(above, below):
    """Round by round, so that each is of two figures that were taken close together."""
    return spread([a / b for a, b in zip(above, below, strict=True)])


def table(title, headings, rows):
    print(f"\n{title}\n")
    for row in [headings, ["---"] * len(headings), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)
