"""Interpret Megatron's own settings, whichever trainer passes them on."""

from collections.abc import Callable, Mapping
from typing import Any

from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.core import Cause, Incompatible
from rlpatch.job import Job, Overlap
from rlpatch.seams import Setup

Setter = Callable[[str, object], None]
SPLITS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
ROUTER = ("moe_expert_capacity_factor", "moe_router_load_balancing_type", "moe_aux_loss_coeff", "moe_z_loss_coeff")
BIAS = ("moe_router_enable_expert_bias", "moe_router_bias_update_rate")
RANDOM = ("hidden_dropout", "attention_dropout", "moe_input_jitter_eps")
DROPOUT = Incompatible("each token draws random numbers of its own, as for dropout")
ROUTER_REPLAY = Incompatible("the router replays each sample's own routes")
REPLAYS_ROUTES = ("moe_enable_routing_replay", "enable_routing_replay")
UNSHARED = {
    **dict.fromkeys(REPLAYS_ROUTES, ROUTER_REPLAY.reason),
    "overlap_moe_expert_parallel_comm": "overlap_moe_expert_parallel_comm runs the layers by a schedule of its own",
    **dict.fromkeys(("enable_cuda_graph", "external_cuda_graph"), "CUDA graphs need fixed shapes"),
}
OTHERS = (
    *("mtp_num_layers", "calculate_per_token_loss", "fp8", "fp8_recipe", "fp4", "dsa_indexer_loss_coeff"),
    *("moe_expert_rank_capacity_factor", "fine_grained_activation_offloading", "moe_token_dispatcher_type"),
    *("moe_flex_dispatcher_backend", "moe_hybridep_pad_uneven_dispatch_inputs", "cuda_graph_impl"),
)
DELAYED_WGRAD = ("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
LATE_GRADIENTS = (*DELAYED_WGRAD, "defer_embedding_wgrad_compute")
FROZEN_TOWER = ("freeze_vision_model", "freeze_vision_projection")


def overlap_of(job: Job) -> Overlap:
    """Return what the job's DDP and transformer sections set for overlapping communication."""
    keys = (f"{job.ddp_key}.overlap_grad_reduce", f"{job.ddp_key}.overlap_param_gather")
    values = map(job.get, (*keys, f"{job.transformer_key}.tp_comm_overlap"))
    grad_reduce, param_gather, tensor_parallel = (None if value is None else bool(value) for value in values)
    late = next((name for name in LATE_GRADIENTS if job.get(f"{job.transformer_key}.{name}")), None)
    return Overlap(grad_reduce, param_gather, tensor_parallel, late)


def setup_of(
    job: Job,
    virtual_stages: int | None,
    given: Mapping[str, Any],
    set_ddp: Setter,
    set_model: Setter,
    note: Callable[[str], None] = lambda _: None,
) -> Setup:
    """Return the means by which `overlap` changes a job's config. It never changes a DDP setting in `given`."""

    def overlap_gradients(param_gather: bool, bucket_size: int) -> None:
        wanted: dict[str, object] = {"overlap_grad_reduce": True, "overlap_param_gather": param_gather}
        if "num_buckets" not in given:  # Megatron refuses a size beside a count
            wanted["bucket_size"] = bucket_size
        for key, value in wanted.items():
            if value and key not in given:
                set_ddp(key, value)

    def overlap_pipeline() -> None:
        set_model("overlap_p2p_comm", True)
        set_model("batch_p2p_comm", False)

    return Setup(job, overlap_gradients, overlap_pipeline if (virtual_stages or 1) > 1 else None, note)


def expected_settings(job: Job, section: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the TransformerConfig fields that the model will have, before it is loaded.

    A model whose config cannot be read is taken to have experts.
    """
    defaults = {**job.model.router, **defaults}
    names = (*ROUTER, *FROZEN_TOWER, *BIAS, *RANDOM, *UNSHARED, *OTHERS)
    settings = {name: job.get(f"{section}.{name}", defaults.get(name)) for name in names}
    has_experts = job.model.has_experts or not job.model.config
    settings |= {"num_moe_experts": has_experts, "is_hybrid_model": job.model.has_mamba}
    if job.model.has_deepstack:
        is_split = job.get(f"{section}.sequence_parallel", defaults.get("sequence_parallel", True))
        settings |= {"deepstack_visual_indexes": True, "sequence_parallel": is_split and job.vocabulary_split > 1}
    return settings | {"context_parallel_size": job.sequence_split}


def _has_experts(settings: Mapping[str, Any]) -> bool:
    """Return whether any layer has experts. The bridges give a hybrid model a number of them even if none does."""
    layers = settings.get("hybrid_layer_pattern") or settings.get("hybrid_override_pattern") or "E"
    return bool(settings.get("num_moe_experts")) and "E" in str(layers)


def has_router_loss(settings: Mapping[str, Any]) -> bool:
    """Return whether an MoE router is known to add a balancing loss or a z-loss to the gradient."""
    _, balancing, weight, z_weight = map(settings.get, ROUTER)
    return _has_experts(settings) and bool(z_weight or (weight and balancing not in ("none", ["none"], "sinkhorn")))


def objections(settings: Mapping[str, Any], *, training: bool, joins_samples: bool) -> Objections:
    """Return the shortcuts that a model with these TransformerConfig fields allows.

    `joins_samples` says that the trainer packs samples end to end, but omits the `total_tokens` that Mamba needs to
    tell them apart.
    """
    in_forward = _forward_depends_on_micro_batch(settings, joins_samples)
    auxiliary_loss = _auxiliary_loss(settings) if training else None
    counts_tokens = _counts_tokens(settings) if training else None
    dropout = DROPOUT if any(map(settings.get, RANDOM)) else None
    couples = training and _has_experts(settings) and "global_aux_loss" in str(settings.get(ROUTER[1]))
    global_loss = Incompatible("the MoE router's global_aux_loss couples the micro-batches that run at the same time")
    mtp = None
    if training and settings.get("mtp_num_layers"):
        mtp = Incompatible("the MTP loss is a mean over each micro-batch")
    return Objections(
        rerun=_needs_first_schedule(settings),
        rebalance=global_loss if couples else dropout,
        repack=in_forward or auxiliary_loss or mtp,
        drop_masked=counts_tokens,
        # An MTP head gets the samples whole again.
        share_prefixes=_unshared(settings) or dropout or in_forward or auxiliary_loss or counts_tokens,
        equate_log_probs=dropout or in_forward,
        keep_layers=_must_recompute(settings),
    )


def _must_recompute(settings: Mapping[str, Any]) -> Incompatible | None:
    """Return why the layers that the model recomputes cannot be kept, or None."""
    if settings.get("fp8") or settings.get("fp4"):
        return Incompatible("under FP8 and FP4, Transformer Engine does the recomputing", cause=Cause.SETTINGS)
    reasons = (reason for name, reason in UNSHARED.items() if name not in REPLAYS_ROUTES and settings.get(name))
    reason = next(reasons, None)
    if settings.get("cuda_graph_impl") not in (None, "none"):
        reason = UNSHARED["enable_cuda_graph"]
    return Incompatible(reason, cause=Cause.SETTINGS) if reason else None


def _needs_first_schedule(settings: Mapping[str, Any]) -> Incompatible | None:
    """Return an objection if a feature sizes its buffers by its first schedule, which must then be stock's."""
    if settings.get("fine_grained_activation_offloading"):
        return Incompatible(
            "fine-grained offloading is set up for the first schedule's micro-batches", cause=Cause.SETTINGS
        )
    dispatcher = settings.get("moe_token_dispatcher_type"), settings.get("moe_flex_dispatcher_backend")
    is_hybrid = dispatcher == ("flex", "hybridep")
    if is_hybrid and _has_experts(settings) and not settings.get("moe_hybridep_pad_uneven_dispatch_inputs"):
        reason = "HybridEP needs equal token counts on its ranks"
        return Incompatible(reason, "moe_hybridep_pad_uneven_dispatch_inputs=True", cause=Cause.SETTINGS)
    return None


def _forward_depends_on_micro_batch(settings: Mapping[str, Any], joins_samples: bool) -> Incompatible | None:
    """Return why a sample's log-probs depend on the others in its micro-batch, or None."""
    if joins_samples and settings.get("is_hybrid_model"):
        return Incompatible("this trainer lets Mamba's state run on from one packed sample into the next")
    capacities = (settings.get("moe_expert_capacity_factor"), settings.get("moe_expert_rank_capacity_factor"))
    if _has_experts(settings) and capacities != (None, None):
        return Incompatible("an expert capacity drops tokens by micro-batch")
    # Each TP rank takes its slice of those features, and nothing gathers the slices' gradients. So the ranks' copies
    # of the tower drift apart from the first update on, and it then matters in the forward pass too.
    trains_tower = not all(map(settings.get, FROZEN_TOWER))
    if settings.get("deepstack_visual_indexes") and settings.get("sequence_parallel") and trains_tower:
        return Incompatible("under sequence_parallel, an image's DeepStack features depend on its place")
    return None


def _auxiliary_loss(settings: Mapping[str, Any]) -> Incompatible | None:
    """Return an objection if a gradient from inside the decoder depends on the micro-batch."""
    _, balancing, weight, z_weight = map(settings.get, ROUTER)
    if _has_experts(settings) and balancing not in ("none", ["none"]) and (weight != 0 or balancing == "sinkhorn"):
        return Incompatible("the MoE router's balancing is computed for each micro-batch")
    if _has_experts(settings) and z_weight:
        return Incompatible("the MoE router's z-loss is a mean over each micro-batch")
    if settings.get("dsa_indexer_loss_coeff"):
        return Incompatible("the sparse-attention indexer's loss is a mean over each micro-batch")
    return None


def _counts_tokens(settings: Mapping[str, Any]) -> Incompatible | None:
    """Return an objection if the router counts every token, even a masked one or a copy of another."""
    has_bias, rate = map(settings.get, BIAS)
    if _has_experts(settings) and has_bias and rate != 0:
        return Incompatible("the MoE router's bias is updated from the count of every token", f"{BIAS[1]}=0")
    return None


def _unshared(settings: Mapping[str, Any]) -> Incompatible | None:
    """Return why the model cannot compute a shared prefix once, or None."""
    if settings.get("deepstack_visual_indexes"):
        return unknown_code("the vision tower also feeds the first layers, by each token's place")
    if reason := next((reason for name, reason in UNSHARED.items() if settings.get(name)), None):
        return Incompatible(reason)
    scales_blocks = any(kind in str(settings.get("fp8_recipe")) for kind in ("blockwise", "mxfp8"))
    if settings.get("fp4") or (settings.get("fp8") and not scales_blocks):
        return Incompatible("FP8 and FP4 scale each tensor as a whole, and the gradients of shared tokens are larger")
    return None
