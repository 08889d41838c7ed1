"""One step of the documented loop in NeMo-RL's own classes. Its policy workers need GPUs."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import compacted
import my_task
import torch
from nemo_rl.algorithms.grpo import MasterConfig, _get_grpo_save_state
from nemo_rl.algorithms.loss import ClippedPGLossFn
from nemo_rl.models.generation.vllm.utils import pad_and_align_routed_expert_indices
from nemo_rl.utils.checkpoint import CheckpointManager
from nemo_rl.utils.config import load_config, parse_hydra_overrides, register_omegaconf_resolvers
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from compaction import SettingsMismatchError
from compaction.training.nemo_rl import check_config
from tests.support.engine import routing

FIELDS = ["token_mask", "advantages", "generation_logprobs", "prev_logprobs"]


class Policy:
    """In place of the GPU workers: transformers, fed by NeMo-RL's sharding and micro-batches."""

    data_parallel_size = 3

    def __init__(self, model):
        self._model, self.found = model, {}

    def __getattr__(self, name):
        assert name.startswith("prepare_for") or name in ("save_checkpoint", "finalize_async_save")
        return lambda **_: None

    def _rows(self, data):
        shards = data.shard_by_batch_size(self.data_parallel_size)
        return [row for shard in shards for row in shard.make_microbatch_iterator(1)]

    def _forward(self, row):
        ids, images = row["input_ids"], row.get_multimodal_dict(as_tensors=True)
        with torch.no_grad():
            logits = self._model(ids, **images).logits[:, :-1] / 0.7
        logprobs = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        return torch.nn.functional.pad(logprobs, (1, 0))

    def get_logprobs(self, data):
        self._logprobs = torch.cat([self._forward(row) for row in self._rows(data)])
        return {"logprobs": self._logprobs}

    def get_reference_policy_logprobs(self, data):
        return {"reference_logprobs": self._logprobs}

    def train(self, data, loss_fn, gbs):
        assert gbs == data.size
        logprobs = self._logprobs.clone().requires_grad_()
        totals = data["sample_mask"].sum(), data["token_mask"].sum()
        for number, row in enumerate(self._rows(data)):
            loss_fn(logprobs[number : number + 1, 1:], row, *totals)[0].backward()
        self.found = {name: data[name].tolist() for name in FIELDS}
        self.found["gradient"] = logprobs.grad.tolist()
        if "routed_experts" in data:
            self.found["routes"] = data["routed_experts"][:4].tolist()
            self.found["own_routes"] = [own_routes(row).tolist() for row in self._rows(data)[:4]]


def own_routes(row):
    """What NeMo-RL makes of the scripted engine's routing of this row."""
    (ids,), length = row["input_ids"], int(row["input_lengths"])
    output = SimpleNamespace(routed_experts=routing(ids[: length - 1].numpy(), 3, 2))
    lengths = {"valid_length": length, "padded_length": len(ids)}
    return pad_and_align_routed_expert_indices(None, output, **lengths, device="cpu")


def configure(overrides):
    config = load_config(Path(os.environ["NEMO_RL"], "examples/configs/grpo_math_1B.yaml"))
    config = parse_hydra_overrides(config, overrides)
    return MasterConfig(**OmegaConf.to_container(config, resolve=True))


def refusal(overrides):
    try:
        check_config(configure(overrides))
    except SettingsMismatchError as error:
        return str(error)


def step(name, url, overrides, agent):
    config = configure([*overrides, f"checkpointing.checkpoint_dir={name}"])
    model, sees = agent["model"], "image_options" in agent
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    policy = Policy(kind.from_pretrained(model, dtype=torch.float32).eval())
    processor = AutoProcessor.from_pretrained(model) if sees else None
    generation = MagicMock(dp_openai_server_base_urls=[f"{url}/v1", None])
    loader, loss_fn = SimpleNamespace(state_dict=dict), ClippedPGLossFn(config.loss_fn)
    compacted.agent = my_task.make_agent(**agent)
    with CheckpointManager(config.checkpointing) as saver, closing(compacted.agent):
        state = _get_grpo_save_state(None)
        compacted.train(
            policy, generation, loader, loss_fn, MagicMock(), saver, state, config, processor
        )
    saved = saver.load_training_info(saver.get_latest_checkpoint_path())
    return policy.found | {"saved_steps": _get_grpo_save_state(saved).total_steps}


if __name__ == "__main__":
    register_omegaconf_resolvers()
    asked = json.loads(sys.argv[1])
    Path("tasks.jsonl").write_text('{"prompt": [{"role": "user", "content": "Name a fruit."}]}')
    found = {name: step(name, **case) for name, case in asked["cases"].items()}
    found["refusals"] = [refusal(overrides) for overrides in asked["wrong"]]
    Path("outcome.json").write_text(json.dumps(found))
