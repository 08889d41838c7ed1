"""vLLM's token route, for a trainer that holds an AsyncLLM and serves its own routes on it."""

import asyncio
import base64
import io
import uuid
from functools import partial
from typing import Any

import numpy as np
from starlette.responses import JSONResponse  # type: ignore[import-not-found,unused-ignore]
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind

from compaction.core.errors import InvalidRequestError
from compaction.images import decode
from compaction.messages import image_bytes

# What vLLM writes for minus infinity, which JSON cannot hold.
_LOWEST = -9999.0


def add_token_route(app: Any, llm: Any) -> None:
    """Makes the FastAPI `app` an engine: adds /inference/v1/generate and /v1/models."""
    app.add_route("/v1/models", partial(_models, llm), methods=["GET"])
    app.add_route("/inference/v1/generate", partial(_generate, llm), methods=["POST"])


async def _models(llm: Any, request: Any) -> JSONResponse:
    config = llm.model_config
    return JSONResponse({"data": [{"id": config.model, "max_model_len": config.max_model_len}]})


async def _generate(llm: Any, request: Any) -> JSONResponse:
    try:
        sampling = asyncio.create_task(_sample(llm, await request.json()))
        # After the body, the only message is the client's hanging up. Cancelling aborts in vLLM.
        hung_up = asyncio.create_task(request.receive())
        hung_up.add_done_callback(lambda _: sampling.cancel())
        await asyncio.wait([sampling])
        hung_up.cancel()
        return JSONResponse({}, 499) if sampling.cancelled() else JSONResponse(sampling.result())
    except (KeyError, TypeError, ValueError, InvalidRequestError, VLLMValidationError) as error:
        return JSONResponse({"error": {"message": repr(error)}}, 400)


async def _sample(llm: Any, body: dict[str, Any]) -> dict[str, Any]:
    if body["model"] != llm.model_config.model or body.get("features"):
        raise ValueError("This route takes no LoRA adapter, and images only as content_parts.")
    # Like vLLM's own route, this ignores the settings of newer versions.
    known = body["sampling_params"].keys() & SamplingParams.__struct_fields__
    settings = {name: body["sampling_params"][name] for name in known}
    params = SamplingParams(**settings, output_kind=RequestOutputKind.FINAL_ONLY)
    prompt = {"prompt_token_ids": body["token_ids"]}
    if body.get("cache_salt"):
        prompt["cache_salt"] = body["cache_salt"]
    if parts := body.get("content_parts"):
        prompt["multi_modal_data"] = {"image": await asyncio.to_thread(_images, parts)}
        prompt["multi_modal_uuids"] = {"image": [part.get("uuid") for part in parts]}
    (result,) = [result async for result in llm.generate(prompt, params, uuid.uuid4().hex)]
    return {
        "choices": [_choice(result)],
        "usage": {"prompt_tokens": len(result.prompt_token_ids)},
        "prompt_token_ids": result.prompt_token_ids if body.get("return_token_ids") else None,
    }


def _images(parts: list[dict[str, Any]]) -> list[Any]:
    return [decode(image_bytes(part["url"])) for part in parts]


def _choice(result: Any) -> dict[str, Any]:
    (output,) = result.outputs
    content = [
        {"token_id": token_id, "logprob": max(_LOWEST, candidates[token_id].logprob)}
        for token_id, candidates in zip(output.token_ids, output.logprobs or (), strict=True)
    ]
    return {
        "finish_reason": output.finish_reason,
        "token_ids": list(output.token_ids),
        "logprobs": {"content": content},
        "routed_experts": _routed_experts(result),
    }


def _routed_experts(result: Any) -> str | None:
    # Some versions of vLLM keep the prompt's rows apart.
    parts = getattr(result, "prompt_routed_experts", None), result.outputs[0].routed_experts
    if not (given := [part for part in parts if part is not None]):
        return None
    np.save(file := io.BytesIO(), np.concatenate(given))
    return base64.b64encode(file.getvalue()).decode()
