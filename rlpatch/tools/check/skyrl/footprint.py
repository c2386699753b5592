"""What a SkyRL job keeps on each of its policy's GPUs."""

from dataclasses import replace

from rlpatch.config.lookup import known
from rlpatch.tools.check.megatron.footprint import with_megatrons_settings
from rlpatch.tools.check.memory.footprint import Footprint
from rlpatch.trainers.skyrl.job import ALGORITHM, ENGINE, MEGATRON, SkyrlJob

FSDP = "trainer.policy.fsdp_config"
OPTIMIZER = f"{MEGATRON}.optimizer_config_kwargs"
CHECKPOINTING = "trainer.gradient_checkpointing"
FSDP_COPIES = 3  # of the logits. It is verl's figure, as SkyRL's FSDP backend was not measured


def footprint_of(job: SkyrlJob) -> Footprint:
    """Return the settings that decide the memory of a SkyRL job's policy GPUs."""
    is_colocated, has_logits = bool(job.get("trainer.placement.colocate_all")), not job.fused_head
    has_reference = job.uses_reference
    shares_gpus = is_colocated or bool(has_reference and job.get("trainer.placement.colocate_policy_ref"))
    forward = "trainer.micro_forward_batch_size_per_gpu"
    tokens = known(lambda: min(job.tokens, job.step // job.dp * job.longest // job.sequence_split)) or 0
    splits = tuple(f"{ENGINE}.{name}_parallel_size" for name in ("tensor", "pipeline", "data"))
    log_prob_tokens = tokens
    if not job.by_tokens:
        log_prob_tokens = known(lambda: job.size(forward) * job.longest // job.sequence_split) or 0
    logits_copies = job.logits_copies or FSDP_COPIES
    engine_share = known(lambda: float(job.get(f"{ENGINE}.gpu_memory_utilization"))) or 0
    common = Footprint(
        megatron=job.megatron,
        nodes=job.size(job.gpu_keys[1]),
        gpus_per_node=job.size(job.gpu_keys[0]),
        tokens=tokens,
        log_prob_tokens=log_prob_tokens,
        cp=job.sequence_split,
        lora_rank=job.get("trainer.policy.model.lora.rank") or 0,
        logits_copies=logits_copies if has_logits else 0,
        log_prob_copies=FSDP_COPIES if has_logits else 0,
        offloads_weights=shares_gpus,
        offloads_optimizer=shares_gpus,
        engine_share=engine_share if is_colocated else 0,
        engine_tp=known(lambda: job.product(splits, 1)) or job.gpus,
        keys={"nodes": job.gpu_keys[1], "gpus_per_node": job.gpu_keys[0], "engine_tp": splits[0]},
    )
    recomputes = bool(job.get(CHECKPOINTING, True))  # on Megatron too, where it overrules recompute_granularity
    if job.megatron:
        width = 2 if job.get("trainer.bf16", True) else 4
        is_logged_only = has_logits and not job.get(f"{ALGORITHM}.use_entropy_loss")
        scratch = job.size("trainer.vocab_entropy_chunk_memory_mb", 512) * (1 << 20) / 2
        footprint = replace(
            common, weight_bytes=width, compute_bytes=width, entropy_scratch=scratch if is_logged_only else 0
        )
        footprint = with_megatrons_settings(
            footprint, job, MEGATRON, job.transformer_key, OPTIMIZER, moves_masters=False
        )
        if recomputes:
            return footprint
        return replace(footprint, keys={**footprint.keys, "recomputed": f"{CHECKPOINTING}=true"})
    shards = job.get(f"{FSDP}.fsdp_size")
    return replace(
        common,
        shards=shards if job.is_positive(f"{FSDP}.fsdp_size") and shards < job.gpus else None,
        weight_bytes=4,
        optimizer_bytes=8,
        recomputed=float(recomputes),
        streams_state=bool(job.get(f"{FSDP}.cpu_offload")),
        keys={**common.keys, "recomputed": f"{CHECKPOINTING}=true"},
    )
