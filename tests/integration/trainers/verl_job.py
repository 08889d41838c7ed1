"""One step of verl's v1 trainer, from its prompts to its advantages, with no model workers."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import get_router_handle

from compaction import SettingsMismatchError
from compaction.training.verl import check_config

FIELDS = ["input_ids", "response_mask", "rollout_log_probs", "advantages", "routed_experts"]


def configure(overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    config.transfer_queue.enable = True
    OmegaConf.resolve(config)
    return config


def refusal(overrides):
    try:
        check_config(configure(overrides))
    except SettingsMismatchError as error:
        return str(error)


def step(config, address):
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
    trainer.global_steps = 4
    client = LLMServerClient(config, get_router_handle({address: None}))
    trainer.agent_loop_manager = AgentLoopManagerTQ.create(config=config, llm_client=client)
    prompt = np.empty(1, object)
    prompt[0] = [{"role": "user", "content": "Name a fruit."}]
    row = {"raw_prompt": prompt, "uid": np.array(["task"], object), "index": torch.tensor([0])}
    prompts = tensordict_utils.get_tensordict(row)
    tensordict_utils.assign_non_tensor_data(prompts, "global_steps", trainer.global_steps)
    trainer._submit_batch_to_rollout(prompts)
    batch, _ = trainer.replay_buffer.sample(trainer.global_steps, "train", 1)
    batch = upsample_batch_to_divisible_size(batch, 6, eos_token_id=2)
    tags = dict(zip(batch.keys, batch.tags, strict=True))
    batch = trainer._compute_advantage(batch, {})
    data = tq.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=FIELDS)
    return {
        key: tags[key] | {name: data[name][row].tolist() for name in FIELDS}
        for row, key in enumerate(batch.keys)
    }


if __name__ == "__main__":
    asked = SimpleNamespace(**json.loads(sys.argv[1]))
    config = configure([*asked.overrides, f"actor_rollout_ref.model.path={os.environ['MODEL']}"])
    ray.init("local", num_cpus=8, include_dashboard=False, object_store_memory=2**27)
    tq.init(config.transfer_queue)
    found = {
        "rows": step(config, asked.address),
        "refusals": [refusal([*asked.overrides, wrong]) for wrong in asked.wrong],
    }
    Path("outcome.json").write_text(json.dumps(found))
    ray.shutdown()
