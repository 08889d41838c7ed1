"""The recipe in verl's own workers, queue and trainer. Its vLLM servers need a GPU."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoConfig

from tests.support.engine import ScriptedEngine, routing
from tests.support.environments import environment
from tests.support.models import SMOL, Model
from tests.support.qwen_vl import torchvision, vision_model
from tests.support.trainers import SERVER, outcome, overrides, recipe

pytestmark = pytest.mark.timeout(1200)

# verl's rollout code imports the last three, and declares them only in extras for GPUs.
PACKAGES = ["torch==2.13.0", "verl==0.9.1", "TransferQueue==0.1.10", "fastapi", "uvicorn"]
SMALL = [
    "actor_rollout_ref.rollout.n=2",
    "actor_rollout_ref.rollout.temperature=0.5",
    "actor_rollout_ref.rollout.agent.num_workers=1",
    "actor_rollout_ref.rollout.enable_rollout_routing_replay=True",
    "algorithm.norm_adv_by_std_in_grpo=False",
    "data.train_batch_size=1",
    # No actor recomputes the logprobs.
    "algorithm.rollout_correction.bypass_mode=True",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]
WRONG = [
    "trainer.use_v1=False",
    "trainer.v1.trainer_mode=colocate_async",
    "algorithm.adv_estimator=rloo",
    "algorithm.use_kl_in_reward=True",
    "distillation.enabled=True",
    "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean",
    "actor_rollout_ref.rollout.name=sglang",
    "actor_rollout_ref.model.lora.rank=8",
]


# A screen is then 2 by 2 tokens, and not 4 by 4.
SHRUNK = {"size": {"shortest_edge": 56 * 56, "longest_edge": 56 * 56}}


class QwenEngine(ScriptedEngine):
    async def _sample(self, say, prompt, settings, body):
        pad = self.model.id("<|image_pad|>")
        prompt = [one for token in prompt for one in [token] * (4 if token == pad else 1)]
        say = replace(say, spoil=lambda reply: reply.update(prompt_token_ids=prompt))
        return await super()._sample(say, prompt, settings, body)


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    python = environment("verl", [*PACKAGES, *SERVER]) / "python"
    libraries = torchvision()
    folder = tmp_path_factory.mktemp("verl")
    model, vision = Model(folder / "model", "qwen3"), vision_model(folder / "vision")
    AutoConfig.from_pretrained(SMOL).save_pretrained(model.folder)
    (loops,) = recipe("verl.md", "yaml")
    (folder / "agent_loops.yaml").write_text(loops)
    (folder / "seeing.yaml").write_text(loops.replace("my_task:agent", "my_task:seeing"))
    base = [*overrides("verl.md"), *SMALL]
    seeing = [
        f"actor_rollout_ref.model.path={vision.folder}",
        "actor_rollout_ref.rollout.agent.agent_loop_config_path=seeing.yaml",
        "actor_rollout_ref.rollout.enable_rollout_routing_replay=False",
    ]
    env = os.environ | {
        "MODEL": str(model.folder),
        "VISION": json.dumps({"model": str(vision.folder), "image_options": SHRUNK}),
        "LD_LIBRARY_PATH": str(libraries),
    }
    with ScriptedEngine(model, experts=(3, 2)) as engine, QwenEngine(vision) as qwen:
        asked = {"overrides": base, "address": f"127.0.0.1:{engine.port}", "wrong": WRONG}
        asked |= {"seeing": base + seeing, "seeing_address": f"127.0.0.1:{qwen.port}"}
        path = [libraries / "python3.11/site-packages"]
        found = outcome(python, "verl_job.py", folder, json.dumps(asked), env=env, path=path)
    return found | {"log": engine.log, "image_pad": vision.id("<|image_pad|>")}


def real(step):
    return [row for _, row in sorted(step["rows"].items()) if not row.get("is_padding")]


def test_the_baseline_counts_rollouts(step):
    assert len(step["rows"]) == 6
    found = [set(np.extract(row["response_mask"], row["advantages"])) for row in real(step)]
    assert sorted(found, key=max) == [{-0.5}, {0.5}, {0.5}, {0.5}]


def test_rows_train_each_sampled_token_once_under_its_own_prompt(step):
    trained = []
    for row in real(step):
        start = row["prompt_len"]
        for at in np.flatnonzero(row["response_mask"]):
            trained.append((row["input_ids"][: start + at + 1], row["rollout_log_probs"][at]))
    sampled = [
        (call.prompt + call.ids[: at + 1], logprob)
        for call in step["log"]
        for at, logprob in enumerate(call.logprobs)
    ]
    assert sorted(trained) == sorted(sampled)
    settings = {(call.settings["temperature"], call.settings["max_tokens"]) for call in step["log"]}
    assert settings == {(0.5, 8)}
    assert {(row["min_global_steps"], row["max_global_steps"]) for row in real(step)} == {(3, 3)}


def test_routed_experts_lie_at_their_tokens(step):
    for row in real(step):
        assert np.shape(row["routed_experts"]) == (len(row["input_ids"]), 3, 2)
        assert row["routed_experts"][:-1] == routing(row["input_ids"][:-1], 3, 2).tolist()


def test_each_row_has_its_own_images_at_the_size_that_was_sampled(step):
    assert sorted(row["colours"] for row in step["images"]) == [["red"]] * 3 + [["red", "blue"]]
    for row in step["images"]:
        assert row["grids"] == [[1, 4, 4]] * len(row["colours"])
        places = np.flatnonzero(np.equal(row["input_ids"], step["image_pad"])).reshape(-1, 4)
        assert len(places) == len(row["colours"])
        for place in places:
            square = np.array(row["position_ids"])[2:, place]
            assert (square - square.min()).tolist() == [[0, 0, 1, 1], [0, 1, 0, 1]]


def test_settings_that_would_train_wrongly_are_refused_by_name(step):
    for wrong, refusal in zip(WRONG, step["refusals"], strict=True):
        assert wrong.rpartition(".")[0] in refusal
        assert ";" not in refusal
