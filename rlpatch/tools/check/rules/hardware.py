"""Whether the model and the layout suit the GPUs."""

from collections.abc import Iterator
from dataclasses import replace

from rlpatch.config.launch import Finding, Form, Severity
from rlpatch.config.lookup import known
from rlpatch.job import Job
from rlpatch.tools.architecture import architecture_of, least_parameters
from rlpatch.tools.check.logits import GB
from rlpatch.tools.check.memory.estimate import DEVICES, GIB, Estimate, estimate, nearest_that_fits
from rlpatch.tools.check.memory.phases import PARTS, total

USUAL_GB, LARGE_GB = 80, 96
MANY_PASSES, FEW_TOKENS, SMALL_MODEL = 32, 2048, 15e9
WHEN = {"training": "training", "log_prob": "the log-prob passes", "rollout": "the rollout"}


def _beside_no_cache(found: Estimate) -> Estimate:
    return replace(found, device_gb=None)


def engine_has_room(job: Job) -> Iterator[Finding]:
    """Engines differ in whether their share includes what others hold, so this may only shrink their cache."""
    found = estimate(job)
    parts, size = found.phases["rollout"], (found.device_gb or 0) * GIB
    if total(_beside_no_cache(found).peak[1]) <= size < total(parts) and job.launch.form is not Form.FRAGMENT:
        keys = tuple(filter(None, map(found.footprint.keys.get, ("offloads_weights", "offloads_optimizer"))))
        message = (
            f"The trainer keeps {(total(parts) - parts['rollout']) / GB:,.0f} GB on each GPU during the rollout, and "
            f"the engine asks for {parts['rollout'] / GB:,.0f} GB more. It may run out of memory as it wakes up."
        )
        fix = "Offload the parameters and the optimizer, or lower gpu_memory_utilization."
        yield Finding("crowded-rollout", "note", keys, message, fix, "docs/memory.md")


def fits(job: Job) -> Iterator[Finding]:
    """What cannot be avoided is an error. Rows may never reach their full length, so the rest is a warning."""
    if job.launch.form is Form.FRAGMENT:
        return
    found = estimate(job)
    (phase, parts), size = found.least, found.device_gb
    is_certain = total(parts) > (size or max(DEVICES.values())) * GIB
    phase, parts = (phase, parts) if is_certain or not size else _beside_no_cache(found).peak
    has_started = job.launch.form is Form.RESOLVED and not (size or is_certain)  # on GPUs that may well be larger
    if has_started or total(parts) <= (size or LARGE_GB) * GIB:
        return
    listed = ", ".join(f"{name} {parts[name] / GB:,.0f}" for name in PARTS if parts.get(name, 0) >= GB / 2)
    amount = "at least" if is_certain or found.is_floor or not size else "with rows of full length, about"
    against = (
        f"a GPU of {size:g} GB" if size else "any GPU" if is_certain else f"a GPU of {LARGE_GB} GB (see --gpu-memory)"
    )
    message = f"In {WHEN[phase]}, the fullest GPU needs {amount} {total(parts) / GB:,.0f} GB ({listed}), "
    message += f"more than {against} has."
    if phase == "training" and (found.footprint.offloads_weights or found.footprint.offloads_optimizer):
        message += " Offloading does not help, since all of that is on the GPU for the update."
    changes = nearest_that_fits(replace(found, device_gb=size or USUAL_GB), job)
    fix = f"The nearest layout that fits {size or USUAL_GB:g} GB: {' '.join(changes)}." if changes else ""
    fix = fix or "Put fewer tokens in a micro-batch, use more GPUs, or train a LoRA."
    if changes and not is_certain and {"activations", "logits"} & parts.keys():
        fix = f"Put fewer tokens in a micro-batch. {fix}"
    if changes and job.launch.trainer == "skyrl":
        fix = f"Keep the reference model's GPUs and the number of engines in step with the policy's. {fix}"
    severity: Severity = "error" if is_certain else "warning"
    yield Finding("too-big", severity, (job.model_key, *job.gpu_keys), message, fix, "docs/memory.md")


def visible_gpus(job: Job) -> Iterator[Finding]:
    """A Ray cluster that is already up may have more."""
    text, (wanted, nodes) = job.variable("CUDA_VISIBLE_DEVICES"), map(job.size, job.gpu_keys)
    counts = {"CUDA_VISIBLE_DEVICES shows": len(text.split(",")) if text else None}
    counts["The Slurm header asks for"] = job.launch.slurm_gpus
    for who, count in counts.items() if job.launch.form is Form.COMMAND else ():
        if count and count < wanted:
            key = job.gpu_keys[0]
            message = (
                f"{who} {count} GPU{'s' * (count > 1)}{' a node' * (nodes > 1)}, but {key} is {wanted}"
                f"{'' if job.chosen(key) else ' by default'}. "
                "Unless Ray is already up with more, the job stops or waits at start."
            )
            source = "verl/single_controller/ray/base.py, _check_resource_available"
            yield Finding("too-few-gpus", "warning", (key,), message, f"Set {key}={count}.", source)
            return


def heads_divide(job: Job) -> Iterator[Finding]:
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
    if job.by_tokens or job.launch.form is Form.FRAGMENT:
        return
    passes, size = job.step // job.dp // job.micro, known(lambda: architecture_of(job.model).parameters)
    if passes >= MANY_PASSES and job.tokens <= FEW_TOKENS and (size or least_parameters(job.model)) < SMALL_MODEL:
        message = (
            f"Each GPU makes {passes:,} passes of at most {job.tokens:,} tokens for one optimizer step. "
            "That is too few tokens to keep it busy on a model of this size."
        )
        fix = f"Raise {job.micro_key}, or set {job.sets_token_budget}."
        yield Finding("small-micro-batches", "note", (job.micro_key,), message, fix, "docs/patches.md, pack")


def eager_rollout(job: Job) -> Iterator[Finding]:
    key = job.eager_key
    if job.get(key) and job.changed(key):
        message = f"{key} turns off the CUDA graphs that {job.release} uses by default, which slows decoding."
        fix = "Remove it, unless the engine is short of memory, or your runs learn worse with the graphs."
        yield Finding("eager-rollout", "note", (key,), message, fix, "https://github.com/volcengine/verl/issues/3660")


CHECKS = (fits, engine_has_room, visible_gpus, heads_divide, small_micro_batches, eager_rollout)
