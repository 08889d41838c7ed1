"""A NeMo Gym environment server: each episode of a stock agent is a rollout, with its reward."""

from functools import cached_property
from typing import Any

from environment_servers.legacy_agent.app import (
    LegacyAgentEnvironmentServer,
    LegacyAgentEnvironmentServerConfig,
)
from fastapi import Request
from fastapi.responses import JSONResponse
from nemo_gym.global_config import ROLLOUT_ID_KEY_NAME, TASK_INDEX_KEY_NAME
from nemo_gym.server_utils import get_response_json, raise_for_status

from compaction import AsyncClient


class Config(LegacyAgentEnvironmentServerConfig):
    address: str
    # The arguments of start_rollout. With a group_size, each task is a group.
    rollout: dict[str, Any]


class CompactionEpisodes(LegacyAgentEnvironmentServer):
    config: Config

    @cached_property
    def service(self):
        return AsyncClient(self.config.address)

    async def run_legacy(self, request: Request) -> JSONResponse:
        row, options = await request.json(), self.config.rollout
        group_id = f"task-{row[TASK_INDEX_KEY_NAME]}" if options.get("group_size") else None
        rollout = await self.service.start_rollout(group_id=group_id, **options)
        # Gym puts this id in the path of each of the episode's model calls.
        named = {ROLLOUT_ID_KEY_NAME: rollout.rollout_id}
        try:
            response = await self.server_client.post(
                self.config.agent_server.name, "/run", json=row | named, cookies=request.cookies
            )
            await raise_for_status(response)
            result = await get_response_json(response)
        except BaseException:
            await rollout.finish(status="failed")
            raise
        await rollout.finish(**_outcome(result))
        return JSONResponse(result | named)


def _outcome(result):
    if result.get("mask_sample") or result.get("_ng_failure_class"):
        return {"status": "failed"}  # Gym says that its reward measures nothing.
    cut = (result["response"].get("incomplete_details") or {}).get("reason") == "max_output_tokens"
    return {"reward": result["reward"], "status": "overlong" if cut else "completed"}


if __name__ == "__main__":
    CompactionEpisodes.run_webserver()
