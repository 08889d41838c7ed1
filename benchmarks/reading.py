"""How export's memory grows with a run, and verify's work with an episode."""

import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np

from compaction.verify.invariants import faults
from tests.support.engine import ScriptedEngine
from tests.support.models import Model
from tests.support.stack import running

TRACE_TOKENS, RUNS, CALLS = 32_768, (200, 2000), (500, 5000)
# A child's own resource usage would start at the size of the process that forked it.
PEAK = """
import sys
from compaction.cli.main import main
assert main(sys.argv[1:]) == 0
print(*[line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")])
"""


def export_megabytes(address, path, rollouts):
    arguments = ["export", path, "--address", address, "--limit", str(rollouts), "--overwrite"]
    printed = subprocess.check_output([sys.executable, "-c", PEAK, *arguments], text=True)
    assert f"{rollouts:,} rollouts" in printed
    return int(printed.split()[-1]) / 1024


def verify_milliseconds(client, calls):
    rollout = client.start_rollout()
    for _ in range(calls):
        rollout.generate(token_ids=[100] * 4)
    name = rollout.rollout_id
    stored = [call.proto for call in client.list_calls(name)]
    read, times = (client.get_rollout(name), stored, client.get_traces(name)), []
    for _ in range(5):
        began = time.thread_time()
        assert not faults(*read)
        times.append(time.thread_time() - began)
    return 1000 * min(times)


def show(label, sizes, figures, unit):
    parts = (f"{x:.0f} {unit} at {size:,}" for size, x in zip(sizes, figures, strict=True))
    print(f"{label}: {', '.join(parts)}; last / first {figures[-1] / figures[0]:.2f}", flush=True)


def main():
    with tempfile.TemporaryDirectory(dir=".cache") as name:
        model, random = Model(Path(name, "model"), "qwen3"), np.random.default_rng(0)
        with (
            ScriptedEngine(model, window=2**20) as engine,
            running(model, engine, Path(name, "a.db")) as stack,
        ):
            engine.log = deque(maxlen=1)  # It would hold every prompt.
            for _ in range(max(RUNS)):
                rollout = stack.client.start_rollout()
                rollout.generate(token_ids=random.integers(100, 40_000, TRACE_TOKENS).tolist())
                rollout.finish(1.0)
            for path in (Path(name, "a.parquet"), Path(name, "a.jsonl")):
                peaks = [export_megabytes(stack.address, path, size) for size in RUNS]
                show(f"export to {path.suffix}, peak memory by rollouts", RUNS, peaks, "MiB")
            times = [verify_milliseconds(stack.client, calls) for calls in CALLS]
            show("verify's invariants, CPU by calls in a trace", CALLS, times, "ms")


if __name__ == "__main__":
    main()
