"""Real weight updates on a running vLLM, judged by teacher forcing under each version."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from compaction.engines.local import teacher_force
from tests.support.forcing import TOLERANCE
from tests.support.models import SMOL
from tests.support.stack import wait_until

# Random digits: longer than a block of the prefix cache, hard to foresee, and with no end.
PROMPT = np.random.default_rng(0).integers(32, 42, 200).tolist()


def post(url, body=None):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        return json.loads(reply.read() or "null")


def two_models(folder):
    """The model, and one that a large training step has changed. That one is saved in `folder`."""
    old, new = (AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32) for _ in range(2))
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in new.named_parameters():
            if "norm" in name:  # vLLM's CPU build packs its matrices once, and cannot reload them.
                weight *= 1 + 0.1 * torch.randn_like(weight)
    new.save_pretrained(folder)
    return old.eval(), new.eval()


def load(url, weights):
    """Aborts what runs, and leaves the prefix cache as it is."""
    post(f"{url}/pause?mode=abort&clear_cache=false")
    rpc = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
    post(f"{url}/collective_rpc", rpc)


def tokens_sampled(url):
    with urlopen(f"{url}/metrics") as metrics:
        return float(re.search(rb"^vllm:generation_tokens_total\S* (\S+)", metrics.read(), re.M)[1])


def interrupted(client, url, update):
    """The trace of one call, in the middle of which `update` runs."""
    rollout, before = client.start_rollout(sampling={"max_tokens": 60}), tokens_sampled(url)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(rollout.generate, token_ids=PROMPT)
        wait_until(lambda: tokens_sampled(url) > before + 8, 120)
        update()
        reply.result()
    (trace,) = client.get_traces(rollout.rollout_id)
    return trace


def check_versions(trace, models):
    """Each version's tokens have the logprobs of its own weights, and not of the other's."""
    (span,) = trace.spans
    assert [named.version for named in span.weight_versions] == list(models)
    ids = trace.token_ids.tolist()
    gaps = {name: np.abs(teacher_force(m, ids) - trace.logprobs) for name, m in models.items()}
    for named in span.weight_versions:
        part = slice(span.start + named.start, span.start + named.end)
        own, other = (gaps[name][part].max() for name in sorted(models, key=named.version.__ne__))
        print(f"Version {named.version}, {len(ids[part])} tokens: {own:.1e}, other {other:.1e}")
        assert own < TOLERANCE < other
