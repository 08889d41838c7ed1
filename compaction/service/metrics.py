"""What the service counts. No label holds anything that a client chose."""

import logging
import traceback

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from compaction import v1 as pb
from compaction.core.errors import CompactionError

logger = logging.getLogger(__name__)

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        calls = self._counter("calls", "Calls committed.", "purpose")
        self._calls = {
            pb.PURPOSE_ACTION: calls.labels("action"),
            pb.PURPOSE_SUMMARY: calls.labels("summary"),
        }
        tokens = self._counter("tokens", "Tokens of committed calls.", "kind")
        self._prompt, self._sampled = tokens.labels("prompt"), tokens.labels("sampled")
        boundaries = self._counter("boundaries", "Traces begun by a boundary.", "kind")
        self._boundaries = {
            kind: boundaries.labels(name.removeprefix("BOUNDARY_KIND_").lower())
            for name, kind in pb.BoundaryKind.items()
            if kind
        }
        self._overrides = self._counter("overrides", "Calls whose own sampling was not used.")
        self.retries = self._counter("retries", "Requests that joined or replayed a call.")
        self._errors = self._counter("errors", "Requests that failed.", "reason")
        cache = self._counter("cache_reads", "Contexts wanted, by where they were found.", "result")
        self.hits, self.misses = cache.labels("hit"), cache.labels("miss")
        self.engine_seconds = self._histogram("engine", "A generation, with its waits.")
        self.service_seconds = self._histogram("service", "A call, less its generations.")
        self.in_flight = self._gauge("calls_in_flight", "Calls that are generating or waiting.")
        self.cache_bytes = self._gauge("cache_bytes", "The cache's estimate of its size.")
        self.open_rollouts = self._gauge("open_rollouts", "In the store, over all replicas.")

    def count(self, call: pb.Call) -> None:
        self._calls[call.purpose].inc()
        self._prompt.inc(call.usage.prompt_tokens)
        self._sampled.inc(call.usage.sampled_tokens)
        if call.boundary.kind:
            self._boundaries[call.boundary.kind].inc()
        if call.overridden:
            self._overrides.inc()

    def failed(self, error: Exception) -> CompactionError:
        """Counts a request's error, and returns what its client may be told."""
        if isinstance(error, CompactionError):
            told = error
        else:
            # Without its message, which may quote a prompt.
            where = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, where)
            told = CompactionError(f"A fault in the service ({type(error).__name__}); see its log.")
        # Its frames hold the prompt, in a cycle that could last until a full collection.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        self._errors.labels(told.reason).inc()
        return told

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"compaction_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"compaction_{name}", meaning, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name = f"compaction_{name}_seconds"
        return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)
