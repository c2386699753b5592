"""verl's settings that conflict or do nothing, and the known faults of its releases."""

import re
from collections.abc import Iterator

from packaging.version import Version

from rlpatch.check.job import Job, known
from rlpatch.check.launch import Finding, Form, Severity
from rlpatch.check.logits import model_facts, model_name, trains_entropy
from rlpatch.check.releases import version_of
from rlpatch.check.rules import common
from rlpatch.check.rules.keys import megatron_switch
from rlpatch.check.sizes import ACTOR, MODEL, ROLLOUT, Verl
from rlpatch.trainers import model_config

MEGATRON = f"{ACTOR}.megatron"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"
_PULL = "https://github.com/verl-project/verl/pull/"


def fused_kernels(job: Job) -> Iterator[Finding]:
    sizes, keys = Verl(job), (f"{MODEL}.use_fused_kernels", f"{MODEL}.use_remove_padding")
    if sizes.megatron and sizes.engines and job.is_release(">=0.7") and job.get(keys[0]) and not job.get(keys[1]):
        message = "Without use_remove_padding, verl turns use_fused_kernels off, and holds the whole logits after all."
        source = "verl/workers/engine/megatron/transformer_impl.py"
        yield Finding("fused-kernels", "warning", keys, message, f"Set {keys[1]}=True.", source)


def conflicts(job: Job) -> Iterator[Finding]:
    sizes, mode = Verl(job), f"{ROLLOUT}.mode"
    if job.is_release(">=0.7.1") and job.stock and known(lambda: job.get(mode)) == "sync":
        message = f"{job.release} has no synchronous rollout, so the job stops at start."
        yield Finding("bad-value", "error", (mode,), message, "Remove it.", "verl/workers/config/rollout.py")
    if not job.defaults and job.stock and job.release.exact and job.launch.form is not Form.RESOLVED:
        message = f"{job.release} has no model_engine {job.engine!r}, so Hydra stops the job at start."
        fix = "Use dp or megatron."
        yield Finding("bad-value", "error", ("model_engine",), message, fix, "verl/trainer/config/model_engine")
    keys = (f"{ACTOR}.ulysses_sequence_parallel_size", f"{MODEL}.use_remove_padding")
    if sizes.fsdp and job.size(keys[0]) > 1 and job.get(keys[1]) is False:
        message = "Sequence parallelism needs use_remove_padding, so the job stops at start."
        source = "verl/workers/config/actor.py, FSDPActorConfig.validate"
        yield Finding("conflicting-settings", "error", keys, message, f"Set {keys[1]}=True.", source)


def megatron_by_option(job: Job) -> Iterator[Finding]:
    """Before 0.8, Megatron has a config of its own."""
    setting = job.launch.settings.get("model_engine")
    asked = setting and setting.value == "megatron" and setting.prefix == ""
    if asked and job.stock and job.defaults and "model_engine" not in job.defaults:
        message = f"{job.release} has no model_engine=megatron, so Hydra stops the job at start."
        fix = "Write --config-name=ppo_megatron_trainer."
        severity: Severity = "error" if job.release.exact else "warning"
        yield Finding("bad-value", severity, ("model_engine",), message, fix, "verl/trainer/config/model_engine")


def megatron_by_strategy(job: Job) -> Iterator[Finding]:
    key = f"{ACTOR}.strategy"
    if job.engine == "dp" and job.stock and Verl(job).megatron and job.launch.form is Form.COMMAND:
        message = f"{key}=megatron does not bring in Megatron's config, so the job stops at start."
        fix = f"Write {megatron_switch(job)} in its place."
        yield Finding("bad-value", "error", (key,), message, fix, "verl/trainer/config/ppo_trainer.yaml")


def overlap(job: Job) -> Iterator[Finding]:
    sizes, ddp = Verl(job), f"{MEGATRON}.override_ddp_config"
    if not sizes.megatron:
        return
    given = tuple(key for key in job.launch.settings if key.startswith(f"{ddp}."))
    if given and job.is_release("<0.6") and job.get(f"{MEGATRON}.use_mbridge"):
        message = f"Under use_mbridge, {job.release} never hands override_ddp_config to Megatron."
        fix = "Remove it, or use verl 0.6 or later."
        yield Finding("unread-setting", "warning", given, message, fix, "verl/workers/megatron_workers.py")
        ddp = "unread"
    yield from common.overlap(sizes, ddp, TRANSFORMER)


def group_size(job: Job) -> Iterator[Finding]:
    source = "verl/trainer/ppo/core_algos.py, compute_grpo_outcome_advantage"
    if job.launch.form is not Form.FRAGMENT or job.chosen(f"{ROLLOUT}.n"):
        yield from common.single_samples(Verl(job), "algorithm.adv_estimator", source)


