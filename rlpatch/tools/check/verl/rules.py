"""verl's settings that conflict or do nothing, and the known faults of its releases."""

from collections.abc import Iterator

from packaging.version import Version

from rlpatch.config.launch import Finding, Form, Severity
from rlpatch.config.lookup import known, version_of
from rlpatch.trainers.verl.job import ACTOR, MEGATRON, MODEL, ROLLOUT, TRANSFORMER, VerlJob

_PULL = "https://github.com/verl-project/verl/pull/"


def fused_kernels(job: VerlJob) -> Iterator[Finding]:
    """Flag `use_fused_kernels` on Megatron without `use_remove_padding`, where verl turns it off."""
    keys = (f"{MODEL}.use_fused_kernels", f"{MODEL}.use_remove_padding")
    if job.megatron and job.uses_engines and job.get(keys[0]) and not job.get(keys[1]):
        message = "Without use_remove_padding, verl turns use_fused_kernels off, and holds the whole logits after all."
        source = "verl/workers/engine/megatron/transformer_impl.py"
        yield Finding("fused-kernels", "warning", keys, message, f"Set {keys[1]}=True.", source)


def megatron_fsdp(job: VerlJob) -> Iterator[Finding]:
    """Flag Megatron-FSDP on verl 0.9, where it gives wrong gradients."""
    key = f"{MEGATRON}.use_megatron_fsdp"
    if job.megatron and job.is_release(">=0.9,<0.10") and job.get(key) and not job.fused_head:
        message = "verl divides the logits in place, which drops Megatron-FSDP's hook on them. Gradients are wrong."
        # No `fixed_by`, which would silence this in a job whose gradients then differ from stock's.
        fix = "Turn it off, or run with rlpatch's logits patch. Both give the right gradients, which are not stock's."
        source = "verl/workers/engine/megatron/transformer_impl.py"
        yield Finding("megatron-fsdp", "warning", (key,), message, fix, source)


def conflicts(job: VerlJob) -> Iterator[Finding]:
    """Flag a removed rollout mode, an unknown `model_engine`, and Ulysses without `use_remove_padding`."""
    mode = f"{ROLLOUT}.mode"
    if job.is_release(">=0.7.1") and job.stock and known(lambda: job.get(mode)) == "sync":
        message = f"{job.release} has no synchronous rollout, so the job stops at start."
        yield Finding("bad-value", "error", (mode,), message, "Remove it.", "verl/workers/config/rollout.py")
    if not job.defaults and job.stock and job.release.exact and job.launch.form is not Form.RESOLVED:
        message = f"{job.release} has no model_engine {job.model_engine!r}, so Hydra stops the job at start."
        fix = "Use dp or megatron."
        yield Finding("bad-value", "error", ("model_engine",), message, fix, "verl/trainer/config/model_engine")
    keys = (f"{ACTOR}.ulysses_sequence_parallel_size", f"{MODEL}.use_remove_padding")
    if job.fsdp and job.size(keys[0]) > 1 and job.get(keys[1]) is False:
        message = "Sequence parallelism needs use_remove_padding, so the job stops at start."
        source = "verl/workers/config/actor.py, FSDPActorConfig.validate"
        yield Finding("conflicting-settings", "error", keys, message, f"Set {keys[1]}=True.", source)


def megatron_by_option(job: VerlJob) -> Iterator[Finding]:
    """Flag `model_engine=megatron` before verl 0.8, where Megatron has a config file of its own."""
    setting = job.launch.settings.get("model_engine")
    asked = setting and setting.value == "megatron" and setting.prefix == ""
    if asked and job.stock and job.defaults and "model_engine" not in job.defaults:
        message = f"{job.release} has no model_engine=megatron, so Hydra stops the job at start."
        fix = "Write --config-name=ppo_megatron_trainer."
        severity: Severity = "error" if job.release.exact else "warning"
        yield Finding("bad-value", severity, ("model_engine",), message, fix, "verl/trainer/config/model_engine")


def megatron_by_strategy(job: VerlJob) -> Iterator[Finding]:
    """Flag `strategy=megatron` without Megatron's config."""
    key = f"{ACTOR}.strategy"
    if job.model_engine == "dp" and job.stock and job.megatron and job.launch.form is Form.COMMAND:
        message = f"{key}=megatron does not bring in Megatron's config, so the job stops at start."
        fix = f"Write {job.megatron_switch} in its place."
        yield Finding("bad-value", "error", (key,), message, fix, "verl/trainer/config/ppo_trainer.yaml")


