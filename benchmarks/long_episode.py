"""The CPU of a call, and of a resume on a cold server, early and late in a compacted episode."""

import statistics
from itertools import cycle

from benchmarks import workload
from benchmarks.measure import scratch, service
from compaction import Client

STRATEGY = {"trigger": {"every_calls": 4}, "steps": [{"drop_turns": {"keep": 4}}]}
LENGTHS, MEASURED, ROUNDS = (100, 1000, 10_000), 40, 9


def play(rollout, results, calls):
    for _ in range(calls):
        rollout.generate([{"role": "tool", "content": next(results)}])


def cost(cpu, action):
    before = cpu()
    action()
    return cpu() - before


def main():
    with scratch() as folder:
        with service(folder) as (model, process), Client(process.address) as client:
            results, cpu = cycle(workload.results(model, 500)), process.cpu
            rollouts = {n: client.start_rollout(str(n), strategy=STRATEGY) for n in LENGTHS}
            for length, rollout in rollouts.items():
                rollout.generate(workload.TASK)
                play(rollout, results, length - 1)
            calls = [
                [
                    cost(cpu, lambda r=r: play(r, results, MEASURED)) / MEASURED
                    for r in rollouts.values()
                ]
                for _ in range(ROUNDS)
            ]
        # With a cache of one byte, each resume is as cold as the first after a restart.
        (config := folder / "cold.yaml").write_text("limits: {cache_bytes: 1}")
        with (
            service(folder, "--config", config) as (_, process),
            Client(process.address) as client,
        ):
            cpu = process.cpu
            resumes = [
                [
                    cost(cpu, lambda n=n: play(client.resume_rollout(str(n)), results, 1))
                    for n in LENGTHS
                ]
                for _ in range(4 * ROUNDS)
            ]
    for label, rounds in (("a call", calls), ("a resume and its call", resumes)):
        medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
        shown = (f"{ms:.1f} ms after {n} turns" for n, ms in zip(LENGTHS, medians, strict=True))
        print(f"{label}: {', '.join(shown)}; last / first {medians[-1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