def entropy_chunking(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    if not (sizes.megatron and job.is_release("==0.9.*") and job.get(f"{MEGATRON}.entropy_from_logits_with_chunking")):
        return
    many = sizes.tokens > job.size(f"{MEGATRON}.entropy_from_logits_chunk_size")
    if many and not job.get(f"{MODEL}.use_fused_kernels"):
        keys = tuple(f"{section}.entropy_from_logits_with_chunking" for section in (ACTOR, MEGATRON))
        backward = trains_entropy(job) and job.get(f"{ACTOR}.entropy_coeff")
        yield Finding(
            "entropy-chunking",
            "error" if backward else "note",
            (*filter(job.chosen, keys), f"{ACTOR}.entropy_coeff"),
            "On Megatron, chunked entropy edits the logits in place, so backward raises once a micro-batch has more "
            f"than one chunk{'' if backward else ' and entropy_coeff is not 0'}.",
            "Turn it off.",
            "verl/utils/megatron/tensor_parallel.py, vocab_parallel_entropy_with_chunking",
            fixed_by="logits",
        )


def expandable_segments(job: Job) -> Iterator[Finding]:
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    name = next((each for each in names if "expandable_segments:True" in (job.variable(each) or "")), None)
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
        mended = vllm >= Version("0.20.1") if vllm else None
        if engine not in ("vllm", "???", None) or not sleeps or (mended and name == names[0]):
            return
        # Up to 0.8, verl's own requirement is a vLLM that has the fault.
        broken = engine == "vllm" and (
            mended is False or (mended is None and job.release.exact and job.is_release("<0.9"))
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


def max_connections(job: Job) -> Iterator[Finding]:
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    # In a running job, the variable that verl has set cannot be told from the user's own.
    by_verl = job.variable(name) == "1" if job.launch.form is Form.RESOLVED else name not in job.given
    forced = by_verl and job.is_release(">=0.5,<0.9") and job.launch.form is not Form.FRAGMENT
    if Verl(job).fsdp and (forced or job.variable(name) == "1") and job.get("trainer.device") != "npu":
        who = f"{job.release} sets {name}=1 on every backend. That" if forced else f"{name}=1 is for Megatron. It"
        yield Finding(
            "max-connections",
            "note" if forced else "warning",
            (name,),
            f"{who} makes FSDP's communication wait for its computation, in place of overlapping it.",
            f"Export {name}=8, which is CUDA's default.",
            f"{_PULL}6976",
        )


def autograd_leak(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    if not sizes.megatron:
        return
    bridge = job.get(f"{MEGATRON}.use_mbridge") and job.get(f"{MEGATRON}.vanilla_mbridge") is False
    mended = (version_of("megatron-bridge", job.pins) or Version("0")) >= Version("0.6")
    if not bridge or (job.size(sizes.split_keys[1]) > 1 and not mended):
        exporter = "With pipeline stages and Megatron-Bridge before 0.6, each" if bridge else "Each"
        message = f"{exporter} weight sync leaves an autograd hook on every parameter, so backward slows step by step."
        source = "https://github.com/volcengine/verl/issues/2504"
        yield Finding("autograd-leak", "note", (), message, "Restart the job now and then.", source, "autograd_leak")


def budget_overrun(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    if job.is_release("<0.9.1") and sizes.by_tokens:
        message = (
            f"{job.release} takes the token budget as an average, so some micro-batches exceed it. rlpatch holds them "
            "to it unless the loss depends on how rows are grouped."
        )
        fix = "Leave a tenth of the memory spare, or use verl 0.9.1."
        yield Finding("budget-overrun", "note", (sizes.budget_key,), message, fix, f"{_PULL}7553")


def micro_batch_hang(job: Job) -> Iterator[Finding]:
    sizes = Verl(job)
    if (
        job.is_release("==0.7.1")
        and sizes.fsdp
        and not sizes.engines
        and sizes.by_tokens
        and known(lambda: sizes.dp) != 1
    ):
        yield Finding(
            "micro-batch-hang",
            "warning",
            (f"{ACTOR}.use_dynamic_bsz",),
            "verl 0.7.1's legacy FSDP workers do not agree on a number of micro-batches. In any step where two ranks' "
            "counts differ, the job hangs. rlpatch does not fix this.",
            "Set trainer.use_legacy_worker_impl=disable, or use verl 0.8.",
            f"{_PULL}5591",
        )


def offload_host_peak(job: Job) -> Iterator[Finding]:
    key = f"{MEGATRON}.param_offload"
    if job.is_release("<0.8") and Verl(job).megatron and job.get(key):
        message = (
            f"{job.release} pins a new host copy of the weights at each offload while it still holds the last, which "
            "doubles their host memory. rlpatch does not fix this."
        )
        fix = "Allow for twice the weights in host memory, or use verl 0.8."
        yield Finding("offload-host-peak", "note", (key,), message, fix, f"{_PULL}6193")


def moe_recompute(job: Job) -> Iterator[Finding]:
    key, name = f"{TRANSFORMER}.recompute_granularity", model_name(job, Verl.model_key)
    if not (job.is_release(">=0.7,<0.8") and Verl(job).megatron and job.get(key) == "full"):
        return
    by_name = re.search(r"-A\d+B|moe|mixtral|deepseek-v[23]", name, re.I)
    if job.size(f"{MEGATRON}.expert_model_parallel_size") > 1 or by_name or model_config.has_experts(model_facts(name)):
        message = "An MoE model under full recompute keeps device memory after backward. rlpatch does not fix this."
        yield Finding("moe-recompute", "warning", (key,), message, "Use verl 0.8 or later.", f"{_PULL}5251")


CHECKS = (
    *(fused_kernels, conflicts, megatron_by_option, megatron_by_strategy, overlap, group_size),
    *(common.logits_memory, entropy_chunking, expandable_segments, max_connections),
    *(autograd_leak, budget_overrun, micro_batch_hang, offload_host_peak, moe_recompute),
)
