"""What the store costs as it grows, and on each database: `python -m benchmarks.store_size`.

Figures are CPU: the service's, plus on PostgreSQL that of the processes behind its connections.
"""

import argparse
import asyncio
import sqlite3
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from itertools import islice

from benchmarks import workload
from benchmarks.measure import cpu_clock, instant_engine, ratios, scratch, serve, spread, table
from compaction import AsyncClient, Client
from tests.support.postgres import Postgres, connect
from tests.support.stack import user

SIZES, CALLS, GROUP_SIZE, BATCH, AT_ONCE = (10_000, 1_000_000), 10, 8, 48, 4
# Copies of rollout 1, with all of its calls, in groups of their own and in one run.
COPIES = """
    CREATE TEMP TABLE copies AS WITH RECURSIVE ns (n) AS (
        SELECT 0 UNION ALL SELECT n + 1 FROM ns WHERE n + 1 < {count}
    ) SELECT n, 'copy ' || n AS id, CAST('first' AS TEXT) AS run,
        'group ' || (n / 8) AS group_id, position + 1 + n + n / 8 AS at FROM ns, counters;
    INSERT INTO rollouts (rollout_id, run, group_id, group_size, request_hash, started_at,
        active_at, calls, finished_at)
    SELECT id, copies.run, copies.group_id, 8, request_hash, started_at, active_at, calls,
        finished_at FROM copies, rollouts WHERE key = 1;
    CREATE TEMP TABLE made AS SELECT key, copies.* FROM copies JOIN rollouts ON rollout_id = id;
    INSERT INTO settings SELECT key, record FROM made, settings WHERE rollout = 1;
    INSERT INTO outcomes SELECT key, request_hash, record FROM made, outcomes WHERE rollout = 1;
    INSERT INTO heads SELECT key, call_id FROM made, heads WHERE rollout = 1;
    INSERT INTO calls SELECT key, number, call_id, parent, whole, continues, excluded,
        sampled_tokens, nonce, request_hash, added_token_ids, sampled_token_ids, fields, rest
        FROM made CROSS JOIN calls WHERE rollout = 1;
    INSERT INTO log SELECT at, nonce, made.run, key, NULL, NULL, NULL FROM made, log
        WHERE position = 0;
    INSERT INTO log SELECT at + 1, nonce, made.run, NULL, made.group_id, at, NULL FROM made, log
        WHERE position = 0 AND n % 8 = 7;
    INSERT INTO groups SELECT run, group_id, 8, 8, 8, 0, at + 1 FROM made WHERE n % 8 = 7;
    UPDATE counters SET position = (SELECT max(position) FROM log)
"""


