"""Megatron's own settings that decide what a GPU holds, whichever trainer hands them on."""

from dataclasses import replace

from rlpatch.config.lookup import known
from rlpatch.job import Job
from rlpatch.tools.check.memory.footprint import Footprint

_WIDTHS = {"bf16": 2, "bfloat16": 2, "fp16": 2, "float16": 2, "fp8": 1, "uint8": 1}
RECOMPUTE = ("recompute_granularity=full", "recompute_method=uniform", "recompute_num_layers=1")


def with_megatrons_settings(
    footprint: Footprint, job: Job, layout: str, model: str, optimizer: str, usual_recompute: str | None
) -> Footprint:
    """The three names are the trainer's sections for those settings."""
    tp, pp, _ = job.split_keys
    ep, expert_tp = f"{layout}.expert_model_parallel_size", f"{layout}.expert_tensor_parallel_size"
    is_full = job.get(f"{model}.recompute_granularity", usual_recompute) == "full"
    is_sharded = job.shards_weights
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
        optimizer_bytes=_optimizer_bytes(job, optimizer, footprint.weight_bytes),
        recomputed=float(is_full),
        fuses_activation=bool(job.get(f"{model}.bias_activation_fusion")),
        keys={
            **footprint.keys,
            "tp": tp,
            "pp": pp,
            "ep": ep,
            "recomputed": " ".join(f"{'++' * (job.launch.trainer == 'verl')}{model}.{each}" for each in RECOMPUTE),
        },
    )


def _optimizer_bytes(job: Job, section: str, weight_bytes: int) -> float:
    """Adam's two moments, and fp32 weights. A precision-aware optimizer keeps only what 16-bit weights lack."""
    master, moments = 4 * (weight_bytes < 4), 8
    if job.get(f"{section}.use_precision_aware_optimizer"):
        names = (job.text(f"{section}.exp_avg{each}_dtype").removeprefix("torch.") for each in ("", "_sq"))
        master, moments = master // 2, sum(_WIDTHS.get(name, 4) for name in names)
    share = job.get(f"{section}.optimizer_offload_fraction", 1.0) if job.get(f"{section}.optimizer_cpu_offload") else 0
    return (master + moments) * (1 - min(share, 1) if isinstance(share, int | float) else 0)
