"""What a verl job keeps on each GPU."""

from dataclasses import replace

from rlpatch.config.lookup import UnknownError, known
from rlpatch.tools.check.megatron.footprint import with_megatrons_settings
from rlpatch.tools.check.memory.footprint import Footprint
from rlpatch.trainers.verl.job import ACTOR, MEGATRON, MODEL, REF, ROLLOUT, TRANSFORMER, VerlJob

FSDP = f"{ACTOR}.fsdp_config"
OPTIMIZER = f"{ACTOR}.optim.override_optimizer_config"
ENGINE_SPLITS = ("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size")


def footprint_of(job: VerlJob) -> Footprint:
    """Return the settings that decide a verl job's GPU memory. Raise `UnknownError` for unknown workers."""
    if not job.has_known_workers or job.get("trainer.val_only"):
        raise UnknownError
    section, has_logits = MEGATRON if job.megatron else FSDP, not job.fused_head
    is_colocated = job.stock and job.get("trainer.v1.trainer_mode", "sync") in ("sync", "colocate_async")
    logits_copies, log_prob_copies = job.logits_copies, 8 if job.megatron else 3
    engine_share = known(lambda: float(job.get(f"{ROLLOUT}.gpu_memory_utilization"))) or 0
    common = Footprint(
        megatron=job.megatron,
        nodes=job.size(job.gpu_keys[1]),
        gpus_per_node=job.size(job.gpu_keys[0]),
        tokens=known(lambda: min(job.tokens, job.step // job.dp * job.longest // job.sequence_split)) or 0,
        log_prob_tokens=known(lambda: _log_prob_tokens(job)) or 0,
        cp=job.sequence_split,
        logits_copies=logits_copies if has_logits else 0,
        log_prob_copies=log_prob_copies if has_logits else 0,
        offloads_weights=bool(job.get(f"{section}.param_offload")),
        offloads_optimizer=bool(job.get(f"{section}.optimizer_offload")),
        has_critic=job.has_critic
        and not job.get(f"critic.{'megatron' if job.megatron else 'fsdp'}.param_offload", True),
        engine_share=engine_share if is_colocated else 0,
        engine_tp=known(lambda: job.product(tuple(f"{ROLLOUT}.{name}" for name in ENGINE_SPLITS), 1)) or job.gpus,
        engine_sleeps=bool(job.get(f"{ROLLOUT}.free_cache_engine", True)),
        keys={
            "nodes": job.gpu_keys[1],
            "gpus_per_node": job.gpu_keys[0],
            "engine_tp": f"{ROLLOUT}.{ENGINE_SPLITS[0]}",
            "offloads_weights": f"{section}.param_offload",
            "offloads_optimizer": f"{section}.optimizer_offload",
        },
    )
    return _on_megatron(job, common) if job.megatron else _on_fsdp(job, common)


def _log_prob_tokens(job: VerlJob) -> int:
    """Return the most tokens that one GPU has in a micro-batch of the log-prob pass."""
    samples, split = job.batch // job.dp, job.sequence_split
    if job.get(f"{ROLLOUT}.log_prob_use_dynamic_bsz"):
        return min(job.size(f"{ROLLOUT}.log_prob_max_token_len_per_gpu"), samples * job.longest // split)
    return min(job.size(f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu"), samples) * job.longest // split


def _on_megatron(job: VerlJob, common: Footprint) -> Footprint:
    lora_rank, width = job.get(f"{MODEL}.lora.rank") or 0, 4 if job.text(f"{MEGATRON}.dtype") == "float32" else 2
    has_reference = job.uses_reference and not lora_rank  # under LoRA, the base weights are the reference
    footprint = replace(
        common,
        weight_bytes=width,
        compute_bytes=width,
        lora_rank=lora_rank,
        chunks=job.size(f"{MEGATRON}.virtual_pipeline_model_parallel_size", 1),
        sequence_parallel=bool(job.get(f"{MEGATRON}.sequence_parallel", True)),
        shards_optimizer=bool(job.get(f"{MEGATRON}.use_distributed_optimizer", True)),
    )
    offloads_reference = job.get(f"{REF}.megatron.param_offload")
    if has_reference:
        footprint = replace(footprint, reference="offloaded" if offloads_reference else "resident")
    moves_masters = not job.is_release(">=0.6,<0.9")  # 0.5 has no precision-aware optimizer
    return with_megatrons_settings(footprint, job, MEGATRON, TRANSFORMER, OPTIMIZER, moves_masters=moves_masters)


def _on_fsdp(job: VerlJob, common: Footprint) -> Footprint:
    width = 2 if job.text(f"{FSDP}.model_dtype") in ("bf16", "bfloat16", "fp16") else 4
    shards = job.get(f"{FSDP}.fsdp_size")
    return replace(
        common,
        shards=shards if job.is_positive(f"{FSDP}.fsdp_size") and shards < job.gpus else None,
        weight_bytes=width,
        gradient_bytes=width,
        optimizer_bytes=2 * width if "8bit" not in job.text(f"{ACTOR}.optim.optimizer") else 2,
        lora_rank=job.get(f"{MODEL}.lora_rank") or 0,
        recomputed=float(bool(job.get(f"{MODEL}.enable_gradient_checkpointing", True))),
        streams_state=bool(job.get(f"{FSDP}.offload_policy")) and job.get(f"{ACTOR}.strategy") == "fsdp2",
        keys={**common.keys, "recomputed": f"{MODEL}.enable_gradient_checkpointing=True"},
    )
