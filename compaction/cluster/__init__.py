"""The service, rollout workers and traces on Ray. docs/ray.md describes them."""

from compaction.cluster.actors import start_service
from compaction.cluster.data import read_traces
from compaction.cluster.handle import ServiceHandle
from compaction.cluster.pool import Progress, RolloutPool
from compaction.cluster.worker import Result

__all__ = ["Progress", "Result", "RolloutPool", "ServiceHandle", "read_traces", "start_service"]
