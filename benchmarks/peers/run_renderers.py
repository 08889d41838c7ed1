"""A worker that uses renderers. It is a library, so this process is the agent too.

Its tuning: fastokens with no transformers around it, uvloop, the OpenAI SDK's aiohttp transport,
and no garbage collection. With `bare`, orjson and aiohttp also stand in for the OpenAI SDK, which
its client is written for.
"""

import asyncio
import gc
import sys
import time
from types import SimpleNamespace

import aiohttp
import fastokens
import openai
import orjson
import uvloop
from renderers import Qwen3Renderer, Qwen3RendererConfig
from renderers.client import generate


class Tokenizer:
    unk_token_id = None

    def __init__(self, folder):
        self._fast = fastokens.Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.convert_tokens_to_ids = self._fast.token_to_id

    def encode(self, text, **_):
        return self._fast.encode(text).ids

    def decode(self, ids, skip_special_tokens=False, **_):
        return self._fast.decode(ids, skip_special_tokens)


class BareClient:
    def __init__(self, base_url):
        self.base_url = base_url
        self._session = aiohttp.ClientSession(headers={"Content-Type": "application/json"})

    async def get(self, path, **_):
        async with self._session.get(self.base_url + path) as response:
            return await response.json()

    async def post(self, url, body, **_):
        async with self._session.post(url, data=orjson.dumps(body)) as response:
            return SimpleNamespace(content=await response.read())


class Agent:
    def __init__(self, renderer, client, task, tools):
        self._renderer, self._task, self._tools = renderer, task, tools
        self._fixed = {"client": client, "renderer": renderer, "model": "instant", "tools": tools}
        self._last, self._spans, self._logprobs = None, [], []

    async def generate(self, text):
        """Returns the seconds that it took."""
        began, new, prompt = time.perf_counter(), self._task, None
        if last := self._last:
            new, before = [{"role": "tool", "content": text}], last["prompt_ids"]
            prompt = self._renderer.bridge_to_next_turn(
                before, last["completion_ids"], new, tools=self._tools
            ).token_ids
        self._last = last = await generate(messages=new, prompt_ids=prompt, **self._fixed)
        assert last["finish_reason"] == "tool_calls"
        start = len(last["prompt_ids"])
        self._spans.append((start, start + len(last["completion_ids"])))
        self._logprobs += last["completion_logprobs"]
        return time.perf_counter() - began

    def trace(self):
        ids = self._last["prompt_ids"] + self._last["completion_ids"]
        return {"ids": ids, "spans": self._spans, "logprobs": self._logprobs}


async def main(folder, engine_url, transport):
    renderer, url = Qwen3Renderer(Tokenizer(folder), Qwen3RendererConfig()), f"{engine_url}/v1"
    if transport == "bare":
        client = BareClient(url)
    else:
        http = openai.DefaultAioHttpClient()
        client = openai.AsyncOpenAI(base_url=url, api_key="none", http_client=http)
    gc.disable()
    print("Serving on stdin", flush=True)
    for line in sys.stdin.buffer:
        match orjson.loads(line):
            case ["start", count, task, tools]:
                gc.collect()
                agents, answer = [Agent(renderer, client, task, tools) for _ in range(count)], None
            case ["turn", texts]:
                before = time.process_time()
                seconds = await asyncio.gather(*map(Agent.generate, agents, texts))
                answer = [(time.process_time() - before) * 1000, seconds]
            case ["finish"]:
                answer = [agent.trace() for agent in agents]
        print(orjson.dumps(answer).decode(), flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
