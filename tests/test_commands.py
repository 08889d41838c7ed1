"""How the commands, and workers on Ray, reach a service."""

import pickle

import pytest

from compaction import Client
from compaction.cluster import ServiceHandle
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
        ("plan", "--window=999", "--strategy=none"): "Episodes: 1",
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


def test_a_ray_handle_carries_the_drivers_tls_and_token_to_a_worker(start, tls, monkeypatch):
    address = start(token=TOKEN, **tls).address
    with monkeypatch.context() as driver:
        driver.setenv("COMPACTION_TLS", tls["tls_certificate"])
        driver.setenv("COMPACTION_TOKEN", TOKEN)
        sent = pickle.dumps(ServiceHandle(address, retry_seconds=0))
    with pickle.loads(sent).client() as client:
        assert client.start_rollout().generate([user("Hello.")]).content == "Fine."
