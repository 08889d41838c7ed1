"""A NeMo Gym model server that sends each episode's calls to its rollout's OpenAI endpoint."""

import re
from functools import cached_property

from aiohttp import ClientResponseError
from fastapi import HTTPException, Request
from nemo_gym.openai_utils import (
    NeMoGymChatCompletion,
    NeMoGymChatCompletionCreateParamsNonStreaming,
)
from responses_api_models.inference_provider.app import InferenceProvider, InferenceProviderConfig

from compaction import AsyncClient

_PREFIX = re.compile(r"/ng-rollout/([^/]+)/")
# Gym's agents end an episode on this, as they do when its own vLLM server finds no room.
_NO_ROOM = {
    "id": "overflow",
    "object": "chat.completion",
    "created": 0,
    "model": "policy",
    "choices": [{"index": 0, "finish_reason": "length", "message": {"role": "assistant"}}],
}


class Config(InferenceProviderConfig):
    address: str
    # Each rollout has its own.
    base_url: str = ""
    api_key: str = ""
    model: str = "policy"
    uses_reasoning_parser: bool = True


class CompactionModel(InferenceProvider):
    config: Config

    @cached_property
    def service(self):
        return AsyncClient(self.config.address)

    def setup_webserver(self):
        app = super().setup_webserver()

        @app.middleware("http")
        async def note_rollout(request, call_next):
            """Gym's own middleware takes the prefix off before a handler can see it."""
            request.state.prefix = _PREFIX.match(request.url.path)
            return await call_next(request)

        return app

    async def chat_completions(
        self, request: Request, body: NeMoGymChatCompletionCreateParamsNonStreaming
    ) -> NeMoGymChatCompletion:
        if not request.state.prefix:
            raise HTTPException(400, "The call names no rollout. Set observability_enabled: true.")
        rollout = await self.service.resume_rollout(request.state.prefix[1])
        access = {"base_url": rollout.openai_base_url, "api_key": rollout.api_key}
        config = self.config.model_copy(update=access)
        provider = InferenceProvider(config=config, server_client=self.server_client)
        try:
            return await provider.chat_completions(request, body)
        except ClientResponseError as error:
            if b'"code":"context_length_exceeded"' not in error.response_content:
                raise
            return NeMoGymChatCompletion.model_validate(_NO_ROOM)


if __name__ == "__main__":
    CompactionModel.run_webserver()
