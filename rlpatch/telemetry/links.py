"""The ways from a process to the collector."""

import threading
from concurrent.futures import Future
from typing import Any, Protocol

from rlpatch.core.messages import tell
from rlpatch.telemetry.collector import Collector, Delivery, Reply, Watch
from rlpatch.telemetry.rows import Destination


class Link(Protocol):
    def send(self, batch: Delivery) -> Future[Reply]: ...

    def close(self) -> None: ...


class FileLink:
    """Without Ray, each process appends to the record itself."""

    def __init__(self, destination: Destination, announce: bool, watch: Watch | None = None) -> None:
        self._collector = Collector(destination, watch)
        self._announcement = f"recording to {destination.path}" if announce else None

    def send(self, batch: Delivery) -> Future[Reply]:
        if self._announcement and batch.rows:
            tell(self._announcement)
            self._announcement = None
        reply: Future[Reply] = Future()
        reply.set_result(self._collector.receive(batch))
        return reply

    def close(self) -> None:
        pass


class RayLink:
    """Finds the job's collector actor by name. Given a destination, it starts one if there is none."""

    def __init__(self, destination: Destination | None = None, watch: Watch | None = None) -> None:
        self._destination, self._watch = destination, watch
        self._actor: Any = None
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        context = ray.get_runtime_context()
        name = f"rlpatch-collector-{context.get_job_id()}"
        if self._destination is None:
            self._actor = ray.get_actor(name)
            return
        # On this node, so that the record is where the job was started, even with no shared disk.
        here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
        actor_class: Any = ray.remote(Collector)
        options = actor_class.options(name=name, get_if_exists=True, num_cpus=0, scheduling_strategy=here)
        self._actor = options.remote(self._destination, self._watch, under_ray=True)

    def send(self, batch: Delivery) -> Future[Reply]:
        with self._lock:
            if self._closed:  # Ray ends a process that calls it after shutdown
                raise ConnectionError("Ray has shut down")
            if self._actor is None:
                self.open()
            reply: Future[Reply] = self._actor.receive.remote(batch).future()
            return reply

    def close(self) -> None:
        if self._lock.acquire(timeout=5):
            self._lock.release()
        self._closed = True
