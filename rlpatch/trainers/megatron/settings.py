"""What Megatron's own settings mean for a job, whichever trainer hands them on."""

from collections.abc import Callable, Mapping
from typing import Any

from rlpatch.core import Cause, StandDown
from rlpatch.job import Job, Overlap
from rlpatch.seams import Setup

Set = Callable[[str, object], None]
SPLITS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
ROUTER = ("moe_expert_capacity_factor", "moe_router_load_balancing_type", "moe_aux_loss_coeff", "moe_z_loss_coeff")
BIAS = ("moe_router_enable_expert_bias", "moe_router_bias_update_rate")
RANDOM = ("hidden_dropout", "attention_dropout", "moe_input_jitter_eps")
UNSHARED = {
    **dict.fromkeys(RANDOM, "each token draws random numbers of its own, as for dropout"),
    **dict.fromkeys(("moe_enable_routing_replay", "enable_routing_replay"), "the router replays each row's own routes"),
    "overlap_moe_expert_parallel_comm": "overlap_moe_expert_parallel_comm runs the layers by a schedule of its own",
    **dict.fromkeys(("enable_cuda_graph", "external_cuda_graph"), "CUDA graphs need fixed shapes"),
}
DELAYED_WGRAD = ("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
LATE_GRADIENTS = (*DELAYED_WGRAD, "defer_embedding_wgrad_compute")
FROZEN_TOWER = ("freeze_vision_model", "freeze_vision_projection")


def overlap_of(job: Job) -> Overlap:
    keys = (f"{job.ddp_key}.overlap_grad_reduce", f"{job.ddp_key}.overlap_param_gather")
    values = map(job.get, (*keys, f"{job.transformer_key}.tp_comm_overlap"))
    grad_reduce, param_gather, tensor_parallel = (None if value is None else bool(value) for value in values)
    late = next((name for name in LATE_GRADIENTS if job.get(f"{job.transformer_key}.{name}")), None)
    return Overlap(grad_reduce, param_gather, tensor_parallel, late)


def setup_of(
    job: Job,
    virtual_stages: int | None,
    given: Mapping[str, Any],
    set_ddp: Set,
    set_model: Set,
    note: Callable[[str], None] = lambda _: None,
) -> Setup:
    """`given` is the user's DDP settings, which stand."""

    def overlap_gradients(param_gather: bool, bucket_size: int) -> None:
        wanted = {"overlap_grad_reduce": True, "overlap_param_gather": param_gather}
        # Megatron refuses a size beside a count.
        for key, value in (wanted | ({} if "num_buckets" in given else {"bucket_size": bucket_size})).items():
            if value and key not in given:
                set_ddp(key, value)

    def overlap_pipeline() -> None:
        set_model("overlap_p2p_comm", True)
        set_model("batch_p2p_comm", False)

    return Setup(job, overlap_gradients, overlap_pipeline if (virtual_stages or 1) > 1 else None, note)


def foreseen_model(job: Job, section: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """TransformerConfig's fields, before the model is loaded. A model that cannot be read is taken to have experts."""
    defaults = {**job.model.router, **defaults}
    names = (
        *ROUTER,
        *FROZEN_TOWER,
        *BIAS,
        *UNSHARED,
        "mtp_num_layers",
        "calculate_per_token_loss",
        "fp8",
        "fp8_recipe",
    )
    settings = {name: job.get(f"{section}.{name}", defaults.get(name)) for name in names}
    has_experts = job.model.has_experts or not job.model.config
    settings |= {"num_moe_experts": has_experts, "is_hybrid_model": job.model.has_mamba}
    if job.model.has_deepstack:
        is_split = job.get(f"{section}.sequence_parallel", defaults.get("sequence_parallel", True))
        settings |= {"deepstack_visual_indexes": True, "sequence_parallel": is_split and job.vocabulary_split > 1}
    return settings | {"context_parallel_size": job.sequence_split}


def _has_experts(settings: Mapping[str, Any]) -> bool:
    """Bridges give a hybrid model a number of experts even if none of its layers has any."""
    layers = settings.get("hybrid_layer_pattern") or settings.get("hybrid_override_pattern") or "E"
    return bool(settings.get("num_moe_experts")) and "E" in str(layers)


def why_micro_batches_cannot_move(settings: Mapping[str, Any]) -> StandDown | None:
    if _has_experts(settings) and "global_aux_loss" in str(settings.get("moe_router_load_balancing_type")):
        return StandDown("the MoE router's global_aux_loss couples the micro-batches that run at the same time")
    return None


def every_token_counts(settings: Mapping[str, Any]) -> StandDown | None:
    """In training, also one that is not in the loss, or that is a copy of another."""
    has_bias, rate = map(settings.get, BIAS)
    if _has_experts(settings) and has_bias and rate != 0:
        return StandDown("the MoE router's bias is updated from the count of every token", f"{BIAS[1]}=0")
    return None


def why_prefixes_differ(settings: Mapping[str, Any], training: bool, joins_rows: bool) -> StandDown | None:
    """An MTP head sees the rows whole, and Qwen3-VL's tower is dealt with first."""
    if settings.get("deepstack_visual_indexes"):
        return StandDown(
            "the vision tower also feeds the first layers, by each token's place", cause=Cause.UNKNOWN_CODE
        )
    if reason := next((reason for name, reason in UNSHARED.items() if settings.get(name)), None):
        return StandDown(reason)
    if settings.get("fp8") and not any(kind in str(settings.get("fp8_recipe")) for kind in ("blockwise", "mxfp8")):
        return StandDown("FP8 scales each tensor as a whole, and the gradients of shared tokens are larger")
    in_model = model_grouping({**settings, "mtp_num_layers": None}, training, joins_rows)
    return in_model or (every_token_counts(settings) if training else None)


def model_grouping(settings: Mapping[str, Any], training: bool, joins_rows: bool) -> StandDown | None:
    """What in the model itself depends on the micro-batch. `settings` are TransformerConfig's fields.

    With `joins_rows`, the trainer packs rows end to end, and leaves out the `total_tokens` that Mamba parts them by.
    """
    if joins_rows and settings.get("is_hybrid_model"):
        return StandDown("this trainer lets Mamba's state run on from one packed row into the next")
    has_experts = _has_experts(settings)
    capacity, balancing, weight, z_weight = map(settings.get, ROUTER)
    if has_experts and capacity is not None:
        return StandDown("an expert capacity drops tokens by micro-batch")
    if not training:
        return None
    # Each TP rank takes its slice of those features, and nothing gathers the slices' gradients.
    trains_tower = not all(map(settings.get, FROZEN_TOWER))
    if settings.get("deepstack_visual_indexes") and settings.get("sequence_parallel") and trains_tower:
        return StandDown("under sequence_parallel, the gradient of an image's DeepStack features depends on its place")
    if has_experts and balancing not in ("none", ["none"]) and (weight != 0 or balancing == "sinkhorn"):
        return StandDown("the MoE router's balancing is computed for each micro-batch")
    if has_experts and z_weight:
        return StandDown("the MoE router's z-loss is a mean over each micro-batch")
    return StandDown("the MTP loss is a mean over each micro-batch") if settings.get("mtp_num_layers") else None
