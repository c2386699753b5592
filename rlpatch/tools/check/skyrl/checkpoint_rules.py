"""Rules on SkyRL's checkpoints: saves that are trusted too early or fill the host, and resumes that fail."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding
from rlpatch.tools.check.megatron import checkpoints
from rlpatch.tools.check.skyrl.footprint import OPTIMIZER
from rlpatch.trainers.skyrl.job import MEGATRON, SkyrlJob


def _saves(job: SkyrlJob) -> bool:
    return job.megatron and job.is_positive("trainer.ckpt_interval")


def unfinished_latest(job: SkyrlJob) -> Iterator[Finding]:
    """Flag asynchronous saves, which SkyRL names the latest, and prunes for, a whole interval before it finishes them.

    It is a warning if that deletes the only whole checkpoint. A save to a cloud path is always synchronous.
    """
    keys = (f"{MEGATRON}.async_dist_ckpt_save", "trainer.max_ckpts_to_keep")
    is_local = "://" not in job.text("trainer.ckpt_path")
    if not (_saves(job) and job.is_release(">=0.4,<0.6") and job.get(keys[0]) and is_local):
        return
    message = f"{job.release} names an asynchronous checkpoint the latest at once, and finishes it at the next save."
    source = "https://github.com/NovaSky-AI/SkyRL/pull/2145"
    if job.get(keys[1]) == 1:
        message += " It also deletes the only other one, so a job that is killed has nothing to resume from."
        fix = f"Set {keys[0]}=false, or keep 2 or more."
        yield Finding("async-save", "warning", keys, message, fix, source, fixed_by="checkpoint")
    else:
        message += " If the job is killed, the latest checkpoint cannot be loaded."
        fix = f"Resume from the one before, with trainer.resume_mode=from_path, or set {keys[0]}=false."
        yield Finding("async-save", "note", keys[:1], message, fix, source, fixed_by="checkpoint")


def cpu_optimizer_resume(job: SkyrlJob) -> Iterator[Finding]:
    """Flag a CPU optimizer with fully reshardable checkpoints before 0.5. SkyRL itself repairs the default format."""
    if _saves(job) and job.is_release("<0.5"):
        yield from checkpoints.unloadable_cpu_optimizer(job, MEGATRON, OPTIMIZER)


def gathered_save(job: SkyrlJob) -> Iterator[Finding]:
    """Flag fully reshardable saves of a large optimizer."""
    if _saves(job):
        yield from checkpoints.gathered_save(job, MEGATRON)


CHECKS = (unfinished_latest, cpu_optimizer_resume, gathered_save)
