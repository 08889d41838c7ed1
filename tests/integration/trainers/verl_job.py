"""One step of verl's v1 trainer, from its prompts to its advantages, with no model workers."""

import io
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import my_task
import numpy as np
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from PIL import Image
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import get_router_handle

from compaction import SettingsMismatchError
from compaction.training.verl import check_config

FIELDS = ["input_ids", "response_mask", "rollout_log_probs", "advantages", "routed_experts"]
SHOWN = ["input_ids", "position_ids", "multi_modal_inputs"]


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


def sample(config, address, content, uid):
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
    trainer.global_steps = 4
    client = LLMServerClient(config, get_router_handle({address: None}))
    trainer.agent_loop_manager = AgentLoopManagerTQ.create(config=config, llm_client=client)
    prompt = np.empty(1, object)
    prompt[0] = [{"role": "user", "content": content}]
    row = {"raw_prompt": prompt, "uid": np.array([uid], object), "index": torch.tensor([0])}
    prompts = tensordict_utils.get_tensordict(row)
    tensordict_utils.assign_non_tensor_data(prompts, "global_steps", trainer.global_steps)
    trainer._submit_batch_to_rollout(prompts)
    batch, _ = trainer.replay_buffer.sample(trainer.global_steps, "train", 1)
    return trainer, batch


def step(config, address):
    trainer, batch = sample(config, address, "Name a fruit.", "text")
    batch = upsample_batch_to_divisible_size(batch, 6, eos_token_id=2)
    tags = dict(zip(batch.keys, batch.tags, strict=True))
    batch = trainer._compute_advantage(batch, {})
    data = tq.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=FIELDS)
    tq.kv_clear(keys=batch.keys, partition_id="train")
    return {
        key: tags[key] | {name: data[name][row].tolist() for name in FIELDS}
        for row, key in enumerate(batch.keys)
    }


def image_rows(config, address):
    """The task's image is a Pillow image, as verl's dataset gives it."""
    red = {"type": "image", "image": Image.open(io.BytesIO(my_task.screen("red"))).convert("RGB")}
    _, batch = sample(config, address, [red, {"type": "text", "text": "What is this?"}], "images")
    data = tq.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=SHOWN)
    return [
        {
            "input_ids": data["input_ids"][row].tolist(),
            "position_ids": data["position_ids"][row].tolist(),
            "grids": inputs["image_grid_thw"].tolist(),
            # An image is 16 patches, each of three channels.
            "colours": my_task.colours(inputs["pixel_values"][::16].unflatten(1, (3, -1))),
        }
        for row, inputs in enumerate(tensordict_utils.get(data, "multi_modal_inputs"))
    ]


if __name__ == "__main__":
    asked = SimpleNamespace(**json.loads(sys.argv[1]))
    config = configure([*asked.overrides, f"actor_rollout_ref.model.path={os.environ['MODEL']}"])
    ray.init("local", num_cpus=8, include_dashboard=False, object_store_memory=2**27)
    tq.init(config.transfer_queue)
    found = {
        "rows": step(config, asked.address),
        "images": image_rows(configure(asked.seeing), asked.seeing_address),
        "refusals": [refusal([*asked.overrides, wrong]) for wrong in asked.wrong],
    }
    Path("outcome.json").write_text(json.dumps(found))
    ray.shutdown()
