"""Megatron's schedules, as a place where the trainer's micro-batches can be swapped for others."""

import contextlib
import copy
import functools
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rlpatch.batching.interfaces import ForwardStep, Loss, MicroBatch, Pipeline
from rlpatch.core import Site, UpstreamCall

Facts = TypeVar("Facts")
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
KINDS = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
STATE = "megatron.core.parallel_state"


def schedule_sites(takes: str, read: Callable[[UpstreamCall], Facts]) -> list[Site[Facts]]:
    return [Site(f"{SCHEDULES}:forward_backward_{kind}", takes=takes, read=read) for kind in KINDS]


@dataclass
class MegatronSchedule:
    """See `rlpatch.batching.interfaces.Schedule`."""

    call: UpstreamCall

    @functools.cached_property
    def micro_batches(self) -> list[MicroBatch]:
        given = self.call.argument("data_iterator")
        return list(copy.copy(given[0] if isinstance(given, list) else given))

    @functools.cached_property
    def _chunks(self) -> list[Any]:
        model = self.call.argument("model")
        return model if isinstance(model, list) else [model]

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        stages, chunks = sys.modules[STATE].get_pipeline_model_parallel_world_size(), len(self._chunks)
        config = sys.modules["megatron.core.utils"].get_model_config(self._chunks[0])
        return Pipeline(stages, chunks, config.microbatch_group_size_per_vp_stage if chunks > 1 else 1)

    @property
    def dp_group(self) -> Any:
        # Megatron makes this group unless it is told not to. Using it costs no device memory, and waits for no device.
        return vars(sys.modules[STATE]).get("_DATA_PARALLEL_GROUP_GLOO")

    @property
    def dp_size(self) -> int:
        return int(sys.modules[STATE].get_data_parallel_world_size())

    @property
    def training(self) -> bool:
        return not self.call.argument("forward_only")

    @property
    def reports_outputs(self) -> bool:
        state = sys.modules[STATE]
        return bool(state.get_tensor_model_parallel_rank() == state.get_context_parallel_rank() == 0)

    @property
    def forward_step(self) -> ForwardStep:
        function: ForwardStep = self.call.argument("forward_step_func")
        return function

    def run(
        self,
        micro_batches: list[MicroBatch],
        *,
        forward_only: bool = False,
        forward_step: ForwardStep | None = None,
        before_forward: Callable[[int], None] | None = None,
        wrap_loss: Callable[[int, Loss], Loss] | None = None,
    ) -> list[Any]:
        trainers_step = forward_step or self.forward_step

        def numbered_step(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            index = len(micro_batches) - operator.length_hint(iterator)
            if before_forward:
                before_forward(index)
            output, loss = trainers_step(iterator, *args, **kwargs)
            return output, wrap_loss(index, loss) if wrap_loss else loss

        call, given = self.call.again(), self.call.argument("data_iterator")
        call.replace(
            "data_iterator", [iter(micro_batches) for _ in given] if isinstance(given, list) else iter(micro_batches)
        )
        call.replace("num_microbatches", len(micro_batches))
        call.replace("forward_step_func", numbered_step if before_forward or wrap_loss else trainers_step)
        call.replace("forward_only", forward_only or not self.training)
        _forget_replayed_routes()
        with sys.modules["torch"].no_grad() if forward_only else contextlib.nullcontext():
            return list(call.proceed())


def _forget_replayed_routes() -> None:
    """Recomputation takes each micro-batch's routes from a queue, in which an earlier run may have left its own."""
    for name in ("megatron.core.transformer.moe.router_replay", "verl.utils.megatron.router_replay_patch"):
        if replay := getattr(sys.modules.get(name), "RouterReplay", None):
            routers = getattr(replay, "global_router_replay_instances", None) or getattr(replay, "router_instances", ())
            for router in routers:
                if router.replay_backward_list:
                    router.clear_indices()


MICRO_BATCH_SITES = schedule_sites(
    "forward_step_func data_iterator model num_microbatches forward_only", MegatronSchedule
)
