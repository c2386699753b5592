"""Rules on whether the model and the layout suit the GPUs."""

from collections.abc import Iterator
from dataclasses import replace

from rlpatch.config.launch import Finding, Form, Severity
from rlpatch.config.lookup import known
from rlpatch.job import Job
from rlpatch.tools.architecture import architecture_of, least_parameters
from rlpatch.tools.check.logits import GB
from rlpatch.tools.check.memory.estimate import DEVICES, GIB, Estimate, estimate, footprint_of, nearest_that_fits
from rlpatch.tools.check.memory.phases import PARTS, PHASE_NAMES, total
from rlpatch.tools.check.wording import counted

USUAL_GB, LARGE_GB = 80, 96
MANY_PASSES, FEW_TOKENS, SMALL_MODEL = 32, 2048, 15e9


def _without_kv_cache(memory: Estimate) -> Estimate:
    return replace(memory, device_gb=None)


def crowded_rollout(job: Job) -> Iterator[Finding]:
    """Note a rollout engine whose allocation does not fit beside what the trainer keeps on the GPU.

    Engines differ in whether that allocation includes other processes' memory, so it may only shrink the KV cache.
    """
    memory = estimate(job)
    parts, size = memory.phases["rollout"], (memory.device_gb or 0) * GIB
    if total(_without_kv_cache(memory).peak[1]) <= size < total(parts) and job.launch.form is not Form.FRAGMENT:
        keys = tuple(filter(None, map(memory.footprint.keys.get, ("offloads_weights", "offloads_optimizer"))))
        message = (
            f"The trainer keeps {(total(parts) - parts['rollout']) / GB:,.0f} GB on each GPU during the rollout, and "
            f"the engine asks for {parts['rollout'] / GB:,.0f} GB more. It may run out of memory as it wakes up."
        )
        fix = "Offload the parameters and the optimizer, or lower gpu_memory_utilization."
        yield Finding("crowded-rollout", "note", keys, message, fix, "docs/memory.md")


def partial_offload(job: Job) -> Iterator[Finding]:
    """Note an optimizer offload that leaves the precision-aware optimizer's master weights on the GPU."""
    footprint = footprint_of(job)
    if footprint.offloads_optimizer and footprint.unmoved_optimizer_bytes:
        yield Finding(
            "partial-offload",
            "note",
            (footprint.keys["unmoved_optimizer_bytes"],),
            f"{job.release} offloads only the moments of a precision-aware optimizer. Its master weights stay on the "
            "GPU through the rollout.",
            "Leave room for them in gpu_memory_utilization, or turn use_precision_aware_optimizer off.",
            "https://github.com/verl-project/verl/pull/6635",
            fixed_by="backports",
        )


def fits(job: Job) -> Iterator[Finding]:
    """Flag a job that does not fit its GPUs, and name the nearest layout that does.

    It is an error if the model's state alone is too large. Otherwise it is a warning, since no sample may ever reach
    the maximum length.
    """
    if job.launch.form is Form.FRAGMENT:
        return
    memory = estimate(job)
    (phase, parts), device_gb = memory.least, memory.device_gb
    is_certain = total(parts) > (device_gb or max(DEVICES.values())) * GIB
    if device_gb:
        gpu = f"a GPU of {device_gb:g} GB"
        if not is_certain:
            phase, parts = _without_kv_cache(memory).peak
    elif is_certain:
        gpu = "any GPU"
    elif job.launch.form is Form.RESOLVED:  # it has started, on GPUs that may well be larger
        return
    else:
        gpu = f"a GPU of {LARGE_GB} GB (see --gpu-memory)"
    if total(parts) <= (device_gb or LARGE_GB) * GIB:
        return
    listed = ", ".join(f"{name} {parts[name] / GB:,.0f}" for name in PARTS if parts.get(name, 0) >= GB / 2)
    amount = "at least" if is_certain or memory.is_floor or not device_gb else "with samples of maximum length, about"
    message = f"In {PHASE_NAMES[phase]}, the fullest GPU needs {amount} {total(parts) / GB:,.0f} GB ({listed}), "
    message += f"more than {gpu} has."
    if phase == "training" and (memory.footprint.offloads_weights or memory.footprint.offloads_optimizer):
        message += " Offloading does not help, since all of that is on the GPU for the update."
    fix = _advice(job, memory, cut_tokens=not is_certain and bool({"activations", "logits"} & parts.keys()))
    severity: Severity = "error" if is_certain else "warning"
    yield Finding("too-big", severity, (job.model_key, *job.gpu_keys), message, fix, "docs/memory.md")


