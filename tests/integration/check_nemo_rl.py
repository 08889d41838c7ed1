"""The recipe in a NeMo-RL checkout. It is not on PyPI, so this runs only when it is named.

NEMO_RL is the checkout, and NEMO_RL_PYTHON a Python that can import it.
"""

import json
import os

import numpy as np
import pytest

from tests.integration.test_nemo_rl import worker
from tests.support.engine import ScriptedEngine
from tests.support.forcing import TOLERANCE
from tests.support.images import SMOL_VLM, WHOLE
from tests.support.models import SMOL, Model
from tests.support.trainers import outcome, overrides, recipe

pytestmark = pytest.mark.timeout(1800)
SMALL = [
    "grpo.num_prompts_per_step=1",
    "grpo.num_generations_per_prompt=2",
    "grpo.max_num_steps=1",
    "policy.generation.temperature=0.7",
    "policy.train_micro_batch_size=1",
    "policy.logprob_batch_size=1",
    "policy.make_sequence_length_divisible_by=8",
]
MEAN = ["grpo.use_leave_one_out_baseline=false", "grpo.normalize_rewards=false"]
WRONG = [
    "grpo.adv_estimator.name=gdpo",
    "grpo.use_dynamic_sampling=true",
    "grpo.reward_scaling.enabled=true",
    "grpo.advantage_clip_high=0",
    "loss_fn.token_level_loss=false",
    "loss_fn.sequence_level_importance_ratios=true",
    "policy.generation.vllm_cfg.expose_http_server=false",
]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    python, checkout = os.environ["NEMO_RL_PYTHON"], os.environ["NEMO_RL"]
    folder, base = tmp_path_factory.mktemp("nemo"), [*overrides("nemo-rl.md"), *SMALL]
    (folder / "compacted.py").write_text(*recipe("nemo-rl.md", "python"))
    with (
        worker(folder, model=SMOL) as text,
        worker(
            folder, model=SMOL_VLM, mm_processor_kwargs=WHOLE, limit_mm_per_prompt={"image": 2}
        ) as seeing,
        ScriptedEngine(Model(folder / "model", "qwen3"), experts=(3, 2)) as routed,
    ):
        agent, replay = {"model": SMOL}, [*base, "++policy.router_replay.enabled=true"]
        vision = {"model": SMOL_VLM, "image_options": WHOLE}
        cases = {
            "text": {"url": text, "overrides": base + MEAN, "agent": agent},
            "images": {"url": seeing, "overrides": base + MEAN, "agent": vision},
            "routed": {"url": routed.url, "overrides": replay, "agent": agent},
        }
        asked = json.dumps({"cases": cases, "wrong": [[*base, wrong] for wrong in WRONG]})
        return outcome(python, "nemo_rl_job.py", folder, asked, path=[checkout, folder])


@pytest.mark.parametrize(("case", "size"), [("text", 0.5), ("images", 0.5), ("routed", 1)])
def test_its_estimator_counts_rollouts_and_its_loss_weighs_every_token_alike(steps, case, size):
    """The routed case keeps the default baseline, which leaves one out."""
    mask = np.array(steps[case]["token_mask"])
    advantages = mask * np.array([size, size, size, -size, 0, 0])[:, None]
    assert mask.any(1).tolist() == [True] * 4 + [False] * 2
    assert steps[case]["advantages"] == advantages.tolist()
    np.testing.assert_allclose(steps[case]["gradient"], -advantages / mask.sum(), atol=1e-7)
    assert steps[case]["saved_steps"] == 1


@pytest.mark.parametrize("case", ["text", "images"])
def test_each_micro_batch_gives_the_logprobs_that_were_sampled(steps, case):
    step = {name: np.array(value) for name, value in steps[case].items()}
    error = np.abs((step["prev_logprobs"] - step["generation_logprobs"]) * step["token_mask"]).max()
    print(f"Largest logprob error: {error:.1e}")
    assert error < TOLERANCE


def test_routes_are_as_it_would_align_them_itself(steps):
    assert steps["routed"]["routes"] == steps["routed"]["own_routes"]


def test_settings_that_would_train_wrongly_are_refused_by_name(steps):
    for wrong, refusal in zip(WRONG, steps["refusals"], strict=True):
        assert wrong.partition("=")[0].rpartition(".")[2] in refusal
        assert ";" not in refusal
