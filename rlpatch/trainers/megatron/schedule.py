"""Wrap Megatron's schedules, where the trainer's micro-batches can be swapped for others."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from rlpatch.batching.interfaces import ForwardStep, Loss, LossResult, MicroBatch, Pipeline
from rlpatch.core import Site, UpstreamCall

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn import Module

Facts = TypeVar("Facts")
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
KINDS = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
STATE = "megatron.core.parallel_state"


def schedule_sites(takes: str, read: Callable[[UpstreamCall], Facts]) -> list[Site[Facts]]:
    """Return a site for each of Megatron's three schedules, which must take the arguments named in `takes`."""
    return [Site(f"{SCHEDULES}:forward_backward_{kind}", takes=takes, read=read) for kind in KINDS]


@dataclass
class MegatronSchedule:
    """One call of a schedule. It implements `rlpatch.batching.interfaces.Schedule`."""

    call: UpstreamCall

    @functools.cached_property
    def micro_batches(self) -> list[MicroBatch]:
        """Return the trainer's micro-batches, from a copy of its iterator so that stock can still run them."""
        given = self.call.argument("data_iterator")
        return list(copy.copy(given[0] if isinstance(given, list) else given))

    @functools.cached_property
    def _chunks(self) -> list[Module]:
        model = self.call.argument("model")
        return model if isinstance(model, list) else [model]

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """Return the pipeline's stages and virtual stages, and the multiple that interleaving needs."""
        stages, chunks = sys.modules[STATE].get_pipeline_model_parallel_world_size(), len(self._chunks)
        config = sys.modules["megatron.core.utils"].get_model_config(self._chunks[0])
        return Pipeline(stages, chunks, config.microbatch_group_size_per_vp_stage if chunks > 1 else 1)

    @property
    def stage(self) -> int:
        """Return this rank's pipeline stage."""
        return int(sys.modules[STATE].get_pipeline_model_parallel_rank())

    @property
    def dp_group(self) -> ProcessGroup | None:
        """Return the DP ranks' gloo group, which Megatron makes unless it is told not to."""
        # Using this group costs no device memory, and waits for no device.
        return vars(sys.modules[STATE]).get("_DATA_PARALLEL_GROUP_GLOO")

    @property
    def dp_size(self) -> int:
        """Return the number of DP ranks, not counting CP."""
        return int(sys.modules[STATE].get_data_parallel_world_size())

    @property
    def training(self) -> bool:
        """Return whether the trainer called the schedule without `forward_only`."""
        return not self.call.argument("forward_only")

    @property
    def reports_outputs(self) -> bool:
        """Return whether this is TP rank 0 and CP rank 0, whose outputs the driver collects."""
        state = sys.modules[STATE]
        return bool(state.get_tensor_model_parallel_rank() == state.get_context_parallel_rank() == 0)

    @property
    def forward_step(self) -> ForwardStep:
        """Return the `forward_step_func` that the trainer gave the schedule."""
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
    ) -> list[LossResult]:
        """Call Megatron's schedule on these micro-batches, with the trainer's other arguments."""
        trainers_step = forward_step or self.forward_step

        def numbered_step(iterator: Iterator[MicroBatch], *args: Any, **kwargs: Any) -> Any:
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
    """Empty router replay's queues, from which recomputation would otherwise take an earlier run's routes."""
    for name in ("megatron.core.transformer.moe.router_replay", "verl.utils.megatron.router_replay_patch"):
        if replay := getattr(sys.modules.get(name), "RouterReplay", None):
            routers = getattr(replay, "global_router_replay_instances", None) or getattr(replay, "router_instances", ())
            for router in routers:
                if router.replay_backward_list:
                    router.clear_indices()


MICRO_BATCH_SITES = schedule_sites(
    "forward_step_func data_iterator model num_microbatches forward_only", MegatronSchedule
)
