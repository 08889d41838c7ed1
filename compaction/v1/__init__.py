"""The generated messages, under one name: `from compaction import v1 as pb`."""

from compaction.v1.call_pb2 import *  # noqa: F403
from compaction.v1.config_pb2 import *  # noqa: F403
from compaction.v1.engines_pb2 import *  # noqa: F403
from compaction.v1.errors_pb2 import *  # noqa: F403
from compaction.v1.inspect_pb2 import *  # noqa: F403
from compaction.v1.record_pb2 import *  # noqa: F403
from compaction.v1.rollout_pb2 import *  # noqa: F403
from compaction.v1.service_pb2 import *  # noqa: F403
from compaction.v1.strategy_pb2 import *  # noqa: F403
