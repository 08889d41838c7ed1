"""An engine that answers as vLLM does, at once and always the same. It is a process of its own.

Everyone gets the same bytes. Logprobs name their tokens as `token_id:N`, the one shape that
every peer accepts. `POST /script` sets the reply, and `GET /log` gives and clears a checksum of
each prompt, with the seconds that the engine spent on it. `GET /waiting` counts the generations
that are taking their time.
"""

import asyncio
import random
import sys
import time
import zlib
from functools import cached_property
from pathlib import Path

import uvloop
from aiohttp import web
from fastokens import Tokenizer
from msgspec import json

from benchmarks.workload import WINDOW
from compaction.chat.template import Template

LOGPROB = -0.2183503657579422


class Engine:
    def __init__(self, folder):
        self._folder, self._log, self._waiting = folder, [], 0

    async def script(self, request):
        """`ids` are sampled, and the chat route parses them as `message`. A generation takes
        from half to one and a half times `seconds`."""
        script = await request.json()
        ids, self._seconds = script["ids"], script.get("seconds", 0)
        self._sampled, self._probed = _reply(ids, LOGPROB), _reply(ids[:1], 0.0)
        self._chatted = _reply(ids, LOGPROB, message=script.get("message"))
        return web.Response()

    async def log(self, _):
        log, self._log = self._log, []
        return web.json_response(log)

    async def waiting(self, _):
        return web.json_response(self._waiting)

    async def generate(self, request):
        body, began = await request.read(), time.perf_counter()
        start = body.index(b"[", body.index(b'"token_ids"')) + 1
        prompt = body[start : body.index(b"]", start)]
        if b'"top_k":1,' in body[:start]:  # The service's probe of the logprob mode.
            return _respond(self._probed, prompt)
        if self._seconds:
            self._waiting += 1
            await asyncio.sleep(self._seconds * random.uniform(0.5, 1.5))
            self._waiting -= 1
        return self._logged(_respond(self._sampled, prompt), prompt, began)

    async def chat(self, request):
        """For a peer that leaves the template and the tokenizer to the engine."""
        body, began = await request.read(), time.perf_counter()
        asked, (template, tokenizer) = json.decode(body), self._model
        text = template.render(asked["messages"], {"tools": asked["tools"]})
        prompt = json.encode(tokenizer.encode(text).ids)[1:-1]
        reply = b'%b,"prompt_token_ids":[%b]' % (self._chatted, prompt)
        return self._logged(_respond(reply, prompt), prompt, began)

    @cached_property
    def _model(self):
        template = Template((self._folder / "chat_template.jinja").read_text())
        return template, Tokenizer.from_file(str(self._folder / "tokenizer.json"))

    def _logged(self, response, prompt, began):
        self._log.append((zlib.crc32(prompt.replace(b" ", b"")), time.perf_counter() - began))
        return response


def _reply(ids, logprob, **more):
    """JSON that is still open, for what depends on the prompt."""
    entries = [{"token": f"token_id:{n}", "logprob": logprob} for n in ids]
    content = [entry | {"top_logprobs": [entry]} for entry in entries]
    choice = {"finish_reason": "stop", "token_ids": ids, "logprobs": {"content": content}}
    return json.encode({"choices": [choice | more]})[:-1]


def _respond(reply, prompt):
    body = b'%b,"usage":{"prompt_tokens":%d}}' % (reply, prompt.count(b",") + 1)
    return web.Response(body=body, content_type="application/json")


async def _models(_):
    return web.json_response({"data": [{"id": "instant", "max_model_len": WINDOW}]})


async def main(folder):
    engine, app = Engine(Path(folder)), web.Application(client_max_size=2**30)
    app.add_routes(
        [
            web.get("/v1/models", _models),
            web.get("/health", _models),
            web.get("/log", engine.log),
            web.get("/waiting", engine.waiting),
            web.post("/script", engine.script),
            web.post("/inference/v1/generate", engine.generate),
            web.post("/v1/chat/completions", engine.chat),
        ]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    site = web.TCPSite(runner, "127.0.0.1", 0, backlog=4096)
    await site.start()
    print(f"Serving on {site.name}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
