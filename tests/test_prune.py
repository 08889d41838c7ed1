"""`compaction prune`."""

import pytest

from tests.support.commands import command, execute
from tests.support.engine import ScriptedEngine
from tests.support.stack import running

EVERYONE = {"old", "new", "other", "open", "g1", "g2", "waits", "plays", "lone", "early", "late"}


@pytest.fixture
def client(models, tmp_path):
    model, store = models("qwen3"), tmp_path / "a.db"
    with ScriptedEngine(model) as engine, running(model, engine, store) as stack:
        groups = {"g1": "g", "g2": "g", "waits": "h", "plays": "h", "early": "j", "late": "j"}
        for name in sorted(EVERYONE):
            group = (groups | {"lone": "i"}).get(name)
            place = {"group_id": group, "group_size": 2} if group else {}
            rollout = stack.client.start_rollout(name, run="b" if name == "other" else "a", **place)
            if name not in ("open", "plays"):
                rollout.finish(1.0)
        aged = "finished_at = finished_at - 7200 WHERE rollout_id NOT IN ('new', 'late')"
        execute(store, f"UPDATE rollouts SET {aged}")
        execute(store, "UPDATE groups SET active_at = active_at - 7200 WHERE group_id = 'g'")
        stack.client.address = stack.address
        yield stack.client


@pytest.fixture
def prune(client, capsys):
    return command(capsys, "prune", client.address)


def gone(client):
    return EVERYONE - {rollout.rollout_id for rollout in client.list_rollouts()}


@pytest.mark.parametrize(
    ("arguments", "going"),
    [
        (["--run", "b"], {"other"}),
        (["--run", "a"], {"old", "new", "g1", "g2", "early", "late"}),
        (["--older-than", "1.5h"], {"old", "other", "g1", "g2"}),
        (["--older-than", "1d"], set()),
        (["old", "new", "open", "waits", "--run", "a", "--older-than", "30m"], {"old"}),
    ],
)
def test_it_shows_what_would_go_and_deletes_that_only_with_yes(client, prune, arguments, going):
    shown = prune(*arguments)
    assert not gone(client)
    # From outside, a group that lacks a member may have closed or not.
    assert ("1 of them stay if" in shown) == ("  lone\n" in shown)
    assert {line[2:] for line in shown.splitlines() if line[:2] == "  "} - {"lone"} == going
    assert f"eleted {len(going)} rollout" in prune(*arguments, "--yes")
    assert gone(client) == going


def test_splitting_a_group_is_warned_of_and_bad_input_deletes_nothing(client, prune):
    assert "1 group would lose some members" in prune("g1")
    assert "Say what to prune" in prune("--yes", status=2)
    assert "no rollout 'nope'" in prune("old", "nope", "--yes", status=2)
    assert "no rollout 'old' in the run 'b'" in prune("old", "--run", "b", "--yes", status=2)
    for age in ("7", "-1d", "", "nand"):
        assert "12h or 7d" in prune(f"--older-than={age}", "--yes", status=2)
    with pytest.raises(SystemExit):
        prune("--run", "", "--older-than", "0s", "--yes")
    assert not gone(client)
