"""Validation and checkpoints that take a large share of the run, or would once another fault is fixed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlpatch.tools.diagnose.detectors.outlier import slow_pauses
from rlpatch.tools.diagnose.detectors.shares import if_large
from rlpatch.tools.diagnose.finding import SPOIL_THE_RUN, Finding, duration
from rlpatch.tools.diagnose.table import Steps, median

# Each pause's kind of finding, its noun, and its fix.
PAUSES = {
    "validation": (
        "validation",
        "validation",
        "Raise `trainer.test_freq` (SkyRL: `trainer.eval_interval`), or validate on fewer prompts.",
    ),
    "checkpoint": (
        "slow_checkpoint",
        "save",
        "Raise `trainer.save_freq` (SkyRL: `trainer.ckpt_interval`), save to a faster disk, or export the Hugging Face "
        "model only at the end.",
    ),
}


def detect(steps: Steps, others: Sequence[Finding]) -> Iterator[Finding]:
    """Yield a finding for each pause that is a large share of the run without the costliest other fault.

    Validation that takes 25% of a run takes only 13% once slow weight syncs have doubled each step.
    """
    if not steps.run_s:
        return
    names = [name for name in PAUSES if name in steps.pauses]
    alone = {name: list(_pause(steps, name, 0)) for name in names}
    delays = [
        finding
        for finding in (*others, *(finding for found in alone.values() for finding in found))
        if (finding.fault or finding.kind == "outlier") and finding.kind not in SPOIL_THE_RUN
    ]
    for name in names:
        delay_s = max((finding.lost_s or 0 for finding in delays if finding.phase != name), default=0)
        yield from alone[name] or _pause(steps, name, delay_s)


def _pause(steps: Steps, name: str, without_s: float) -> Iterator[Finding]:
    kind, noun, fix = PAUSES[name]
    seconds = steps.pauses[name].copy()
    count = int((seconds > 0).sum())
    # A job pauses after its last step however long it is, so that alone says nothing of a longer run.
    if count == 0 or (count == 1 and seconds[-1] > 0 and steps.crash is None):
        return
    if name == "checkpoint":  # one stall of the storage is an outlier, and saving less often would not cure it
        usual, rows = slow_pauses(steps, seconds)
        seconds[rows] = usual
    each = duration(median(seconds[seconds > 0]))
    message = f"{count:,} {noun}s of about {each} take SHARE." if count > 1 else f"One {noun} of {each} takes SHARE."
    if without_s:
        message += " That would be a large share once the run's other delay is fixed."
    for finding in if_large(steps, kind, name, seconds, message, fix, without_s=without_s):
        # One save does not show how often the job saves.
        yield replace(finding, fault=False) if name == "checkpoint" and count == 1 else finding
