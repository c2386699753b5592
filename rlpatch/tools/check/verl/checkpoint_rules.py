"""Rules on verl's checkpoints: saves that never finish or fill the host, and resumes that lose what was learned."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding, Severity
from rlpatch.config.lookup import UnknownError
from rlpatch.tools.check.megatron import checkpoints
from rlpatch.tools.check.verl.footprint import OPTIMIZER
from rlpatch.trainers.verl.job import ACTOR, MEGATRON, VerlJob

_MANAGER = "verl/utils/checkpoint/megatron_checkpoint_manager.py"
_NEVER_THE_LATEST = "No checkpoint is named the latest, so a restart begins again at step 1."


def _roles(job: VerlJob) -> tuple[str, ...]:
    """Return the sections of the models that are trained, each of which has a checkpoint of its own."""
    return (ACTOR, "critic") if job.has_critic else (ACTOR,)


def _contents(job: VerlJob, role: str, use: str) -> list[str]:
    """Return what a role's checkpoints hold, if `use` is "save", or what a resume takes from them, if it is "load"."""
    contents = job.get(key := f"{role}.checkpoint.{use}_contents")
    if not isinstance(contents, list | tuple):
        raise UnknownError(key)
    return list(contents)


def _saves(job: VerlJob) -> bool:
    return job.is_positive("trainer.save_freq") and not job.get("trainer.val_only")


def _may_resume(job: VerlJob) -> bool:
    """Return whether the job trains on from a checkpoint now, or would after a restart."""
    mode = job.get("trainer.resume_mode")
    return not job.get("trainer.val_only") and (mode == "resume_path" or (mode == "auto" and _saves(job)))


def unfinished_saves(job: VerlJob) -> Iterator[Finding]:
    """Flag `async_save` on Megatron. Only 0.7's legacy workers finish such a save; before 0.7 none even starts.

    It is an error if the weights themselves are in the part that is lost.
    """
    finishes = job.is_release(">=0.7") and not job.uses_engines
    if not (job.megatron and _saves(job) and job.is_release("<0.10")) or finishes or job.shards_weights:
        return
    for role in _roles(job):
        if not job.get(key := f"{role}.checkpoint.async_save"):
            continue
        saved = _contents(job, role, "save")
        by_bridge = job.get(f"{role}.megatron.use_mbridge") and not job.get(f"{role}.megatron.use_dist_checkpointing")
        keeps_weights = by_bridge or "hf_model" in saved  # Hugging Face's format is written at once
        if job.is_release(">=0.9") and by_bridge and not {"optimizer", "extra"} & set(saved):
            continue  # nothing is left to write in the background
        message = f"{job.release} never finishes an asynchronous save, so no checkpoint can be resumed"
        message += "." if keeps_weights else ", and its weights cannot be loaded."
        if role == ACTOR and job.is_release(">=0.7"):
            message += f" {_NEVER_THE_LATEST}"
        severity: Severity = "warning" if keeps_weights else "error"
        yield Finding("async-save", severity, (key,), message, f"Set {key}=False.", _MANAGER, fixed_by="checkpoint")


def unnamed_saves(job: VerlJob) -> Iterator[Finding]:
    """Flag `async_save` on other backends, where the trainer leaves it to Megatron to name the latest checkpoint."""
    key = f"{ACTOR}.checkpoint.async_save"
    if not job.megatron and job.is_release(">=0.7,<0.10") and job.get(key) and _saves(job):
        message = f"Only Megatron has asynchronous saves, but {job.release} waits for one. {_NEVER_THE_LATEST}"
        source = "https://github.com/verl-project/verl/issues/7952"
        yield Finding("async-save", "warning", (key,), message, f"Set {key}=False.", source)


def _copies_weights_at_start(job: VerlJob, role: str) -> bool:
    """Return whether a role's optimizer makes its master weights as it is built, which is before any resume.

    The precision-aware optimizer, which fp16 turns on, makes them in its first step. Weights in fp32 need none.
    """
    dtype, overrides = job.text(f"{role}.megatron.dtype"), f"{role}.optim.override_optimizer_config"
    if job.get(f"{overrides}.optimizer_cpu_offload"):
        return True
    is_precision_aware = any(job.get(f"{part}.use_precision_aware_optimizer") for part in (overrides, f"{role}.optim"))
    return not (is_precision_aware or dtype in ("float16", "float32"))


def weights_only_resume(job: VerlJob) -> Iterator[Finding]:
    """Flag a resume on Megatron without the optimizer, whose master weights then undo the loaded ones."""
    if not (job.megatron and job.is_release("<0.10") and _may_resume(job)) or job.shards_weights:
        return
    for role in _roles(job):
        # Before 0.6, whatever is saved is also read into the optimizer.
        loaded = _contents(job, role, "load") + (_contents(job, role, "save") if job.is_release("<0.6") else [])
        if "optimizer" not in loaded and {"model", "hf_model"} & set(loaded) and _copies_weights_at_start(job, role):
            keys = tuple(f"{role}.checkpoint.{use}_contents" for use in ("save", "load"))
            yield Finding(
                "weights-only-resume",
                "warning",
                tuple(key for key in keys if "optimizer" not in job.get(key)),
                "A resume without the optimizer leaves its master weights as the job began. The first update copies "
                "them over the loaded weights, so all earlier training is lost, with no message.",
                f"Keep optimizer in {keys[0]} and load_contents. To go on from weights alone, give them as the "
                "model's path, with trainer.resume_mode=disable.",
                f"{_MANAGER}, load_checkpoint",
                fixed_by="checkpoint",
            )


def cpu_optimizer_resume(job: VerlJob) -> Iterator[Finding]:
    """Flag a resume that does not restore the CPU optimizer.

    Megatron takes a dummy step to allocate that optimizer's state. Its count survives a load in the default format,
    and from 0.9 the step comes after the weights are loaded, and overwrites them.
    """
    key = f"{OPTIMIZER}.optimizer_cpu_offload"
    if not (job.megatron and job.is_release(">=0.7,<0.10") and job.get(key) and _may_resume(job)):
        return
    if "optimizer" not in _contents(job, ACTOR, "load"):
        return
    if crashes := list(checkpoints.unloadable_cpu_optimizer(job, MEGATRON, OPTIMIZER)):
        yield from crashes
    elif job.is_release(">=0.9") or not job.get(f"{MEGATRON}.{checkpoints.RESHARDABLE}", True):
        message = (
            "After a resume with the CPU optimizer, Adam's step count starts again, which changes the updates' size."
        )
        if job.is_release(">=0.9"):
            message += " The first rollout also comes from the model that the job began with."
        fix = f"If the optimizer fits the GPUs for the update, use {MEGATRON}.optimizer_offload=True in its place."
        source = checkpoints.CPU_OPTIMIZER_REPORT
        yield Finding("cpu-optimizer-resume", "warning", (key,), message, fix, source, fixed_by="checkpoint")


def gathered_save(job: VerlJob) -> Iterator[Finding]:
    """Flag fully reshardable saves of a large optimizer, which are the default in 0.7.1."""
    if job.megatron and _saves(job) and "optimizer" in _contents(job, ACTOR, "save"):
        yield from checkpoints.gathered_save(job, MEGATRON)


CHECKS = (unfinished_saves, unnamed_saves, weights_only_resume, cpu_optimizer_resume, gathered_save)
