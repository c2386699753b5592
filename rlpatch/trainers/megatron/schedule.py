"""Megatron's schedules, as a place where the trainer's micro-batches can be swapped for others."""

import copy
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from rlpatch.core import Site, UpstreamCall
from rlpatch.planning.regrouping import Pipeline
from rlpatch.seams import MicroBatches

Facts = TypeVar("Facts")
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
KINDS = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
STATE = "megatron.core.parallel_state"


def schedule_sites(takes: str, read: Callable[[UpstreamCall], Facts]) -> list[Site[Facts]]:
    return [Site(f"{SCHEDULES}:forward_backward_{kind}", takes=takes, read=read) for kind in KINDS]


def _pipeline(model: Any) -> Pipeline:
    chunks = model if isinstance(model, list) else [model]
    stages = sys.modules[STATE].get_pipeline_model_parallel_world_size()
    config = sys.modules["megatron.core.utils"].get_model_config(chunks[0])
    return Pipeline(stages, len(chunks), config.microbatch_group_size_per_vp_stage if len(chunks) > 1 else 1)


def _micro_batches(call: UpstreamCall) -> MicroBatches:
    given, forward = call.argument("data_iterator"), call.argument("forward_step_func")
    stock = list(copy.copy(given[0] if isinstance(given, list) else given))

    def run(micro_batches: list[Any], with_loss: Callable[[int, Any], Any]) -> Any:
        def forward_step(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            number = len(micro_batches) - operator.length_hint(iterator)
            output, loss = forward(iterator, *args, **kwargs)
            return output, with_loss(number, loss)

        iterators = [iter(micro_batches) for _ in given] if isinstance(given, list) else iter(micro_batches)
        call.replace("data_iterator", iterators)
        call.replace("num_microbatches", len(micro_batches))
        call.replace("forward_step_func", forward_step)
        return call.proceed()

    # Megatron makes this group unless it is told not to. Using it costs no device memory, and waits for no device.
    peers = vars(sys.modules[STATE]).get("_DATA_PARALLEL_GROUP_GLOO")
    return MicroBatches(stock, _pipeline(call.argument("model")), peers, run)


MICRO_BATCH_SITES = schedule_sites("forward_step_func data_iterator model num_microbatches", _micro_batches)
