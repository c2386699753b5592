"""megatron-core's schedule and optimizer, which both trainers call."""

import sys
from typing import Any

from rlpatch.core import Call, Seam, Site, Upstream
from rlpatch.core.seams import Position, Schedule
from rlpatch.trainers.torch import C10D

SCHEDULES = "megatron.core.pipeline_parallel.schedules"
P2P = "megatron.core.pipeline_parallel.p2p_communication"
OPTIMIZER = "megatron.core.optimizer.optimizer"


def position() -> Position:
    state: Any = sys.modules["megatron.core.parallel_state"]
    return Position(
        rank=sys.modules[C10D].get_rank(),
        dp=state.get_data_parallel_rank(),
        tp=state.get_tensor_model_parallel_rank(),
        pp=state.get_pipeline_model_parallel_rank(),
        cp=state.get_context_parallel_rank(),
    )


def _schedule(call: Call) -> Schedule:
    return Schedule(training=not call.argument("forward_only"), micro_batches=call.argument("num_microbatches"))


MEGATRON = Upstream(
    "megatron-core",
    "megatron.core",
    {
        Seam.SCHEDULE: [
            Site(f"{SCHEDULES}:forward_backward_{kind}", takes="forward_only num_microbatches", read=_schedule)
            for kind in ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
        ],
        Seam.FORWARD: [Site(f"{SCHEDULES}:forward_step", takes="forward_step_func model")],
        Seam.BACKWARD: [Site(f"{SCHEDULES}:backward_step", takes="input_tensor output_tensor")],
        Seam.PIPELINE: [
            Site(f"{P2P}:_communicate", "<0.14", "recv_prev recv_next"),
            Site(f"{P2P}:P2PCommunicator._communicate", ">=0.14", "recv_prev recv_next"),
        ],
        Seam.GRAD_SYNC: [Site("megatron.core.distributed.finalize_model_grads:finalize_model_grads", takes="model")],
        Seam.GRAD_NORM: [
            Site("megatron.core.optimizer.clip_grads:get_grad_norm_fp32", takes="grads_for_norm"),
            Site("megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32", takes="parameters"),
        ],
        Seam.OPTIMIZER: [Site(f"{OPTIMIZER}:{kind}Optimizer.step") for kind in ("Chained", "MixedPrecision", "FP32")],
    },
)
