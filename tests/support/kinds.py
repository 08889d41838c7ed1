"""The scripted engine as SGLang, TensorRT-LLM and Dynamo, with the defaults that trip a client."""

import math

from aiohttp import web

from tests.support.engine import COMPLETIONS, GENERATE, ScriptedEngine


class Sglang(ScriptedEngine):
    """`processed` is the default, where logprobs follow the temperature but no truncation."""

    kind = "sglang+"

    def __init__(self, model, info=None, **options):
        self.info = info or {}
        super().__init__(model, **options)

    def _routes(self):
        return [
            web.get("/v1/models", self._models),
            web.get("/server_info", self._info),
            web.post("/tokenize", self._tokenize),
            web.post("/generate", self._generate),
        ]

    async def _info(self, _):
        return web.json_response({"max_req_input_len": self.window} | self.info)

    def _as_vllm(self, body):
        given = body["sampling_params"]
        assert body["return_logprob"]
        assert given["top_k"] == -1 or given["top_k"] > 0
        settings = given | {"top_k": max(given["top_k"], 0), "seed": given.get("sampling_seed")}
        return {
            "model": body.get("lora_path") or "scripted",
            "token_ids": body["input_ids"],
            "sampling_params": settings | {"max_tokens": given.get("max_new_tokens", 128)},
            "cache_salt": body.get("cache_salt"),
        }

    def _probed(self, settings):
        heated = self.processed and settings["top_k"] != 1
        return -math.log(self.model.tokenizer.get_vocab_size()) if heated else -1.7

    def _answer(self, reply, settings):
        (choice,) = reply["choices"]
        entries = [[e["logprob"], e["token_id"], None] for e in choice["logprobs"]["content"]]
        meta = reply["usage"] | {
            "finish_reason": {"type": choice["finish_reason"]},
            "output_token_logprobs": entries,
            "weight_versions": choice["weight_versions"],
        }
        return web.json_response({"text": "", "output_ids": choice["token_ids"], "meta_info": meta})


class TrtLlm(ScriptedEngine):
    kind = "trtllm+"
    # It refuses any field that it does not know.
    FIELDS = frozenset(
        {"model", "prompt", "max_tokens", "logprobs", "temperature", "top_p", "top_k", "detokenize"}
        | {"add_special_tokens", "stop_token_ids", "include_stop_str_in_output"}
    )

    def __init__(self, model, **options):
        super().__init__(model, **{"processed": False} | options)
        self.url += f"?window={self.window}"

    def _routes(self):
        return [web.get("/v1/models", self._models), web.post(COMPLETIONS, self._generate)]

    async def _models(self, _):
        return web.json_response({"data": [{"id": "scripted", "owned_by": "tensorrt_llm"}]})

    def _as_vllm(self, body):
        assert body.keys() <= self.FIELDS
        return body | {"stop": []}

    def _probed(self, settings):
        return -math.log(settings["top_k"]) if self.processed else -1.7

    def _answer(self, reply, settings):
        (choice,) = reply["choices"]
        reason = choice["finish_reason"].replace("abort", "cancelled")
        kept = -1 if reason == "stop" and not settings.get("include_stop_str_in_output") else None
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        choice = {
            "finish_reason": reason,
            "token_ids": None if settings.get("detokenize", True) else choice["token_ids"][:kept],
            "logprobs": {"token_logprobs": logprobs[:kept]} if settings.get("logprobs") else None,
        }
        return web.json_response({"choices": [choice], "usage": reply["usage"]})


class Dynamo(ScriptedEngine):
    kind = "dynamo+"

    def __init__(self, model, **options):
        self.listed, self.route_is_on = ["scripted"], True
        super().__init__(model, shape="token", **options)

    def _routes(self):
        return [web.get("/v1/models", self._models), web.post(GENERATE, self._generate)]

    async def _models(self, _):
        cards = [{"id": name, "context_window": self.window} for name in self.listed]
        return web.json_response({"data": cards})

    async def _generate(self, request):
        if not (self.route_is_on and self.listed):
            missing = "Model" if self.route_is_on else "Route"
            return web.json_response({"message": f"{missing} not found"}, status=404)
        return await super()._generate(request)

    def _answer(self, reply, settings):
        if reply["choices"][0]["finish_reason"] == "abort":
            return web.json_response({"error": {"type": "request_cancelled"}}, status=499)
        return web.json_response({"choices": reply["choices"]})
