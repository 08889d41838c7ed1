"""Each query finds its rows by an index that leads straight to them, on both databases."""

import json
import re
import sqlite3
from collections import defaultdict

import pytest

from tests.support.agents import OpenAIAgent
from tests.support.engine import ScriptedEngine
from tests.support.postgres import Postgres, connect
from tests.support.stack import running, user


def rollouts(count, calls):
    return f"""
        INSERT INTO rollouts (rollout_id, run, group_id, group_size, request_hash, started_at,
            active_at) SELECT n, 'old', n / 8, 0, '', 0, 9e9 FROM generate_series(1, {count}) n;
        INSERT INTO calls SELECT key, n, n, n - 1, (n = 1)::int, (n > 1)::int, 0, 1, 0, '', '', '',
            '', '' FROM rollouts, generate_series(1, {calls}) n
    """


HISTORIES = {
    "never analysed": [],
    "analysed when empty": ["ANALYZE"],
    "analysed when tiny": [rollouts(1, 2), "ANALYZE"],
    "one-call rollouts": [rollouts(20_000, 1), "ANALYZE"],
    "long rollouts": [rollouts(3, 3000), "ANALYZE"],
    "pruned": [rollouts(3, 3000), "DELETE FROM rollouts", "ANALYZE"],
}
ONE_ROW = {"counters", "service", "store_format"}
KEYS = "key|rollout_id|rollout|number|call_id|parent|digest"


@pytest.fixture
def engine(models):
    with ScriptedEngine(models("qwen3")) as engine:
        yield engine


def make_requests(engine, store):
    with running(engine.model, engine, store, http_port=0, limits={"cache_bytes": 1}) as stack:
        client = stack.client
        rollout, other = (
            client.start_rollout(n, run="r", group_id="g", group_size=2) for n in "ab"
        )
        first, agent = rollout.generate([user("U")]), OpenAIAgent(other, False)
        for _ in range(3):
            rollout.generate([user("U")])
            agent.tell("More.")
            agent.step()
        rollout.branch(first).generate([user("V")])
        client.resume_rollout("a").finish()
        other.finish()
        assert client.get_call("a", "c2")
        assert len(list(client.list_calls("a"))) == 5
        for run in ("r", None):
            for listing in (client.list_traces, client.list_groups, client.list_rollouts):
                assert next(listing(run))
        assert client.delete_rollouts(run="r", rollout_ids=["a"]) == 1
        assert client.delete_rollouts(run="r") == 1


def scans(plan):
    if "Scan" in plan["Node Type"] and plan.get("Relation Name", "service") not in ONE_ROW:
        yield plan
    for part in plan.get("Plans", []):
        yield from scans(part)


def test_postgres_uses_the_same_indexes_whatever_its_statistics(engine):
    explain = {"log_min_duration": 0, "log_format": "json", "log_nested_statements": "on"}
    settings = {f"auto_explain.{name}": value for name, value in explain.items()}
    indexes = defaultdict(set)
    with Postgres(autovacuum="off", fsync="off", **settings) as server:
        for name, history in HISTORIES.items():
            for mode in ("force_generic_plan", "force_custom_plan"):
                with (
                    running(engine.model, engine, store := server.database()),
                    connect(store) as db,
                ):
                    for step in history:
                        db.execute(step)
                    alter = f"ALTER DATABASE {db.info.dbname} SET"
                    db.execute(f"{alter} plan_cache_mode = {mode}")
                    db.execute(f"{alter} session_preload_libraries = auto_explain")
                start = len(server.log())
                make_requests(engine, store)
                for text in re.findall(r"plan:\n\t(\{.*?\n\t\})", server.log()[start:], re.S):
                    query, plan = map(json.loads(text).get, ("Query Text", "Plan"))
                    if not re.search(r"FROM pg_", query):
                        found = list(scans(plan))
                        indexes[query].add(frozenset(scan["Index Name"] for scan in found))
                        for scan in found:
                            sought = re.search(rf"\(({KEYS}) = ", scan.get("Filter", ""))
                            assert not sought, (name, mode, query, scan)
                            assert "Index Cond" in scan or query.endswith("LIMIT 1"), (name, query)
    assert len(indexes) > 40
    assert {query: used for query, used in indexes.items() if len(used) > 1} == {}


def test_sqlite_looks_calls_up_by_whole_keys(engine, tmp_path, monkeypatch):
    def traced(*arguments, **options):
        connection = untraced(*arguments, **options)
        connection.set_trace_callback(queries.add)
        return connection

    queries, untraced = set(), sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", traced)
    make_requests(engine, store := tmp_path / "store.db")
    db, steps = untraced(store), []
    for query in filter(re.compile(r"\s*(SELECT|WITH|UPDATE|DELETE)").match, queries):
        plan = db.execute(f"EXPLAIN QUERY PLAN {query}".replace(" Inf", " 9e999"))
        steps += [(step, query) for *_, step in plan]
    db.close()
    assert len(steps) > 100
    for step, query in steps:
        assert not re.match(r"SCAN (calls|rollouts|log)$", step) or query.endswith("LIMIT 1"), query
        if re.match(r"SEARCH calls .*\([^ ]*\)$", step):
            assert re.search(r"WHERE rollout = \d+ ORDER BY number$|^DELETE FROM rollouts", query)
