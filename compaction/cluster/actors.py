"""The service as Ray actors, which start again when they or their nodes are lost."""

import logging
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import grpc
import ray

from compaction import v1 as pb
from compaction.client.aio import AsyncClient
from compaction.client.replicas import Tls
from compaction.client.sync import Client
from compaction.client.transport import RETRY_SECONDS
from compaction.cluster.following import Following
from compaction.cluster.handle import ServiceHandle
from compaction.cluster.remote import outcome, require_positive
from compaction.core.errors import CompactionError, InvalidRequestError
from compaction.settings import from_environment, to_config

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 2
# Beyond the drain, for an actor to close its store.
_STOP_SECONDS = 40


def start_service(
    *,
    replicas: int = 1,
    actor_options: Mapping[str, Any] | None = None,
    tls: Tls = None,
    retry_seconds: float = RETRY_SECONDS,
    **settings: Any,
) -> "ServiceActors":
    """Returns once every replica takes requests. `settings` are the config file's; `tls` and
    `retry_seconds` are for the clients."""
    require_positive(replicas=replicas)
    config = to_config(from_environment() | settings)
    config.token = config.token or secrets.token_urlsafe(32)
    options = {"num_cpus": 1, "max_restarts": -1, "max_task_retries": -1, **(actor_options or {})}
    folder = None
    if "://" in config.store:
        options.setdefault("scheduling_strategy", "SPREAD")
    elif replicas > 1:
        raise InvalidRequestError("Several replicas cannot share SQLite. Use a PostgreSQL store.")
    else:
        # On any other node, the replica would come back with an empty store.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        options["label_selector"] = {**options.get("label_selector", {}), **here}
        folder = Path.cwd()
    make = ray.remote(Replica).options(**options).remote
    actors = [make(config, index, folder) for index in range(replicas)]
    try:
        addresses = [outcome(actor.address.remote().future()) for actor in actors]
    except BaseException:
        for actor in actors:
            ray.kill(actor)
        raise
    trusted = (config.tls_certificate or False) if tls is None else tls
    return ServiceActors(dict(zip(addresses, actors, strict=True)), config, trusted, retry_seconds)


class ServiceActors(ServiceHandle):
    """The actors live until `stop`, the end of a `with` block, or the end of the job."""

    def __init__(
        self, actors: dict[str, Any], config: pb.ServerConfig, tls: Tls, retry_seconds: float
    ) -> None:
        super().__init__(list(actors), token=config.token, tls=tls, retry_seconds=retry_seconds)
        self.actors, self._by_address = list(actors.values()), actors
        self._stop_seconds = config.drain_seconds + _STOP_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def addresses(self) -> list[str]:
        """Where the replicas are now, for programs outside Ray. Waits for any that is away."""
        return [outcome(actor.address.remote().future()) for actor in self.actors]

    def client(self) -> Client:
        client = super().client()
        client._replicas = Following(grpc, self._by_address, **self._options)
        return client

    def async_client(self) -> AsyncClient:
        client = super().async_client()
        client._replicas = Following(grpc.aio, self._by_address, **self._options)
        return client

    def stop(self) -> None:
        """Lets the calls in flight end first."""
        stops = [actor.stop.options(max_task_retries=0).remote() for actor in self.actors]
        ray.wait(stops, num_returns=len(stops), timeout=self._stop_seconds)
        for actor in self.actors:
            ray.kill(actor)


class Replica:
    def __init__(self, config: pb.ServerConfig, index: int, folder: Path | None) -> None:
        """`folder` is the driver's, where relative paths start, if this is the driver's node."""
        if folder:
            os.chdir(folder)
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.getLogger("compaction").setLevel(logging.INFO)
        self._stack, self._node = ExitStack(), ray.util.get_node_ip_address()
        config.host = config.host or self._node
        config.port = config.port  # Unset becomes 0, a free port.
        for name in ("port", "http_port", "metrics_port"):
            if port := getattr(config, name):
                setattr(config, name, port + index)  # Replicas may share a node.
        self._started = self._start(config)

    def address(self) -> str:
        if isinstance(self._started, CompactionError):
            raise self._started
        host, _, port = self._started.rpartition(":")
        if host in ("0.0.0.0", "[::]"):
            host = f"[{self._node}]" if ":" in self._node else self._node
        return f"{host}:{port}"

    def stop(self) -> None:
        self._stack.close()

    def _start(self, config: pb.ServerConfig) -> str | CompactionError:
        from compaction.embedded import serving_in_thread  # Only these nodes need the server extra.

        while True:
            try:
                return self._stack.enter_context(serving_in_thread(config))
            except CompactionError as error:
                if not ray.get_runtime_context().was_current_actor_reconstructed:
                    return error
                # The config worked once, and Ray gives up on an actor whose constructor raises.
                logger.warning("Cannot start yet: %s", error)
                time.sleep(_RESTART_SECONDS)
