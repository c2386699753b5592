"""Megatron's asynchronous saves. A process of each rank writes its shards, and finalizing then adds the metadata.

Without that metadata a checkpoint cannot be loaded.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rlpatch.core import Site
from rlpatch.core.bindings import names_in, swapped

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

STRATEGIES = "megatron.core.dist_checkpointing.strategies"
WRITERS = (f"{STRATEGIES}.filesystem_async", "nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async")
RESULTS_QUEUE = ("_get_write_results_queue", "get_write_results_queue")  # renamed in megatron-core 0.17


def finalize(queue: AsyncCallsQueue, *, wait: bool) -> bool:
    """Finalize the saves that every rank has written, and return whether none is left. This is a collective."""
    queue.maybe_finalize_async_calls(blocking=wait)
    return not queue.get_num_unfinalized_calls()


@contextlib.contextmanager
def noting_queues() -> Iterator[list[AsyncCallsQueue]]:
    """Collect the queues that start a write in the block. verl 0.8 keeps no reference to its own."""
    queues: list[AsyncCallsQueue] = []
    if (module := sys.modules.get(f"{STRATEGIES}.async_utils")) is None:
        yield queues
        return
    schedule = module.AsyncCallsQueue.schedule_async_request

    def note_and_schedule(queue: AsyncCallsQueue, *args: Any, **kwargs: Any) -> object:
        if queue not in queues:
            queues.append(queue)
        return schedule(queue, *args, **kwargs)

    with swapped(module.AsyncCallsQueue, "schedule_async_request", note_and_schedule):
        yield queues


@contextlib.contextmanager
def separate_results() -> Iterator[None]:
    """Give each write that is prepared in the block its own queue for its results.

    Megatron has one for all. verl starts several writes at once, so each would be finalized with the file offsets of
    whichever ended first.
    """

    def new_queue(shared_queue: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        return shared_queue(*args, **kwargs)._manager.Queue()

    with contextlib.ExitStack() as stack:
        for writer in map(sys.modules.get, WRITERS):
            for name in names_in(writer).keys() & RESULTS_QUEUE:
                stack.enter_context(swapped(writer, name, functools.partial(new_queue, getattr(writer, name))))
        yield


def loop_of(trainer: object, method: str) -> tuple[Site[None], object]:
    """Return the site of a trainer's loop, and its class."""
    kind = type(trainer)
    return Site(f"{kind.__module__}:{kind.__qualname__}.{method}"), kind
