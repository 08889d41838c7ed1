"""From groups to advantages and batches. It needs only NumPy."""

from compaction.core.advantages import advantages
from compaction.training.batches import Batch, make_batch
from compaction.training.diagnosis import Diagnosis, diagnose

__all__ = ["Batch", "Diagnosis", "advantages", "diagnose", "make_batch"]
