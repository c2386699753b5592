"""The rule on settings that never reach the optimizer or the model. `releases/flow.py` is how they are found."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rlpatch.config.launch import Finding, Severity, sections_of
from rlpatch.config.lookup import UnknownError
from rlpatch.job import Job
from rlpatch.tools.check.releases import sources, tables
from rlpatch.trainers.skyrl.job import MEGATRON as SKYRL_MEGATRON
from rlpatch.trainers.verl.job import MODEL, TRANSFORMER, VerlJob


@dataclass(frozen=True)
class _Advice:
    """What to write in place of a setting. In both texts, `{section}` is the section that holds it."""

    fix: str = "Remove it."
    replacement: str = ""  # the key that does its work


_FUSED = _Advice(f"Set {MODEL}.use_fused_kernels=True, or let rlpatch's logits patch save that memory.")
# By the setting's name. This only words the fix: a setting that is not here is found all the same.
_ADVICE = {
    "betas": _Advice(
        "From verl 0.6, set +{section}.override_optimizer_config.adam_beta1 and adam_beta2.",
        "{section}.override_optimizer_config.adam_beta2",
    ),
    **dict.fromkeys(
        ("lr_scheduler_type", "warmup_style"),
        _Advice("Choose the schedule with {section}.lr_decay_style.", "{section}.lr_decay_style"),
    ),
    "min_lr_ratio": _Advice("Set {section}.min_lr, which is a rate and not a ratio.", "{section}.min_lr"),
    "grad_clip": _Advice("Set {section}.optim.clip_grad.", "{section}.optim.clip_grad"),
    "enable_gradient_checkpointing": _Advice(
        f"Set {TRANSFORMER}.recompute_granularity=full, with recompute_method=uniform and recompute_num_layers=1.",
        f"{TRANSFORMER}.recompute_granularity",
    ),
    "enable_activation_offload": _Advice(f"Remove it, and recompute with {TRANSFORMER}.recompute_granularity."),
    "use_liger": _Advice(f"Remove it. Megatron has its own fusions, in {TRANSFORMER}."),
    "entropy_checkpointing": _FUSED,
    "entropy_from_logits_with_chunking": _FUSED,
    "freeze_vision_tower": _Advice("To keep the tower as it is, train a LoRA with exclude_modules."),
    "model_config_kwargs": _Advice(f"Use {SKYRL_MEGATRON}.transformer_config_kwargs."),
}


def never_read(job: Job) -> Iterator[Finding]:
    """Flag each setting of the optimizer or the model that no code of the job's backend reads."""
    is_other_backend = isinstance(job, VerlJob) and not job.has_known_workers
    if is_other_backend or job.release.version is None or job.launch.is_old_skyrl:
        return
    table = tables.unread(job.release.trainer, job.release.version, "megatron" if job.megatron else "fsdp")
    if table is None:
        return
    for key in job.launch.settings:
        listed = next((name for name in (key, *sections_of(key)) if name in table.keys), None)
        if listed is None:
            continue
        with contextlib.suppress(UnknownError):
            if _expects_an_effect(job, key) and not _may_be_read(job, listed, table):
                yield _finding(job, key, listed, table)


def _expects_an_effect(job: Job, key: str) -> bool:
    """Return whether the launch asks for something by a key. One that the trainer refuses is left to `unknown-key`."""
    is_accepted = key in job.defaults or job.launch.settings[key].prefix != "" or job.launch.trainer == "skyrl"
    # Gradient checkpointing is on by default, and yet a launch that names it expects recomputation.
    turns_on = job.chosen(key) and job.get(key) is True and key.rpartition(".")[2] in _ADVICE
    return is_accepted and (job.changed(key) or turns_on)


def _may_be_read(job: Job, listed: str, table: tables.Unread) -> bool:
    """Return whether a key's switches are on, or the job's own source names it more often than the table's did."""
    switches, name = table.keys[listed], listed.rpartition(".")[2]
    if switches and all(map(job.get, switches)):
        return True
    folder = job.release.folder
    return folder is not None and sources.mentions(folder, table.backend, name) > table.mentions[name]


def _finding(job: Job, key: str, listed: str, table: tables.Unread) -> Finding:
    """Return the finding for a key that is `listed` in the table, or lies in a section that is."""
    section, _, name = listed.rpartition(".")
    advice = _ADVICE.get(name, _Advice())
    needed = " and ".join(switch.rpartition(".")[2] for switch in table.keys[listed])
    reads = f"reads it only for {needed}, which is off" if needed else "has no code that reads it"
    message = f"{key} does nothing: on {'Megatron' if job.megatron else 'FSDP'}, {job.release} {reads}."
    if key not in job.defaults and f"{section}._target_" in job.defaults:
        message += " If its section's dataclass has no such field, the job stops at start."
    source = f"the source of {job.release.trainer} {table.release}, followed from {section}"
    replacement = advice.replacement.format(section=section)
    if replacement in job.launch.settings and job.get(replacement) not in (None, job.defaults.get(replacement)):
        fix = f"Remove it: {replacement.rpartition('.')[2]} already does that."
        return Finding("unread-setting", "note", (key,), message, fix, source)
    severity: Severity = "warning" if job.get(key) else "note"
    return Finding("unread-setting", severity, (key,), message, advice.fix.format(section=section), source)


CHECKS = (never_read,)
