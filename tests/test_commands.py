"""What the commands that read from a service share."""

import pytest

from compaction import Client
from tests.support.commands import command
from tests.support.stack import user
from tests.support.tls import certificate

TOKEN = "a-token-that-is-long-enough"


@pytest.fixture
def tls(tmp_path):
    public, key = certificate(tmp_path)
    return {"tls_certificate": str(public), "tls_key": str(key)}


def test_they_reach_a_service_with_tls_and_a_token_and_name_what_is_missing(
    start, tls, tmp_path, capsys, monkeypatch
):
    address = start(token=TOKEN, **tls).address
    with Client(address, token=TOKEN, tls=tls["tls_certificate"]) as client:
        rollout = client.start_rollout("r")
        rollout.generate([user("Hello.")])
        rollout.finish(1.0)
    commands = {
        ("show", "r"): "Hello.",
        ("verify",): "Passed",
        ("export", tmp_path / "a.jsonl"): "1 rollout",
        ("prune", "r", "--yes"): "Deleted 1 rollout",
    }

    for variable, value in {
        "COMPACTION_TLS": tls["tls_certificate"],
        "COMPACTION_TOKEN": TOKEN,
    }.items():
        for name, *arguments in commands:
            assert variable in command(capsys, name, address)(*arguments, status=2)
        monkeypatch.setenv(variable, value)
    for (name, *arguments), said in commands.items():
        assert said in command(capsys, name, address)(*arguments)
