"""megatron-core's schedule and optimizer, which both trainers call."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rlpatch.core import Call, Seam, Site, Upstream
from rlpatch.core.seams import BudgetSetting, Packing, Padding, Position, Schedule
from rlpatch.trainers.megatron_ddp import MegatronReplicas
from rlpatch.trainers.megatron_logits import LOGITS_SITES
from rlpatch.trainers.torch import C10D, is_compiling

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


def chunks_of(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]


def replicas(call: Call) -> MegatronReplicas | None:
    return MegatronReplicas.of(chunks_of(call.argument("model")))


def _schedule(call: Call) -> Schedule:
    find = functools.partial(MegatronReplicas.of, chunks_of(call.argument("model")))
    return Schedule(not call.argument("forward_only"), call.argument("num_microbatches"), find)


def _staging(call: Call) -> Callable[[], None]:
    """With MXFP8, weights are gathered through the gradients' buffer, and must be copied there first."""
    return getattr(call.args[0], "prepare_model_params_for_param_sync", lambda: None)


def virtual_pipeline_multiple() -> int:
    state: Any = sys.modules["megatron.core.parallel_state"]
    virtual = (state.get_virtual_pipeline_model_parallel_world_size() or 1) > 1
    return int(state.get_pipeline_model_parallel_world_size()) if virtual else 1


def model_grouping(settings: Mapping[str, Any], has_experts: bool, training: bool) -> str | None:
    """What in the model itself depends on the micro-batch. `settings` are TransformerConfig fields."""
    if has_experts and settings.get("moe_expert_capacity_factor") is not None:
        return "an expert capacity drops tokens by micro-batch"
    if not training:
        return None
    balancing = settings.get("moe_router_load_balancing_type")
    weighted = settings.get("moe_aux_loss_coeff") != 0 or balancing == "sinkhorn"
    if has_experts and balancing not in ("none", ["none"]) and weighted:
        return "the MoE router's balancing is computed for each micro-batch"
    if has_experts and settings.get("moe_z_loss_coeff"):
        return "the MoE router's z-loss is a mean over each micro-batch"
    return "the MTP loss is a mean over each micro-batch" if settings.get("mtp_num_layers") else None


def config_of(model: Any) -> Any:
    return sys.modules["megatron.core.utils"].get_model_config(chunks_of(model)[0])


def packing(
    model: Any, training: bool, loss_grouping: str | None, budget: BudgetSetting | None, padding: Padding
) -> Packing:
    config = config_of(model)
    grouping = model_grouping(vars(config), bool(config.num_moe_experts), training)
    return Packing(grouping or (loss_grouping if training else None), padding, budget)


MEGATRON = Upstream(
    "megatron-core",
    "megatron.core",
    {
        Seam.SCHEDULE: [
            Site(f"{SCHEDULES}:forward_backward_{kind}", takes="model forward_only num_microbatches", read=_schedule)
            for kind in ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
        ],
        Seam.FORWARD: [Site(f"{SCHEDULES}:forward_step", takes="forward_step_func model")],
        Seam.BACKWARD: [Site(f"{SCHEDULES}:backward_step", takes="input_tensor output_tensor")],
        Seam.PIPELINE: [
            Site(f"{P2P}:_communicate", "<0.14", "recv_prev recv_next"),
            Site(f"{P2P}:P2PCommunicator._communicate", ">=0.14", "recv_prev recv_next"),
        ],
        Seam.LOGITS: LOGITS_SITES,
        Seam.GRAD_SYNC: [Site("megatron.core.distributed.finalize_model_grads:finalize_model_grads", takes="model")],
        Seam.GRAD_NORM: [
            Site("megatron.core.optimizer.clip_grads:get_grad_norm_fp32", takes="grads_for_norm"),
            Site("megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32", takes="parameters"),
        ],
        Seam.OPTIMIZER: [
            Site(f"{OPTIMIZER}:{kind}Optimizer.step", read=_staging) for kind in ("Chained", "MixedPrecision", "FP32")
        ],
    },
    bypass=is_compiling,
)
