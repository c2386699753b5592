"""Carry a process's entries to the collector: directly, or through Ray."""

import threading
from concurrent.futures import Future
from typing import Any, Protocol

from rlpatch.core.messages import tell
from rlpatch.telemetry.collector import Collector, Delivery, Reply, Watch
from rlpatch.telemetry.hangs.watchdog import Limits
from rlpatch.telemetry.rows import Destination


class Link(Protocol):
    """A connection to the collector."""

    def send(self, delivery: Delivery) -> Future[Reply]:
        """Start a delivery, and return the future of the collector's reply."""

    def close(self) -> None:
        """End the connection. Nothing is sent after this."""


class FileLink:
    """The link without Ray: each process has its own collector, and appends to the record itself."""

    def __init__(self, destination: Destination, announce: bool, watch: Watch | None = None) -> None:
        self._collector = Collector(destination, watch)
        self._announcement = f"recording to {destination.path}" if announce else None

    def send(self, delivery: Delivery) -> Future[Reply]:
        """Write the delivery now, and return a finished future. The first one may announce the path."""
        if self._announcement and delivery.entries:
            tell(self._announcement)
            self._announcement = None
        reply: Future[Reply] = Future()
        reply.set_result(self._collector.receive(delivery))
        return reply

    def close(self) -> None:
        """Do nothing, since the file is closed after each write."""


class RayLink:
    """Finds the job's collector actor by name. Given a destination, it starts one if there is none."""

    def __init__(
        self, destination: Destination | None = None, watch: Watch | None = None, hang_limits: Limits | None = None
    ) -> None:
        self._destination, self._watch, self._hang_limits = destination, watch, hang_limits
        self._actor: Any = None
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        """Find or start the collector actor. Ray must be initialised."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        context = ray.get_runtime_context()
        name = f"rlpatch-collector-{context.get_job_id()}"
        if self._destination is None:
            self._actor = ray.get_actor(name)
            return
        # On this node, so that the record is where the job was started, even with no shared disk.
        this_node = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
        actor_class: Any = ray.remote(Collector)
        options = actor_class.options(name=name, get_if_exists=True, num_cpus=0, scheduling_strategy=this_node)
        self._actor = options.remote(self._destination, self._watch, under_ray=True, hang_limits=self._hang_limits)

    def send(self, delivery: Delivery) -> Future[Reply]:
        """Call the actor without waiting, and return the future of its reply."""
        with self._lock:
            if self._closed:  # Ray ends a process that calls it after shutdown
                raise ConnectionError("Ray has shut down")
            if self._actor is None:
                self.open()
            reply: Future[Reply] = self._actor.receive.remote(delivery).future()
            return reply

    def close(self) -> None:
        """Refuse further deliveries, after giving one that is under way a few seconds."""
        if self._lock.acquire(timeout=5):
            self._lock.release()
        self._closed = True
