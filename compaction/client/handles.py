"""What the sync and async conversations and rollouts have in common."""

from typing import Generic, TypeVar

from compaction import v1 as pb
from compaction.client import requests
from compaction.client.state import Ledger, Line
from compaction.client.traces import RolloutInfo
from compaction.client.views import Reply
from compaction.core.errors import InvalidRequestError, RolloutExistsError

C = TypeVar("C")


class ConversationBase(Generic[C]):
    def __init__(self, client: C, line: Line) -> None:
        self._client, self._line = client, line

    @property
    def last_reply(self) -> Reply | None:
        """After a resume, this may be a reply that the dead worker never acted on."""
        return self._line.last_reply


class RolloutBase(ConversationBase[C]):
    """A rollout is also its own main conversation."""

    def __init__(
        self, client: C, ledger: Ledger, found: pb.StartRolloutResponse | pb.GetRolloutResponse
    ) -> None:
        super().__init__(client, ledger.line(""))
        self._ledger, self._access = ledger, found.http
        self.rollout_id, self.settings = ledger.rollout_id, found.settings

    @property
    def openai_base_url(self) -> str:
        return f"{self._http.url}/v1"

    @property
    def anthropic_base_url(self) -> str:
        return self._http.url

    @property
    def api_key(self) -> str:
        """It can generate in this rollout, and do nothing else."""
        return self._http.api_key

    @property
    def _http(self) -> pb.HttpAccess:
        if not self._access.url:
            raise InvalidRequestError("The server has no HTTP endpoints. Serve with --http-port.")
        return self._access

    def _finish_request(
        self, reward: float | None, options: requests.FinishOptions
    ) -> pb.FinishRolloutRequest:
        request = requests.finish(self.rollout_id, reward, self._ledger.received, options)
        request.clock = self._ledger.clock
        return request


def require_member(found: RolloutInfo, run: str | None, group_id: str | None) -> None:
    """Ids are unique in the whole store, so one may belong to another experiment."""
    if run not in (None, found.run) or group_id not in (None, found.group_id):
        raise RolloutExistsError(
            f"Rollout {found.rollout_id!r} is in run {found.run!r} and group {found.group_id!r}."
        )
