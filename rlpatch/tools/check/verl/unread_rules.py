"""Settings that verl accepts to no effect, other than those that `rules/unread.py` finds in the release's source."""

from collections.abc import Iterator

from rlpatch.config.launch import UNKNOWN, Finding
from rlpatch.config.lookup import known
from rlpatch.trainers.verl.job import ACTOR, MODEL, ROLLOUT, WORKERS, VerlJob

# What the config still has, though no code reads it: the releases in which that is so, and what to do.
_NEVER_READ = {
    f"{WORKERS}.nccl_timeout": (">=0.8,<0.10", "Remove it: the workers use torch's default timeout."),
    f"{ROLLOUT}.ignore_eos": (">=0.7.1,<0.9", "Use verl 0.9.1, which reads it again."),
    f"{ROLLOUT}.multi_stage_wake_up": (">=0.7.1,<0.10", "Remove it."),
    f"{ROLLOUT}.over_sample_rate": (">=0.7.1,<0.10", "Remove it."),
}
# The keys from before 0.7.1 that choose the reward, and their successors.
_OLD_REWARD = {
    "custom_reward_function.path": "reward.custom_reward_function.path",
    "custom_reward_function.name": "reward.custom_reward_function.name",
    "reward_model.enable": "reward.reward_model.enable",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "sandbox_fusion.url": "reward.sandbox_fusion.url",
}


def old_reward_keys(job: VerlJob) -> Iterator[Finding]:
    """Flag the reward keys from before 0.7.1 where they are ignored.

    `main_ppo` in 0.7.1 and 0.8 copies them to their new places. Later entry points only accept them.
    """
    if not (job.stock and (job.is_release(">=0.9") or job.launch.entry.endswith("_sync"))):
        return
    for old, new in _OLD_REWARD.items():
        value = job.launch.settings[old].value if old in job.launch.settings else None
        if value and not job.chosen(new) and value != known(lambda: job.get(new)):  # noqa: B023 - called at once
            # An unknown value may be null, and another reward manager may give the same scores.
            certain = old in ("custom_reward_function.path", "reward_model.enable") and value is not UNKNOWN
            yield Finding(
                "unread-setting",
                "error" if certain else "warning",
                (old,),
                f"{job.release} accepts {old} but never reads it, so the job does not get the reward that was meant.",
                f"Write {new}.",
                "verl/experimental/reward_loop/reward_loop.py, migrate_legacy_reward_impl",
            )


def unread_by_release(job: VerlJob) -> Iterator[Finding]:
    """Flag a setting that the release still accepts but no longer reads."""
    for key, (releases, fix) in _NEVER_READ.items():
        if job.stock and job.is_release(releases) and job.changed(key):
            message = f"{key} does nothing: {job.release} accepts it, but has no code that reads it."
            yield Finding("unread-setting", "warning", (key,), message, fix, "verl/workers/config")


def other_backends_lora(job: VerlJob) -> Iterator[Finding]:
    """Flag a LoRA rank that is set under the other backend's key, so that all the weights are trained."""
    fsdp_key, megatron_key = f"{MODEL}.lora_rank", f"{MODEL}.lora.rank"
    unread, read = (fsdp_key, megatron_key) if job.megatron else (megatron_key, fsdp_key)
    if job.has_known_workers and job.is_positive(unread) and not job.is_positive(read):
        message = (
            f"{'Megatron' if job.megatron else 'FSDP'} does not read {unread}, so it builds no adapter, "
            "and all the weights are trained at the learning rate that was meant for one."
        )
        fix = f"Write {read}, and likewise for its alpha." if read in job.defaults else "Use verl 0.7 or later."
        yield Finding("unread-setting", "warning", (unread,), message, fix, "verl/workers/config/megatron_peft.py")


def unread_filter(job: VerlJob) -> Iterator[Finding]:
    """Flag `filter_groups` in a training loop that does not filter."""
    key = "algorithm.filter_groups.enable"
    if job.stock and job.get(key) and not (job.is_release(">=0.9") and job.get("trainer.use_v1")):
        message = f"This training loop of {job.release} never reads algorithm.filter_groups, so no group is dropped."
        fix = "Use the DAPO recipe's entry point, or verl 0.9's default trainer."
        yield Finding("unread-setting", "warning", (key,), message, fix, "verl/trainer/ppo/ray_trainer.py")


def unread_sizes(job: VerlJob) -> Iterator[Finding]:
    """Note a token budget without dynamic batching, or a micro-batch size with it."""
    if not job.by_tokens and job.chosen(job.budget_key):
        message = f"{job.budget_key} does nothing without use_dynamic_bsz."
        fix = f"Set {ACTOR}.use_dynamic_bsz=True, or size micro-batches with {job.micro_key}."
        yield Finding("unread-setting", "note", (job.budget_key,), message, fix, "verl/trainer/config/actor")
    elif job.by_tokens and job.chosen(job.micro_key) and job.get(job.micro_key) and job.is_release(">=0.6"):
        message = f"{job.micro_key} does not size micro-batches under use_dynamic_bsz."
        fix = f"Size them with {job.budget_key}."
        yield Finding("unread-setting", "note", (job.micro_key,), message, fix, "verl/trainer/config/actor")


CHECKS = (old_reward_keys, unread_by_release, other_backends_lora, unread_filter, unread_sizes)
