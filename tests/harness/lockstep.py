"""Run a trainer's driver code without Ray: every forked rank runs it, in lockstep.

A call to an actor runs only in that actor's rank, and `ray.get` broadcasts the result. The trainer's
own dispatch and collection code is then exercised as it is.
"""

import asyncio
import inspect
import os
import pickle
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ray
import torch.distributed as dist


@dataclass(frozen=True)
class Reference:
    """The result of a call to an actor, in place of Ray's `ObjectRef`."""

    rank: int
    value: object  # known only in that rank


class Actor:
    """A handle on one rank's worker, in place of Ray's `ActorHandle`."""

    def __init__(self, rank: int, worker: object) -> None:
        self._rank, self._worker = rank, worker

    def __getattr__(self, method: str) -> SimpleNamespace:
        def remote(*args: Any, **kwargs: Any) -> Reference:
            if self._rank != int(os.environ["RANK"]):
                return Reference(self._rank, None)
            args, kwargs = pickle.loads(pickle.dumps((args, kwargs)))  # a worker gets copies
            if method == "__ray_call__":  # every Ray actor has this
                return Reference(self._rank, args[0](self._worker, *args[1:]))
            result = getattr(self._worker, method)(*args, **kwargs)
            return Reference(self._rank, asyncio.run(result) if inspect.iscoroutine(result) else result)

        return SimpleNamespace(remote=remote)


def actors_of(worker: object) -> list[Actor]:
    """Return handles on all the ranks' workers, given this rank's, and make `ray.get` understand their results."""
    vars(ray).update(get=_get, put=lambda value: value)
    return [Actor(rank, worker) for rank in range(int(os.environ["WORLD_SIZE"]))]


def _get(references: Any, **_: object) -> Any:
    if isinstance(references, list):
        return [_get(reference) for reference in references]
    if not isinstance(references, Reference):
        return references
    box = [references.value]
    dist.broadcast_object_list(box, references.rank)
    return box[0]