def unread_ddp_settings(job: VerlJob) -> Iterator[Finding]:
    """Flag `override_ddp_config` on a release that drops it under `use_mbridge`."""
    given = tuple(key for key in job.launch.settings if key.startswith(f"{job.ddp_key}."))
    if given and job.megatron and job.ignores_ddp_settings:
        message = f"Under use_mbridge, {job.release} never hands override_ddp_config to Megatron."
        fix = "Remove it, or use verl 0.6 or later."
        yield Finding("unread-setting", "warning", given, message, fix, "verl/workers/megatron_workers.py")


def entropy_chunking(job: VerlJob) -> Iterator[Finding]:
    """Flag chunked entropy on verl 0.9's Megatron, which raises in backward under an entropy loss."""
    if not (
        job.megatron and job.is_release(">=0.9,<0.10") and job.get(f"{MEGATRON}.entropy_from_logits_with_chunking")
    ):
        return
    has_several_chunks = job.tokens > job.size(f"{MEGATRON}.entropy_from_logits_chunk_size")
    if has_several_chunks and not job.get(f"{MODEL}.use_fused_kernels"):
        keys = tuple(f"{section}.entropy_from_logits_with_chunking" for section in (ACTOR, MEGATRON))
        needs_backward = job.trains_entropy and job.get(f"{ACTOR}.entropy_coeff")
        yield Finding(
            "entropy-chunking",
            "error" if needs_backward else "note",
            (*filter(job.chosen, keys), f"{ACTOR}.entropy_coeff"),
            "On Megatron, chunked entropy edits the logits in place, so backward raises once a micro-batch has more "
            f"than one chunk{'' if needs_backward else ' and entropy_coeff is not 0'}.",
            "Turn it off.",
            "verl/utils/megatron/tensor_parallel.py, vocab_parallel_entropy_with_chunking",
            fixed_by="logits",
        )


def expandable_segments(job: VerlJob) -> Iterator[Finding]:
    """Flag `expandable_segments:True` with a rollout engine whose memory release it breaks."""
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    name = next(
        (candidate for candidate in names if "expandable_segments:True" in (job.variable(candidate) or "")), None
    )
    if name is None or job.get("trainer.device") == "npu":
        return
    engine, vllm = known(lambda: job.get(f"{ROLLOUT}.name")), version_of("vllm", job.pins)
    if engine == "sglang":
        broken, what = True, "SGLang's memory saver, which verl always turns on"
        source = "https://github.com/fzyzcjy/torch_memory_saver/pull/24"
    else:
        sleeps = job.get(
            f"{ROLLOUT}.free_cache_engine" if job.is_release("<0.6") else f"{ROLLOUT}.enable_sleep_mode", True
        )
        is_fixed = vllm >= Version("0.20.1") if vllm else None
        if engine not in ("vllm", "???", None) or not sleeps or (is_fixed and name == names[0]):
            return
        # Up to 0.8, verl's own requirement is a vLLM that has the fault.
        broken = engine == "vllm" and (
            is_fixed is False or (is_fixed is None and job.release.exact and job.is_release("<0.9"))
        )
        broken = broken and bool(job.get(f"{ROLLOUT}.free_cache_engine"))
        what = "vLLM's sleep mode" + (" before vLLM 0.20.1" if name == names[0] else "")
        source = "https://github.com/vllm-project/vllm/pull/40812"
    # Both engines look for the older name only, and refuse to start. Under the newer one they fail less plainly.
    outcome = "The rollout engine refuses to start" if name == names[0] else "The engine may crash or keep its memory"
    yield Finding(
        "expandable-segments",
        "error" if broken and name == names[0] and job.stock else "warning",
        (name,),
        f"expandable_segments:True breaks {what}. {outcome}.",
        "Remove it. From 0.6, verl turns expandable segments on for training by itself.",
        source,
    )


