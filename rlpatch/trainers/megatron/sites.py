"""megatron-core's schedule and optimizer, which both trainers call."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.seams import Position, Rank, Schedule
from rlpatch.trainers.megatron.checkpoints import STATE_SITES
from rlpatch.trainers.megatron.ddp import MegatronReplicas
from rlpatch.trainers.megatron.logits import LOGITS_SITES
from rlpatch.trainers.megatron.schedule import MICRO_BATCH_SITES, SCHEDULES, schedule_sites
from rlpatch.trainers.torch import C10D, is_compiling

P2P = "megatron.core.pipeline_parallel.p2p_communication"
DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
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


def chunks_of(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]


def rank_of(role: str, where: Callable[[], Position], notes: Mapping[str, Any], policy: Callable[[], Any]) -> Rank:
    """`policy` gives the model once it has loaded, or None in a worker without one."""

    return Rank(role, where, None, notes, lambda: MegatronReplicas.of(chunks_of(policy())))


def replicas(call: UpstreamCall) -> MegatronReplicas | None:
    return MegatronReplicas.of(chunks_of(call.argument("model")))


def _schedule(call: UpstreamCall) -> Schedule:
    find = functools.partial(MegatronReplicas.of, chunks_of(call.argument("model")))
    return Schedule(not call.argument("forward_only"), call.argument("num_microbatches"), find)


def _staging(call: UpstreamCall) -> Callable[[], None]:
    """With MXFP8, weights are gathered through the gradients' buffer, and must be copied there first."""
    return getattr(call.args[0], "prepare_model_params_for_param_sync", lambda: None)


def config_of(model: Any) -> Any:
    return sys.modules["megatron.core.utils"].get_model_config(chunks_of(model)[0])


MEGATRON = Upstream(
    "megatron-core",
    "megatron.core",
    {
        **seams.SCHEDULE.at(*schedule_sites("model forward_only num_microbatches", _schedule)),
        **seams.WHOLE_SCHEDULE.at(*schedule_sites("model forward_only num_microbatches", _schedule)),
        **seams.MICRO_BATCHES.at(*MICRO_BATCH_SITES),
        **seams.ZERO_GRADIENTS.at(Site(f"{DDP}.zero_grad_buffer", read=lambda call: id(call.args[0]))),
        **seams.FORWARD.at(Site(f"{SCHEDULES}:forward_step", takes="forward_step_func model")),
        **seams.BACKWARD.at(Site(f"{SCHEDULES}:backward_step", takes="input_tensor output_tensor")),
        **seams.PIPELINE.at(
            Site(f"{P2P}:_communicate", "<0.14", "recv_prev recv_next"),
            Site(f"{P2P}:P2PCommunicator._communicate", ">=0.14", "recv_prev recv_next"),
        ),
        **seams.BUCKET_STATE.at(*STATE_SITES),
        **seams.LOGITS.at(*LOGITS_SITES),
        **seams.GRAD_SYNC.at(
            Site("megatron.core.distributed.finalize_model_grads:finalize_model_grads", takes="model")
        ),
        **seams.GRAD_NORM.at(
            Site("megatron.core.optimizer.clip_grads:get_grad_norm_fp32", takes="grads_for_norm"),
            Site("megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32", takes="parameters"),
        ),
        **seams.OPTIMIZER.at(
            *(
                Site(f"{OPTIMIZER}:{kind}Optimizer.step", read=_staging)
                for kind in ("Chained", "MixedPrecision", "FP32")
            ),
            # With an MTP head, SkyRL has a step of its own, which calls this.
            Site(f"{OPTIMIZER}:ChainedOptimizer.step_with_ready_grads", read=_staging),
        ),
    },
    bypass=is_compiling,
)
