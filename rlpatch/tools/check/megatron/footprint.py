"""Megatron's own settings that decide what a GPU holds, whichever trainer hands them on."""

from dataclasses import replace

from rlpatch.config.lookup import known
from rlpatch.job import Job
from rlpatch.tools.check.memory.footprint import Footprint

_WIDTHS = {"bf16": 2, "bfloat16": 2, "fp16": 2, "float16": 2, "fp8": 1, "uint8": 1}
RECOMPUTE = ("recompute_granularity=full", "recompute_method=uniform", "recompute_num_layers=1")


def with_megatrons_settings(
    footprint: Footprint,
    job: Job,
    layout: str,
    model: str,
    optimizer: str,
    *,
    moves_masters: bool,
) -> Footprint:
    """Add Megatron's parallel sizes, precisions and recomputation to a footprint.

    `layout`, `model` and `optimizer` are the trainer's config sections for the parallel sizes, the `TransformerConfig`
    and the `OptimizerConfig`. `moves_masters` says that the trainer's offload knows where a precision-aware optimizer
    keeps its master weights.
    """
    tp, pp, _ = job.split_keys
    ep, expert_tp = f"{layout}.expert_model_parallel_size", f"{layout}.expert_tensor_parallel_size"
    masters, moments = _optimizer_bytes(job, optimizer, footprint.weight_bytes)
    precision_aware = f"{optimizer}.use_precision_aware_optimizer"
    leaves_masters = (
        not moves_masters and job.get(precision_aware) and not job.get(f"{optimizer}.optimizer_cpu_offload")
    )
    is_sharded = job.shards_weights
    prefix = "++" if job.launch.trainer == "verl" else ""
    return replace(
        footprint,
        tp=job.size(tp, 1),
        pp=job.size(pp, 1),
        ep=job.size(ep, 1),
        expert_tp=job.get(expert_tp) and job.size(expert_tp),
        micro_batches=known(lambda: -(-job.step * job.longest // (job.replicas * footprint.tokens or 1)))
        or job.size(pp, 1),
        shards=job.replicas if is_sharded else None,
        gradient_bytes=4 if job.get(f"{job.ddp_key}.grad_reduce_in_fp32", True) else footprint.weight_bytes,
        optimizer_bytes=masters + moments,
        unmoved_optimizer_bytes=masters if leaves_masters else 0,
        recomputed=float(job.recompute_granularity == "full"),
        recomputed_modules=_recomputed_modules(job, model),
        fuses_activation=bool(job.get(f"{model}.bias_activation_fusion")),
        keys={
            **footprint.keys,
            "tp": tp,
            "pp": pp,
            "ep": ep,
            "unmoved_optimizer_bytes": precision_aware,
            "recomputed": " ".join(f"{prefix}{model}.{override}" for override in RECOMPUTE),
        },
    )


def _recomputed_modules(job: Job, section: str) -> frozenset[str]:
    """Return the modules that are recomputed selectively. `moe_layer_recompute` is an older way to name one."""
    modules = job.get(f"{section}.recompute_modules") if job.recompute_granularity == "selective" else None
    return frozenset([*(modules or ()), *(["moe"] if job.get(f"{section}.moe_layer_recompute") else ())])


def _optimizer_bytes(job: Job, section: str, weight_bytes: int) -> tuple[float, float]:
    """Return the optimizer's GPU bytes for each parameter: those of the master weights, and of Adam's two moments.

    A precision-aware optimizer stores only the half of each master weight that the 16-bit weight lacks.
    """
    master, moments = 4 if weight_bytes < 4 else 0, 8
    if job.get(f"{section}.use_precision_aware_optimizer"):
        names = (job.text(f"{section}.exp_avg{suffix}_dtype").removeprefix("torch.") for suffix in ("", "_sq"))
        master, moments = master // 2, sum(_WIDTHS.get(name, 4) for name in names)
    offloaded = (
        job.get(f"{section}.optimizer_offload_fraction", 0.0) if job.get(f"{section}.optimizer_cpu_offload") else 0
    )
    on_gpu = 1 - min(offloaded, 1) if isinstance(offloaded, int | float) else 0
    return master * on_gpu, moments * on_gpu
