"""GRPO on a CPU, with episodes that cross a compaction boundary. docs/grpo.md has its curve.

python examples/grpo.py [--steps 10] [--seed 0]
"""

import argparse
import random
import re
import tempfile
from pathlib import Path
from statistics import mean

import torch
from transformers import AutoModelForCausalLM

from compaction import Client
from compaction.embedded import serve
from compaction.training import make_batch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, TURNS, LEARNING_RATE = 2, 6, 3, 1e-4
# Before the third call the first reply is dropped, so an episode is two traces with one reward.
STRATEGY = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
WORDS = """apple bird boat book bread car cat chair cloud coat corn cup desk dog door egg farm fire
fish frog game gold grass hand hat hill horse house ice key king lake lamp leaf lion map milk moon
mouse night park pen rain ring river road rock rose salt sand ship shoe snow song star stone sun
table tea train tree water wind wolf""".split()  # noqa: SIM905


def play(client, group_id, member, words, seed):
    """The reward is the share of replies that begin with the word that was asked for."""
    rollout = client.start_rollout(
        f"{group_id}-{member}",
        group_id=group_id,
        group_size=GROUP_SIZE,
        strategy=STRATEGY,
        sampling={"max_tokens": 2, "seed": seed},
    )
    messages, right = [{"role": "system", "content": "Reply with one word."}], 0
    for word in words:
        reply = rollout.generate([*messages, {"role": "user", "content": f"Repeat: {word}"}])
        right += bool(re.match(rf"\s*{word}\b", reply.content, re.IGNORECASE))
        messages = []
    rollout.finish(reward=right / len(words))


def backward(model, batch):
    """Adds up the gradient row by row. Returns how far from 1 any importance ratio is."""
    arrays = batch.input_ids, batch.position_ids, batch.loss_mask == 1, batch.logprobs
    furthest = 0.0
    for row in zip(*arrays, batch.weights * batch.advantages, strict=True):
        ids, positions, trained, recorded, gains = map(torch.from_numpy, row)
        # With positions, no mask and no cache, transformers keeps a row's traces apart.
        logits = model(ids[None], position_ids=positions[None], use_cache=False).logits[0]
        # Batches are unshifted: the logits that predict token i lie at i - 1.
        logprobs = logits[:-1][trained[1:]].log_softmax(-1).gather(1, ids[trained, None])[:, 0]
        ratios = (logprobs - recorded[trained]).exp()
        # A batch makes one update, so the ratios are 1, and clipping them would do nothing.
        (-(gains[trained] * ratios).sum()).backward()
        furthest = max(furthest, (ratios - 1).abs().max().item())
    return furthest


def train(client, model, steps, seed):
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    tasks, cursor = random.Random(seed), None
    client.set_weight_version(0)
    print("step  version  rollouts  traces  reward  |ratio - 1|")
    for step in range(1, steps + 1):
        for task in range(GROUPS):
            words = tasks.sample(WORDS, TURNS)
            for member in range(GROUP_SIZE):
                play(client, f"step{step}-task{task}", member, words, seed)

        groups = list(client.list_groups(cursor=cursor))
        cursor = groups[-1].cursor
        batch = make_batch(groups, scale=True, pack_to=256)
        furthest = backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with client.updating_weights(step):
            optimizer.step()
        optimizer.zero_grad()

        rewards = [reward for group in groups for reward in group.rewards.values()]
        version = min(group.oldest_version for group in groups)
        counts = f"{step:4}  {version:7}  {len(rewards):8}  {len(batch.traces):6}"
        print(f"{counts}  {mean(rewards):6.2f}  {furthest:11.1e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # eval() turns dropout off, with which the trainer and the sampler would disagree.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(module=model, model=MODEL, store=str(Path(folder, "grpo.db")), port=0) as address,
        Client(address) as client,
    ):
        train(client, model, arguments.steps, arguments.seed)
