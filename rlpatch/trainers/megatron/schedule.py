"""Megatron's schedules, as a place where the trainer's micro-batches can be swapped for others."""

import contextlib
import copy
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from rlpatch.core import Site, UpstreamCall
from rlpatch.planning.regrouping import Pipeline
from rlpatch.seams import MicroBatches

Facts = TypeVar("Facts")
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
KINDS = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
STATE = "megatron.core.parallel_state"
TRAINERS_OWN = "rlpatch_wraps"  # an attribute of a forward function that knows its micro-batches by number


def schedule_sites(takes: str, read: Callable[[UpstreamCall], Facts]) -> list[Site[Facts]]:
    return [Site(f"{SCHEDULES}:forward_backward_{kind}", takes=takes, read=read) for kind in KINDS]


def _pipeline(model: Any) -> Pipeline:
    chunks = model if isinstance(model, list) else [model]
    stages = sys.modules[STATE].get_pipeline_model_parallel_world_size()
    config = sys.modules["megatron.core.utils"].get_model_config(chunks[0])
    return Pipeline(stages, len(chunks), config.microbatch_group_size_per_vp_stage if len(chunks) > 1 else 1)


def _run(call: UpstreamCall, micro_batches: list[Any], with_loss: Callable[[int, Any], Any]) -> Any:
    given, forward = call.argument("data_iterator"), call.argument("forward_step_func")

    def forward_step(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        number = len(micro_batches) - operator.length_hint(iterator)
        output, loss = forward(iterator, *args, **kwargs)
        return output, with_loss(number, loss)

    vars(forward_step)[TRAINERS_OWN] = forward
    call.replace(
        "data_iterator", [iter(micro_batches) for _ in given] if isinstance(given, list) else iter(micro_batches)
    )
    call.replace("num_microbatches", len(micro_batches))
    with _forwarding(call, forward_step):
        return call.proceed()


@contextlib.contextmanager
def _forwarding(call: UpstreamCall, forward_step: Callable[..., Any]) -> Iterator[None]:
    """Only for the block: it refers to the call, and that cycle would keep the rows until the next collection."""
    own = call.argument("forward_step_func")
    call.replace("forward_step_func", forward_step)
    try:
        yield
    finally:
        call.replace("forward_step_func", own)


def _telling(call: UpstreamCall, tell: Callable[[Any], None]) -> AbstractContextManager[None]:
    forward = call.argument("forward_step_func")

    def forward_step(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        tell(next(copy.copy(iterator)))
        return forward(iterator, *args, **kwargs)

    return _forwarding(call, forward_step)


def _micro_batches(call: UpstreamCall) -> MicroBatches:
    given = call.argument("data_iterator")
    stock = list(copy.copy(given[0] if isinstance(given, list) else given))

    def probe(micro_batch: Any, tell: Callable[[Any], None], with_loss: Callable[[int, Any], Any]) -> None:
        other = call.again()
        forward = other.argument("forward_step_func")
        other.replace("forward_step_func", getattr(forward, TRAINERS_OWN, forward))
        other.replace("forward_only", True)
        with sys.modules["torch"].no_grad(), _telling(other, tell):
            _run(other, [micro_batch] * pipeline.multiple, with_loss)

    def watch(tell: Callable[[Any], None]) -> Any:
        with _telling(call, tell):
            return call.proceed()

    pipeline = _pipeline(call.argument("model"))
    # Megatron makes this group unless it is told not to. Using it costs no device memory, and waits for no device.
    peers = vars(sys.modules[STATE]).get("_DATA_PARALLEL_GROUP_GLOO")
    return MicroBatches(stock, pipeline, peers, functools.partial(_run, call), watch, probe)


MICRO_BATCH_SITES = schedule_sites(
    "forward_step_func data_iterator model num_microbatches forward_only", _micro_batches
)
