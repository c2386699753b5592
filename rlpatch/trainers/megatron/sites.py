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
from rlpatch.trainers.megatron.sharing import is_random
from rlpatch.trainers.megatron.trials import MegatronTrials
from rlpatch.trainers.torch import C10D, is_compiling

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


def dp_size() -> int:
    return int(sys.modules["megatron.core.parallel_state"].get_data_parallel_world_size())


def chunks_of(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]


def rank_of(role: str, where: Callable[[], Position], notes: Mapping[str, Any], policy: Callable[[], Any]) -> Rank:
    """`policy` gives the model once it has loaded, or None in a worker without one."""

    def of_policy(make: Callable[[list[Any]], Any]) -> Callable[[], Any]:
        return lambda: make(chunks_of(policy()))

    return Rank(role, where, None, notes, *map(of_policy, (MegatronReplicas.of, is_random, MegatronTrials.of)))


def replicas(call: UpstreamCall) -> MegatronReplicas | None:
    return MegatronReplicas.of(chunks_of(call.argument("model")))


def _schedule(call: UpstreamCall) -> Schedule:
    find = functools.partial(MegatronReplicas.of, chunks_of(call.argument("model")))
    return Schedule(not call.argument("forward_only"), call.argument("num_microbatches"), find)


def _staging(call: UpstreamCall) -> Callable[[], None]:
    """With MXFP8, weights are gathered through the gradients' buffer, and must be copied there first."""
    return getattr(call.args[0], "prepare_model_params_for_param_sync", lambda: None)


def virtual_pipeline_multiple() -> int:
    state: Any = sys.modules["megatron.core.parallel_state"]
    virtual = (state.get_virtual_pipeline_model_parallel_world_size() or 1) > 1
    return int(state.get_pipeline_model_parallel_world_size()) if virtual else 1


def config_of(model: Any) -> Any:
    return sys.modules["megatron.core.utils"].get_model_config(chunks_of(model)[0])


MEGATRON = Upstream(
    "megatron-core",
    "megatron.core",
    {
        **seams.SCHEDULE.at(*schedule_sites("model forward_only num_microbatches", _schedule)),
        **seams.SHARE.at(*MICRO_BATCH_SITES),
        **seams.REGROUP.at(*MICRO_BATCH_SITES),
        **seams.REBUDGET.at(*MICRO_BATCH_SITES),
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
        **seams.LEARNING_RATE.at(Site("megatron.core.optimizer_param_scheduler:OptimizerParamScheduler.step")),
        **seams.OPTIMIZER.at(
            *(
                Site(f"{OPTIMIZER}:{kind}Optimizer.step", read=_staging)
                for kind in ("Chained", "MixedPrecision", "FP32")
            ),
            # With an MTP head, SkyRL has a step of its own, which calls this.
            Site(f"{OPTIMIZER}:ChainedOptimizer.step_with_ready_grads", read=_staging),
        ),
        **seams.PREPARE_GRADIENTS.at(Site(f"{OPTIMIZER}:ChainedOptimizer.prepare_grads")),
    },
    bypass=is_compiling,
)
