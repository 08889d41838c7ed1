"""The recipe in molt's own engine, router, runner and advantages, on a real vLLM."""

import json

import numpy as np
import pytest

from tests.integration.test_real_vllm import ENVIRONMENT
from tests.support.engine import ScriptedEngine, routing
from tests.support.environments import environment
from tests.support.forcing import TOLERANCE, worst_error
from tests.support.images import SMOL_VLM, WHOLE, SeeingEngine, VisionModel
from tests.support.models import SMOL, Model
from tests.support.trainers import SERVER, outcome, recipe, vllm_packages

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    # molt's requirements name GPU builds. The CPU vLLM's environment has the rest that we need.
    packages = ["ray==2.59.0", "vllm-router==0.1.17", *SERVER]
    python = (
        environment("molt", packages, ["--no-deps", "molt-rl==0.2.1", "torchdata==0.11.0"])
        / "python"
    )
    folder = tmp_path_factory.mktemp("molt")
    (source,) = recipe("molt.md", "python")
    (folder / "my_agent.py").write_text(source)
    routed = "AgentRunner.agent = my_task.make_agent(routed_experts=True)"
    (folder / "moe.py").write_text(source + routed)
    (folder / "seeing.py").write_text(source + "AgentRunner.agent = my_task.seeing")
    models = {"MODEL": SMOL, "VISION": json.dumps({"model": SMOL_VLM, "image_options": WHOLE})}
    options = {"env": ENVIRONMENT | models, "path": [vllm_packages()]}
    with (
        ScriptedEngine(Model(folder / "model", "qwen3"), experts=(3, 2)) as moe,
        SeeingEngine(VisionModel()) as seeing,
    ):
        return outcome(python, "molt_job.py", folder, moe.url, seeing.url, SMOL_VLM, **options)


@pytest.mark.parametrize(
    ("estimator", "won", "lost"),
    [
        ("dr_grpo", 0.5, -0.5),
        ("reinforce_baseline", 0.5, -0.5),
        ("grpo", 0.7071, -0.7071),
        ("rloo", 1, -1),
        # It counts traces, which is why the recipe rules it out.
        ("flash_reinforce", 0.25, -0.75),
    ],
)
def test_the_group_estimators_count_rollouts(step, estimator, won, lost):
    found = [np.unique(np.extract(r["action_mask"], r["advantages"])) for r in step[estimator]]
    assert sorted(np.concatenate(found)) == pytest.approx([lost, won, won, won], abs=1e-3)


def test_logprobs_are_the_models_at_the_trainers_temperature(step):
    for row in step["dr_grpo"]:
        # molt has dropped the first position of these two.
        mask, logprobs = [0, *row["action_mask"]], np.array([0, *row["rollout_log_probs"]])
        error = worst_error(row["sequences"], mask, logprobs, lambda scores: scores / 0.7)
        print(f"Largest logprob error: {error:.1e}")
        assert error < TOLERANCE


def test_what_molt_would_cut_or_lose_is_refused(step):
    causes = [
        "would cut it",
        "top-k logprobs",
        "2 images, and 1 reached",
        "1 images, and 0 reached",
    ]
    for cause, refusal in zip(causes, step["refusals"], strict=True):
        assert cause in refusal


def test_each_row_has_the_pixels_of_its_own_images(step):
    assert sorted(step["images"]) == [[["red"], 64]] * 3 + [[["red", "blue"], 128]]


def test_routed_experts_lie_at_their_tokens(step):
    assert len(step["routed"]) == 4
    for row in step["routed"]:
        experts = np.transpose(row["routed_experts"], (2, 0, 1))
        assert experts[:-1].tolist() == routing(row["sequences"][:-1], 3, 2).tolist()
        assert (experts[-1] == -1).all()
