"""Runs a command in this process against a service, and damages that service's store."""

import sqlite3
from contextlib import closing

from compaction.cli.main import main
from compaction.store import records


def command(capsys, name, address):
    def run(*arguments, status=0):
        found = main([name, *map(str, arguments), "--address", address])
        printed = capsys.readouterr()
        assert found == status, printed
        return printed.err + printed.out

    return run


def execute(store, query, *values):
    with closing(sqlite3.connect(store)) as db, db:
        return db.execute(query, values).fetchall()


def edit_call(store, rollout_id, call_id, edit):
    where = "WHERE call_id = ? AND rollout = (SELECT key FROM rollouts WHERE rollout_id = ?)"
    (stored,) = execute(store, f"SELECT {records.COLUMNS} FROM calls {where}", call_id, rollout_id)
    record = records.from_columns(stored)
    edit(record.call)
    query = f"UPDATE calls SET ({records.COLUMNS}) = (?, ?, ?, ?) {where}"
    execute(store, query, *records.columns(record), call_id, rollout_id)