class Served:
    def __init__(self, stack, model, engine, store):
        self.store, self.on_postgres = store, "://" in store
        self.process = stack.enter_context(serve(model, engine, store))
        self.client = stack.enter_context(Client(self.process.address))
        self.db = stack.enter_context(
            connect(store) if self.on_postgres else closing(sqlite3.connect(store))
        )
        self.costs = defaultdict(list)

    def grow(self, calls):
        """Under the running service, whose statements were prepared on a nearly empty store."""
        script = COPIES.format(count=calls // CALLS // GROUP_SIZE * GROUP_SIZE)
        (self.db.execute if self.on_postgres else self.db.executescript)(script)

    def _database_cpu(self):
        if not self.on_postgres:
            return 0
        ours = "application_name = 'compaction' AND datname = current_database()"
        found = self.db.execute(f"SELECT pid FROM pg_stat_activity WHERE {ours}")
        return sum(cpu_clock(pid)() for (pid,) in found)

    @contextmanager
    def measuring(self, name, count):
        database, service = self._database_cpu(), self.process.cpu()
        yield
        service, database = self.process.cpu() - service, self._database_cpu() - database
        for part, cost in {
            "service": service,
            "database": database,
            "": service + database,
        }.items():
            self.costs[name, part].append(cost / count)


def play(client, run, count, calls=1, group_size=GROUP_SIZE):
    groups = [{"group_id": f"g{n // group_size}", "group_size": group_size} for n in range(count)]
    rollouts = [client.start_rollout(run=run, **group) for group in groups]
    for rollout in rollouts * calls:
        rollout.generate([user("Go on.")])
    return rollouts


def operate(served):
    """One round, in a new run: the case in which a walk from the start would cost the most."""
    client, run = served.client, f"run at {time.time()}"
    rollouts = play(client, run, 2 * BATCH)
    with served.measuring("Finish", BATCH):
        for rollout in rollouts[:BATCH]:
            rollout.finish(1.0)
    with served.measuring("List traces", BATCH):
        assert len(list(client.list_traces(run))) == BATCH
    with served.measuring("List groups", BATCH):
        assert len(list(client.list_groups(run))) == BATCH // GROUP_SIZE
    with served.measuring("List rollouts", 2 * BATCH):
        assert len(list(client.list_rollouts(run))) == 2 * BATCH
    with closing(client.list_traces(run, follow=True)) as following:
        list(islice(following, BATCH))
        with served.measuring("Finish and follow", BATCH):
            for rollout in rollouts[BATCH:]:
                rollout.finish(1.0)
                assert next(following).rollout_id == rollout.rollout_id
    with served.measuring("Delete", 2 * BATCH):
        assert client.delete_rollouts(run=run) == 2 * BATCH


def by_size(name, stores, rounds):
    for served in stores:
        served.costs.clear()
    for served in stores * rounds:
        operate(served)
    small, large = ({k: v for (k, part), v in s.costs.items() if not part} for s in stores)
    rows = [[k, spread(small[k]), spread(large[k]), ratios(large[k], small[k])] for k in small]
    table(f"{name}: ms for each rollout", ["", *(f"{n:,} calls" for n in SIZES), "Ratio"], rows)


async def episodes(served, results):
    async def episode(client):
        rollout, messages = await client.start_rollout(tools=workload.TOOLS), workload.TASK
        for _ in range(workload.TURNS):
            messages = workload.answer(await rollout.generate(messages), next(results))
        await rollout.finish(1.0)

    async with AsyncClient(served.process.address) as client:
        with served.measuring("call", AT_ONCE * workload.TURNS):
            await asyncio.gather(*(episode(client) for _ in range(AT_ONCE)))


def by_database(model, sqlite, postgres, rounds):
    texts = workload.results(model, (rounds + 1) * AT_ONCE * workload.TURNS)
    for served, results in [(sqlite, iter(texts)), (postgres, iter(texts))] * (rounds + 1):
        asyncio.run(episodes(served, results))
    base = sqlite.costs["call", ""][1:]
    rows = {"SQLite": base}
    for part in ("service", "database", ""):
        rows[f"PostgreSQL: {part or 'both'}"] = postgres.costs["call", part][1:]
    cells = [[name, spread(costs), ratios(costs, base)] for name, costs in rows.items()]
    table("A call, over the episode", ["", "ms", "Ratio to SQLite"], cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["call", "size"])
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(scratch())
        model = workload.make_model(folder / "model")
        engine = stack.enter_context(instant_engine(model))
        # Statistics are gathered below, so that both stale and fresh ones are measured.
        server = stack.enter_context(Postgres(autovacuum="off", max_wal_size="4GB"))

        def start(*stores):
            return [Served(stack, model, engine, str(store)) for store in stores]

        if arguments.only != "size":
            by_database(model, *start(folder / "call.db", server.database()), arguments.rounds)
        if arguments.only == "call":
            return
        engine.script(model.encode("Fine.<|im_end|>"))
        for name, stores in [
            ("SQLite", start(folder / "small.db", folder / "large.db")),
            ("PostgreSQL, never analyzed", start(server.database(), server.database())),
        ]:
            for served, size in zip(stores, SIZES, strict=True):
                play(served.client, "first", 1, CALLS, 1)[0].finish(1.0)
                operate(served)
                served.grow(size)
            by_size(name, stores, arguments.rounds)
        for served in stores:
            served.db.execute("VACUUM ANALYZE")
        by_size("PostgreSQL, analyzed", stores, arguments.rounds)


if __name__ == "__main__":
    main()
