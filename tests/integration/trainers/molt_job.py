"""molt's engine, router, runner and advantages, on the CPU, with no model workers."""

import asyncio
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace as Args

import my_task
import ray
from molt.trainer.rollout.experience_maker import RemoteExperienceMaker
from molt.trainer.rollout.router import AgentRunnerActor, VllmRouterActor
from molt.trainer.vllm.vllm_engine import RolloutRayActor
from molt.utils.vlm_utils import merge_mm_train_inputs
from vllm import SamplingParams

from compaction import CompactionError

PROMPT = [{"role": "user", "content": "Name a fruit."}]
MARKED = [{"role": "user", "content": "<image>What is this?"}]
RED = my_task.screen("red")
FIELDS = ["sequences", "action_mask", "rollout_log_probs", "advantages", "routed_experts"]


async def start_router():
    engine = RolloutRayActor.__ray_actor_class__(
        model=os.environ["MODEL"],
        num_gpus=0,
        dtype="float32",
        max_model_len=512,
        kv_cache_memory_bytes=2**28,
        enforce_eager=True,
        logprobs_mode="processed_logprobs",
    )
    router = VllmRouterActor.__ray_actor_class__([await engine.serve_openai(host="127.0.0.1")])
    return await asyncio.to_thread(router.ready)


def asking(prompt=PROMPT, images=None, max_length=512, logprobs=1):
    sampling = SamplingParams(temperature=0.7, top_k=-1, max_tokens=None, logprobs=logprobs)
    row = {"prompt": prompt, "label": "", "images": images}
    return row | {"sampling_params": sampling, "max_length": max_length}


def play(actor, **row):
    return actor.run_group(**asking(**row), n_samples=2)


async def refusal(actor, **row):
    """Asks the runner itself, as the actor only prints the cause."""
    try:
        await actor._runner.execute(
            **asking(**row), hf_tokenizer=actor._tokenizer, llm_engine=actor._client
        )
    except CompactionError as error:
        return str(error)


def images(experience):
    pixels = merge_mm_train_inputs(experience.mm_train_inputs, "cpu")["pixel_values"]
    return my_task.colours(pixels[0]), int(experience.info["image_tokens"])


def rows(played, estimator="dr_grpo"):
    advantage = Args(estimator=estimator, gamma=1.0, lam=1.0, no_whiten=True)
    args = Args(
        algo=Args(advantage=advantage, kl=Args(init_coef=0, ref="model", use_loss=False)),
        reward=Args(overlong_buffer_len=None, stop_properly_penalty_coef=None, clip_range=None),
        rollout=Args(n_samples_per_prompt=2),
        train=Args(force_on_policy=True),
    )
    maker = RemoteExperienceMaker(None, None, Args(value=0), Args(args=args), None)
    built = maker.build_experiences([experience.reload() for experience, _ in played])
    return [
        {name: getattr(one, name)[0].tolist() for name in FIELDS if getattr(one, name) is not None}
        for one in built
    ]


async def main(moe, seeing, vision_model):
    make_actor = AgentRunnerActor.__ray_actor_class__
    played = await play(make_actor("my_agent.py", await start_router()))
    estimators = ["dr_grpo", "reinforce_baseline", "grpo", "rloo", "flash_reinforce"]
    found = {estimator: rows(played, estimator) for estimator in estimators}
    found["routed"] = rows(await play(make_actor("moe.py", moe)))
    actor = make_actor("seeing.py", seeing, model_path=vision_model)
    played = await play(actor, prompt=MARKED, images=[RED])
    found["images"] = [images(experience.reload()) for experience, _ in played]
    found["refusals"] = [
        await refusal(actor, max_length=10),
        await refusal(actor, logprobs=5),
        await refusal(actor, prompt=MARKED, images=[RED, RED]),
        await refusal(actor, prompt=MARKED, images=[b"corrupt"]),
    ]
    Path("outcome.json").write_text(json.dumps(found))


if __name__ == "__main__":
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    asyncio.run(main(*sys.argv[1:]))
    ray.shutdown()