def max_connections(job: VerlJob) -> Iterator[Finding]:
    """Flag `CUDA_DEVICE_MAX_CONNECTIONS=1` with FSDP, whether the user or verl sets it."""
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    # In a running job, the variable that verl has set cannot be told from the user's own.
    by_verl = job.variable(name) == "1" if job.launch.form is Form.RESOLVED else name not in job.given
    forced = by_verl and job.is_release(">=0.5,<0.9") and job.launch.form is not Form.FRAGMENT
    if job.fsdp and (forced or job.variable(name) == "1") and job.get("trainer.device") != "npu":
        who = f"{job.release} sets {name}=1 on every backend. That" if forced else f"{name}=1 is for Megatron. It"
        yield Finding(
            "max-connections",
            "note" if forced else "warning",
            (name,),
            f"{who} makes FSDP's communication wait for its computation, in place of overlapping it.",
            f"Export {name}=8, which is CUDA's default.",
            f"{_PULL}6976",
        )


def autograd_leak(job: VerlJob) -> Iterator[Finding]:
    """Note a weight sync that leaves an autograd hook on every parameter."""
    if not job.megatron:
        return
    bridge = job.get(f"{MEGATRON}.use_mbridge") and job.get(f"{MEGATRON}.vanilla_mbridge") is False
    is_fixed = (version_of("megatron-bridge", job.pins) or Version("0")) >= Version("0.6")
    if not bridge or (job.size(job.split_keys[1]) > 1 and not is_fixed):
        exporter = "With pipeline stages and Megatron-Bridge before 0.6, each" if bridge else "Each"
        message = f"{exporter} weight sync leaves an autograd hook on every parameter, so backward slows step by step."
        source = "https://github.com/volcengine/verl/issues/2504"
        yield Finding("autograd-leak", "note", (), message, "Restart the job now and then.", source, "autograd_leak")


def budget_overrun(job: VerlJob) -> Iterator[Finding]:
    """Note that micro-batches can exceed the token budget before verl 0.9.1."""
    if job.is_release("<0.9.1") and job.by_tokens:
        message = (
            f"{job.release} takes the token budget as an average, so some micro-batches exceed it. rlpatch holds them "
            "to it unless the loss depends on how samples are grouped."
        )
        fix = "Leave a tenth of the memory spare, or use verl 0.9.1."
        yield Finding("budget-overrun", "note", (job.budget_key,), message, fix, f"{_PULL}7553")


def micro_batch_hang(job: VerlJob) -> Iterator[Finding]:
    """Flag dynamic batching on verl 0.7.1's legacy FSDP workers, which can hang."""
    if job.is_release("==0.7.1") and job.fsdp and not job.uses_engines and job.by_tokens and known(lambda: job.dp) != 1:
        yield Finding(
            "micro-batch-hang",
            "warning",
            (f"{ACTOR}.use_dynamic_bsz",),
            "verl 0.7.1's legacy FSDP workers do not agree on a number of micro-batches. In any step where two ranks' "
            "counts differ, the job hangs. rlpatch does not fix this.",
            "Set trainer.use_legacy_worker_impl=disable, or use verl 0.8.",
            f"{_PULL}5591",
        )


def offload_host_peak(job: VerlJob) -> Iterator[Finding]:
    """Note that parameter offload doubles the weights' host memory before verl 0.8."""
    key = f"{MEGATRON}.param_offload"
    if job.is_release("<0.8") and job.megatron and job.get(key):
        message = (
            f"{job.release} pins a new host copy of the weights at each offload while it still holds the last, which "
            "doubles their host memory. rlpatch does not fix this."
        )
        fix = "Allow for twice the weights in host memory, or use verl 0.8."
        yield Finding("offload-host-peak", "note", (key,), message, fix, f"{_PULL}6193")


def moe_recompute(job: VerlJob) -> Iterator[Finding]:
    """Flag full recomputation of an MoE model before verl 0.8, which leaks device memory."""
    key = f"{TRANSFORMER}.recompute_granularity"
    if not (job.is_release("<0.8") and job.megatron and job.get(key) == "full"):
        return
    if job.size(f"{MEGATRON}.expert_model_parallel_size") > 1 or job.model.is_named_as_moe or job.model.has_experts:
        message = "An MoE model under full recompute keeps device memory after backward."
        patch = "backports" if job.get(f"{TRANSFORMER}.moe_token_dispatcher_type", "alltoall") == "alltoall" else None
        yield Finding("moe-recompute", "warning", (key,), message, "Use verl 0.8 or later.", f"{_PULL}5251", patch)


CHECKS = (
    *(fused_kernels, conflicts, megatron_by_option, megatron_by_strategy, unread_ddp_settings),
    *(entropy_chunking, megatron_fsdp, expandable_segments, max_connections),
    *(autograd_leak, budget_overrun, micro_batch_hang, offload_host_peak, moe_recompute),
)
