"""A job that died: of what, where, and what helps there."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.crash import CANCELLED, Crash, Error
from rlpatch.tools.diagnose.detectors import named_hang
from rlpatch.tools.diagnose.finding import Doubt, Finding, span
from rlpatch.tools.diagnose.hang import Hang, hang_before
from rlpatch.tools.diagnose.table import Steps

LONGEST_QUOTE = 400
QUOTE_INTRO = " The first error: "
WHAT = {
    "device_memory": "ran out of GPU memory",
    "host_memory": "ran out of host memory, not GPU memory,",
    "collective_timeout": "timed out in a collective",
    "disk": "could not write to its disk",
    "error": "stopped on an error",
}
WHERE = {
    **{name: f"in the {name} pass" for name in ("forward", "backward")},
    "log_prob": "in a log-prob pass",
    "optimizer": "in the optimizer's step",
    "grad_norm": "while clipping gradients",
    "grad_sync": "while reducing gradients",
    "train_other": "in the update",
    "weight_sync": "while handing over to the rollout engine",
    "offload": "while moving the model to or from the host",
    "checkpoint": "while saving or loading a checkpoint",
    "start_up": "while starting its workers",
    **{name: f"in the {name}" for name in ("rollout", "reward", "validation")},
}
_FEWER_TOKENS = (
    "Put fewer tokens in a micro-batch: lower its size or its token budget, or turn recomputation on. "
    "rlpatch's `logits` and `autotune` patches lower this peak."
)
_LESS_STATE = (
    "This memory does not depend on the batch. Spread the model over more GPUs, train a LoRA, or keep the optimizer "
    "on the CPU. `rlpatch check` names a layout that fits."
)
_BESIDE_THE_ENGINE = (
    "The trainer and the rollout engine do not fit together. Offload the parameters and the optimizer, or lower "
    "`gpu_memory_utilization`."
)
DEVICE_FIXES = {
    **dict.fromkeys(("forward", "backward", "train_other"), _FEWER_TOKENS),
    "log_prob": "Lower the log-prob passes' own micro-batch size or token budget. rlpatch's `logits` patch helps too.",
    **dict.fromkeys(("optimizer", "grad_norm", "grad_sync"), _LESS_STATE),
    **dict.fromkeys(("weight_sync", "offload"), _BESIDE_THE_ENGINE),
    **dict.fromkeys(("rollout", "validation"), "Lower `gpu_memory_utilization` or `max_num_batched_tokens`."),
    "start_up": "Check that no other job holds the GPUs. `rlpatch check` says whether the model fits this layout.",
    "checkpoint": "Save sharded checkpoints, and not the whole model on one rank.",
}
FIXES = {
    "device_memory": "`rlpatch check` estimates each phase's peak, and names a layout that fits.",
    "host_memory": "Ask for more host memory or more nodes, or offload less: optimizer state takes 12 bytes a "
    "parameter. Fewer data-loader and reward workers help too.",
    "collective_timeout": "This rank waited for one that was stuck, slow or dead. Read the other ranks' logs, or run "
    "`py-spy dump` on each while it hangs. Raise the timeout only if a phase really takes that long.",
    "disk": "The disk is most likely full. Free space, or keep fewer checkpoints.",
    "error": "rlpatch does not know this error. `rlpatch check` and `rlpatch rehearse` find many before a job starts.",
}
UNEXPLAINED = "A process died without saying why. Look for the OOM killer in its node's `dmesg`, and in Ray's logs."
_ALREADY_OFFLOADED = (
    "The trainer and the rollout engine do not fit together, though offload is on. Lower `gpu_memory_utilization`."
)
_AFTER_A_SAVE = (
    "Memory ran out within a step of saving a checkpoint, and earlier steps had fitted, so the save likely left memory "
    "behind. Resume from that checkpoint if it is whole. Then save less in it, or leave more memory free."
)
_FIND_THE_HANG = (
    "More time would not have helped. Resume from the last checkpoint. If it hangs again, run `py-spy dump` on the "
    "driver and each rank: the one whose stack differs holds up the rest."
)
_OR_A_TIME_ZONE = " That is close to whole hours, so if the job's clock is in another time zone, it did not hang."
RARE_SAVES = 0.25  # of the steps. With more, a crash follows a save by chance
PHASE_OF_TIMER = {
    timer: phase
    for phase, timers in {
        "rollout": phases.ROLLOUT,
        "log_prob": phases.LOG_PROBS,
        "train_other": phases.TRAINING,
        "weight_sync": phases.WEIGHT_SYNC,
    }.items()
    for timer in timers
} | phases.PAUSES


def detect(steps: Steps) -> Iterator[Finding | Doubt]:
    """Yield the hangs that the job named, and the crash that ended it. A crash that a hang led to is part of that."""
    named = [named_hang.finding_of(hang) for hang in steps.hangs]
    for ending in _ending(steps):
        index = next((index for index, hang in enumerate(named) if _leads_to(hang, ending)), None)
        if index is None or isinstance(ending, Doubt):
            yield ending
        else:
            named[index] = _ended_by(named[index], ending)
    yield from named


def _leads_to(hang: Finding, ending: Finding | Doubt) -> bool:
    """Return whether the job ended in the step that hung, and of nothing that would explain the hang."""
    if isinstance(ending, Doubt) or not hang.fault or ending.cause not in ("hang", "collective_timeout", "error"):
        return False
    key = "restarted" if ending.evidence["after_step"] is None else "after_step"  # SkyRL's steps have no number
    return ending.evidence[key] == hang.evidence[key]


def _ended_by(hang: Finding, crash: Finding) -> Finding:
    """Return the finding on a named hang, with the error that ended it and the time that it cost."""
    quote = "".join(crash.message.partition(QUOTE_INTRO)[1:])
    evidence = {**hang.evidence, **crash.evidence, "after_step": hang.evidence["after_step"]}
    return replace(hang, message=hang.message + quote, evidence=evidence, lost_s=crash.lost_s, share=crash.share)


def _ending(steps: Steps) -> Iterator[Finding | Doubt]:
    """Yield the crash that ended the job, or a doubt if the log ends on an error that the job may have survived.

    A job that Slurm ended and that then went on has no crash, unless it had hung.
    """
    if crash := steps.crash or next((ended for ended in steps.interruptions if hang_before(ended, steps)), None):
        error = crash.first
        evidence = {"error": error.text, "after_step": crash.after_step, "process": error.process}
        evidence |= {"other_errors": crash.echoes, "restarted": crash.was_restarted}
        finding = Finding(
            "crash",
            fault=True,
            phase=crash.phase or "step",
            message=f"{_sentence(crash, WHAT[error.cause])}{QUOTE_INTRO}{_quote(error)}",
            fix=_fix(crash, steps),
            evidence=evidence,
            cause=error.cause,
            likely=False,
            rank=error.rank,
        )
        hang = hang_before(crash, steps)
        yield _as_hang(finding, crash, hang, steps) if hang else finding
    elif last := steps.last_error:
        yield Doubt("crash", f"no step follows this error: {last.text[:LONGEST_QUOTE]}")


def _as_hang(finding: Finding, crash: Crash, hang: Hang, steps: Steps) -> Finding:
    """Return the finding on a job that was ended from outside, with the hang before that as its cause."""
    crash = replace(crash, phase=PHASE_OF_TIMER.get(crash.ending.timer or "", crash.phase))
    message = (
        f"{_sentence(crash, 'hung')} No step ended for {span(hang.seconds)}, where the longest had taken "
        f"{span(hang.longest_step_s)}.{_OR_A_TIME_ZONE if hang.may_be_time_zone else ''}"
    )
    # A rank that raises an error leaves the others waiting for it.
    first = crash.first if crash.was_restarted else steps.last_error or crash.first
    return replace(
        finding,
        cause="hang",
        phase=crash.phase or "step",
        message=f"{message}{QUOTE_INTRO}{_quote(first)}",
        fix=_FIND_THE_HANG,
        evidence={**finding.evidence, "silent_s": hang.seconds},
        lost_s=hang.seconds,
        share=hang.seconds / (hang.seconds + steps.run_s),
    )


def _sentence(crash: Crash, what: str) -> str:
    """Return a sentence that says what happened to the job, where and when."""
    error = crash.first
    words = ["The job", what]
    if crash.phase in WHERE:
        words.append(WHERE[crash.phase])
    if error.rank is not None:
        words.append(f"on rank {error.rank}")
    elif error.process:
        words.append(f"({error.process})")
    if crash.after_step:
        words.append(f"after step {crash.after_step:,}")
    elif not crash.had_trained:
        words.append("before any step in this log")
    restarted = ", and was restarted" if crash.was_restarted else ""
    return f"{' '.join(words)}{restarted}."


def _quote(error: Error) -> str:
    return error.text if len(error.text) <= LONGEST_QUOTE else f"{error.text[:LONGEST_QUOTE]}..."


def _fix(crash: Crash, steps: Steps) -> str:
    error = crash.first
    fix = DEVICE_FIXES.get(crash.phase or "") if error.cause == "device_memory" else None
    if error.cause == "device_memory" and "cache" in error.text.partition("See documentation")[0]:
        fix = "The rollout engine has no room for its cache. Raise `gpu_memory_utilization` or the engine's TP."
    elif fix == _BESIDE_THE_ENGINE and steps.setting("param_offload") and steps.setting("optimizer_offload"):
        fix = _ALREADY_OFFLOADED
    elif CANCELLED.search(error.text):
        fix = "Slurm ended the job. Resume from the last checkpoint."
    elif error.text.startswith("KeyboardInterrupt"):
        fix = "It was interrupted from outside."
    fix = fix or (UNEXPLAINED if error.is_echo else FIXES[error.cause])
    if crash.phase == "checkpoint" and not any("load_checkpoint" in frame for frame in error.frames):
        fix += " That checkpoint is incomplete: resume from the one before."
    elif error.cause in ("device_memory", "host_memory") and _follows_a_save(crash, steps):
        fix = f"{_AFTER_A_SAVE} If it also fails without a save: {fix[0].lower()}{fix[1:]}"
    return fix


def _follows_a_save(crash: Crash, steps: Steps) -> bool:
    """Return whether the job died in a step that saved or in the next one, and most of its steps did not save."""
    saved = steps.pauses.get("checkpoint", np.zeros(len(steps)))[steps.before(crash)] > 0
    if len(saved) < 2 or crash.phase == "start_up" or saved[:-1].mean() > RARE_SAVES:
        return False
    return crash.ending.has_saved or bool(saved[-1])
