"""molt's engine, router, runner and advantages, on the CPU, with no model workers."""

import asyncio
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace as Args

import ray
from molt.trainer.rollout.experience_maker import RemoteExperienceMaker
from molt.trainer.rollout.router import AgentRunnerActor, VllmRouterActor
from molt.trainer.vllm.vllm_engine import RolloutRayActor
from vllm import SamplingParams

PROMPT = [{"role": "user", "content": "Name a fruit."}]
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


def play(runner, size=2, max_length=512, images=None, logprobs=1):
    sampling = SamplingParams(temperature=0.7, top_k=-1, max_tokens=None, logprobs=logprobs)
    return runner.run_group(PROMPT, "", images, sampling, max_length, size)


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


async def main(scripted):
    runner = AgentRunnerActor.__ray_actor_class__("my_agent.py", await start_router())
    played = await play(runner)
    estimators = ["dr_grpo", "reinforce_baseline", "grpo", "rloo", "flash_reinforce"]
    found = {estimator: rows(played, estimator) for estimator in estimators}
    wrongs = [{"max_length": 20}, {"images": ["a.png"]}, {"logprobs": 5}]
    found["refused"] = [await play(runner, 1, **wrong) for wrong in wrongs]
    found["routed"] = rows(await play(AgentRunnerActor.__ray_actor_class__("moe.py", scripted)))
    Path("outcome.json").write_text(json.dumps(found))


if __name__ == "__main__":
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    asyncio.run(main(sys.argv[1]))
    ray.shutdown()
