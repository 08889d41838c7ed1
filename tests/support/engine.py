"""A scripted engine that answers over HTTP as vLLM does, and logs what it was sent and sampled."""

import asyncio
import base64
import io
import random
import threading
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from aiohttp import web

GENERATE, COMPLETIONS = "/inference/v1/generate", "/v1/completions"


@dataclass
class Say:
    """What to sample: text or ids. `spoil` edits the reply's JSON; `hold` delays it until set."""

    what: str | list[int] = "Fine.<|im_end|>"
    status: int = 200
    aborted: bool = False
    spoil: object = None
    hold: threading.Event | None = None
    started: threading.Event = field(default_factory=threading.Event)
    hung_up: threading.Event = field(default_factory=threading.Event)


@dataclass
class Logged:
    prompt: list[int]
    settings: dict
    ids: list[int]
    logprobs: list[float]
    model: str = ""
    salt: str | None = None


def routing(ids, layers, top_k):
    """A row for each of `ids`, which depends on the token and its position."""
    seeds = np.asarray(ids, np.int64) + 7 * np.arange(len(ids))
    rows = seeds[:, None, None] + np.arange(layers * top_k).reshape(layers, top_k)
    return (rows % 251).astype(np.uint8)


class ScriptedEngine:
    """`shape` is "token_id" (vLLM 0.32), "token" (0.24 and 0.29), "rust" or "completions".

    `experts` is (layers, top_k). While `paused` is "hang" or "refuse", no generation starts.
    """

    kind = ""

    def __init__(
        self, model, *, window=32768, shape="token_id", processed=True, port=0, key=None, experts=()
    ):
        self.model, self.window, self.shape, self.processed = model, window, shape, processed
        self.experts, self.version, self.paused, self.loras = experts, "default", None, set()
        self.script, self.log, self.key, self.waiting = deque(), [], key, 0
        self.otherwise = lambda prompt: Say()
        self._random = random.Random(0)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(self._app(), handler_cancellation=True, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", port).start())
        self.port = self._runner.addresses[0][1]
        self.url = f"{self.kind}http://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def say(self, *replies):
        says = [reply if isinstance(reply, Say) else Say(reply) for reply in replies]
        self.script.extend(says)
        return says[-1]

    def held(self, what="Slow.<|im_end|>"):
        """Scripts a reply that waits until its `hold` is set."""
        return self.say(Say(what, hold=threading.Event()))

    def prompt(self, index=-1):
        return self.model.decode(self.log[index].prompt)

    def _app(self):
        @web.middleware
        async def authorize(request, handler):
            if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
                return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)

        app = web.Application(client_max_size=2**30, middlewares=[authorize])
        app.add_routes(self._routes())
        return app

    def _routes(self):
        return [
            web.get("/v1/models", self._models),
            web.post("/tokenize", self._tokenize),
            web.post(GENERATE, self._generate),
            web.post(COMPLETIONS, self._generate),
        ]

    # Another kind of engine translates what comes in and what goes out.
    def _as_vllm(self, body):
        return body

    def _answer(self, reply, settings):
        return web.json_response(reply)

    def _probed(self, settings):
        return 0.0 if self.processed else -1.7

    async def _models(self, _):
        card = {"id": "scripted", "root": "scripted", "parent": None, "max_model_len": self.window}
        return web.json_response({"object": "list", "data": [card]})

    async def _tokenize(self, request):
        return web.json_response({"tokens": self.model.encode((await request.json())["prompt"])})

    async def _generate(self, request):
        body = self._as_vllm(await request.json())
        if request.path == GENERATE and self.shape == "completions":
            return _error(403, "Scale-out endpoints are disabled.")
        prompt, settings = (
            body.get("token_ids") or body["prompt"],
            body.get("sampling_params", body),
        )
        if len(prompt) >= self.window:
            return _error(400, "The prompt is longer than the maximum model length.")
        if body["model"] not in {"scripted", *self.loras}:
            return _error(404, f"The model `{body['model']}` does not exist.")
        if self.paused == "refuse":
            return _error(503, "Generation is paused.")
        self.waiting += 1
        try:
            while self.paused:
                await asyncio.sleep(0.005)
        finally:
            self.waiting -= 1
        if settings["top_k"] in (1, 2) and settings["max_tokens"] == 1:  # The logprob-mode probe.
            probed = Logged(prompt, settings, [5], [self._probed(settings)])
            return self._answer(self._reply(probed), settings)
        say = self.script.popleft() if self.script else self.otherwise(prompt)
        return await self._sample(say, prompt, settings, body)

    async def _sample(self, say, prompt, settings, body):
        say.started.set()
        try:
            while say.hold and not say.hold.is_set():
                await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            say.hung_up.set()
            raise
        if say.status != 200:
            return _error(say.status, "A scripted failure.")
        ids = self.model.encode(say.what) if isinstance(say.what, str) else say.what
        ids = ids[: settings["max_tokens"]]
        logprobs = [float(np.float32(-self._random.uniform(0.01, 5))) for _ in ids]
        self.log.append(
            Logged(prompt, settings, ids, logprobs, body["model"], body.get("cache_salt"))
        )
        reply = self._reply(self.log[-1])
        if say.aborted:
            reply["choices"][0]["finish_reason"] = "abort"
        if say.spoil:
            reply = say.spoil(reply) or reply
        if isinstance(reply, bytes):
            return web.Response(body=reply)
        return self._answer(reply, settings)

    def _reply(self, logged):
        ids, settings = logged.ids, logged.settings
        text = self.model.decode(ids) if settings["stop"] else ""
        stopped = {*ids[-1:]} & {*settings["stop_token_ids"]}
        stopped = stopped or any(stop in text for stop in settings["stop"])
        choice = {"index": 0, "finish_reason": "stop" if stopped else "length"}
        choice |= {"token_ids": list(ids), "logprobs": self._logprobs(logged)}
        if self.shape == "completions":
            choice["prompt_token_ids"] = list(logged.prompt)
        elif self.shape != "token":
            choice["weight_versions"] = [{"version": self.version, "start": 0, "end": len(ids)}]
        if self.experts:
            rows = routing([*logged.prompt, *ids][:-1], *self.experts)
            np.save(file := io.BytesIO(), rows[settings.get("routed_experts_prompt_start", 0) :])
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        usage = {"prompt_tokens": len(logged.prompt), "completion_tokens": len(ids)}
        return {"choices": [choice]} | ({} if self.shape == "rust" else {"usage": usage})

    def _logprobs(self, logged):
        if self.shape == "completions":
            return {"token_logprobs": list(logged.logprobs)}
        content = []
        for token_id, logprob in zip(logged.ids, logged.logprobs, strict=True):
            token = {"token": f"token_id:{token_id}"} if self.shape == "token" else None
            entry = (token or {"token_id": token_id, "rank": 1}) | {"logprob": logprob}
            content.append(entry | {"top_logprobs": [entry]})
        return {"content": content}


def _error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
