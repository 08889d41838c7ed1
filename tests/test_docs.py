"""The docs' examples run as they are written, and their tables agree with the code.

Examples that need real weights, Ray or a trainer are run by the integration tests.
"""

import os
import re
import shlex
import sys

import pytest

from compaction import HistoryFlagError
from compaction import v1 as pb
from compaction.cli.main import main
from tests.support.docs import blocks, run
from tests.support.models import ROOT
from tests.support.stack import user

ADDRESS = "127.0.0.1:50051"


@pytest.fixture
def recorded(start, tmp_path, monkeypatch):
    """A server with the rollouts r1 and r2, in one group of the run exp."""
    monkeypatch.chdir(tmp_path)
    stack = start()
    for reward in (1, 2):
        rollout = stack.client.start_rollout(f"r{reward}", run="exp", group_id="g", group_size=2)
        rollout.generate([user("U")])
        rollout.finish(reward=reward)
    return stack


def test_the_readme(start, capsys):
    (code,) = blocks("../README.md")
    run(code, {ADDRESS: start("smollm2").address})
    printed = capsys.readouterr().out
    assert re.findall(r"^1\.0 (None|Boundary)", printed, re.M) == ["None", "Boundary"]


def test_training_and_diagnosing(recorded):
    replacing = {"Client()": f"Client({recorded.address!r})", "follow=True": "follow=False"}
    names = run(*blocks("training.md"), replacing)
    batch = names["batch"]
    assert sorted({*batch.advantages[batch.loss_mask == 1]}) == [-0.5, 0.5]
    rows = [trace.logprobs for trace in batch.traces]
    given = {"group": names["group"], "batch": batch, "rows": rows, "logprobs": batch.logprobs}
    assert run(*blocks("verify.md"), **given)["found"].max_error == 0


def test_showing_exporting_and_pruning(recorded, tmp_path):
    import datasets

    for line in "".join([blocks("show.md", "sh")[0], *blocks("export.md", "sh")]).splitlines():
        assert main([*shlex.split(line, comments=True)[1:], "--address", recorded.address]) == 0
    assert list(recorded.client.list_rollouts()) == []
    assert (tmp_path / "r1.html").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        assert list(run(*blocks("export.md"))["traces"]["reward"]) == [1, 2]


def test_a_harness_with_only_its_environment(served, tmp_path, monkeypatch):
    ask = f"openai.OpenAI().chat.completions.create(model='m', messages={[user('Hi.')]})"
    (harness := tmp_path / "my-harness").write_text(f"#!{sys.executable}\nimport openai\n{ask}")
    harness.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), os.pathsep)
    rollout = run(*blocks("harnesses.md"), {ADDRESS: served.address})["rollout"]
    assert [len(trace.spans) for trace in served.traces(rollout)] == [1]


def test_migrating_and_checking_recipes(qwen, tmp_path, monkeypatch):
    rollout = run(*blocks("migration.md"), client=qwen.client)["rollout"]
    assert qwen.client.get_rollout(rollout.rollout_id).settings.strategy.trigger.user_message
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/grpo.yaml").write_text("truncate_history_thinking: true")
    (tmp_path / "launch.sh").write_text("python train.py")
    with pytest.raises(HistoryFlagError):
        run(*blocks("check.md"))


@pytest.mark.parametrize(
    ("page", "kind"), [("serving", pb.ServerConfig), ("operations", pb.Limits)]
)
def test_every_setting_is_documented(page, kind):
    text = (ROOT / f"docs/{page}.md").read_text()
    names = [name.removesuffix("_json") for name in kind.DESCRIPTOR.fields_by_name]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`(\w+/\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert {(ROOT / "compaction" / name).exists() for name in names} == {True}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]
                assert anchor in anchors, (page.name, path, anchor)