def _advice(job: Job, memory: Estimate, *, cut_tokens: bool) -> str:
    """Return how to make the job fit. `cut_tokens` says that smaller micro-batches may be enough."""
    device_gb = memory.device_gb or USUAL_GB
    changes = nearest_that_fits(replace(memory, device_gb=device_gb), job)
    if not changes:
        return "Put fewer tokens in a micro-batch, use more GPUs, or train a LoRA."
    fix = f"The nearest layout that fits {device_gb:g} GB: {' '.join(changes)}."
    if cut_tokens:
        fix = f"Put fewer tokens in a micro-batch. {fix}"
    if job.launch.trainer == "skyrl":
        fix = f"Keep the reference model's GPUs and the number of engines in step with the policy's. {fix}"
    return fix


def visible_gpus(job: Job) -> Iterator[Finding]:
    """Flag a job that wants more GPUs on a node than its script provides. A running Ray cluster may have more."""
    if job.launch.form is not Form.COMMAND:
        return
    text, (wanted, nodes) = job.variable("CUDA_VISIBLE_DEVICES"), map(job.size, job.gpu_keys)
    counts = {"CUDA_VISIBLE_DEVICES shows": len(text.split(",")) if text else None}
    counts["The Slurm header asks for"] = job.launch.slurm_gpus
    for who, count in counts.items():
        if count and count < wanted:
            key = job.gpu_keys[0]
            message = (
                f"{who} {counted(count, 'GPU')}{' a node' if nodes > 1 else ''}, but {key} is {wanted}"
                f"{'' if job.chosen(key) else ' by default'}. "
                "Unless Ray is already up with more, the job stops or waits at start."
            )
            source = "verl/single_controller/ray/base.py, _check_resource_available"
            yield Finding("too-few-gpus", "warning", (key,), message, f"Set {key}={count}.", source)
            return


def heads_divide(job: Job) -> Iterator[Finding]:
    """Flag a TP or Ulysses size that does not divide the model's attention heads or key-value heads."""
    model = architecture_of(job.model)
    splits = {
        job.split_keys[0]: "megatron/core/transformer/transformer_config.py" if job.megatron else "the Ulysses patch"
    }
    if job.launch.form is not Form.RESOLVED:  # in a job that has started, the engine says so itself
        splits[job.engine_split_key] = "the rollout engine's model loader"
    for key, source in splits.items():
        size = known(lambda: job.size(key, 1)) or 1  # noqa: B023 - called at once
        fitting = [
            n for n in range(1, size + 1) if not model.heads % n and not (model.kv_heads % n and n % model.kv_heads)
        ]
        if size not in fitting:
            what = f"{model.heads} attention heads" if model.heads % size else f"{model.kv_heads} key-value heads"
            message = f"The model's {what} cannot be divided among {size} GPUs, so the job stops as it loads the model."
            yield Finding("parallel-sizes", "error", (key, job.model_key), message, f"Set {key}={fitting[-1]}.", source)


def small_micro_batches(job: Job) -> Iterator[Finding]:
    """Note a small model that is trained in many micro-batches of few tokens."""
    if job.by_tokens or job.launch.form is Form.FRAGMENT:
        return
    passes, parameters = job.step // job.dp // job.micro, known(lambda: architecture_of(job.model).parameters)
    if passes >= MANY_PASSES and job.tokens <= FEW_TOKENS and (parameters or least_parameters(job.model)) < SMALL_MODEL:
        message = (
            f"Each GPU makes {passes:,} passes of at most {job.tokens:,} tokens for one optimizer step. "
            "That is too few tokens to keep it busy on a model of this size."
        )
        fix = f"Raise {job.micro_key}, or set {job.sets_token_budget}."
        yield Finding("small-micro-batches", "note", (job.micro_key,), message, fix, "docs/patches.md, pack")


def eager_rollout(job: Job) -> Iterator[Finding]:
    """Note a rollout engine whose default CUDA graphs have been turned off."""
    key = job.eager_key
    if job.get(key) and job.changed(key):
        message = f"{key} turns off the CUDA graphs that {job.release} uses by default, which slows decoding."
        fix = "Remove it, unless the engine is short of memory, or your runs learn worse with the graphs."
        yield Finding("eager-rollout", "note", (key,), message, fix, "https://github.com/volcengine/verl/issues/3660")


CHECKS = (fits, crowded_rollout, partial_offload, visible_gpus, heads_divide, small_micro_batches, eager_rollout)
