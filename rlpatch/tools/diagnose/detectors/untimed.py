"""Time in each step that none of the trainer's timers covers."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import Finding, duration
from rlpatch.tools.diagnose.table import Steps

FEWEST_STEPS = 3
LEAST_SHARE, FAULT_SHARE = 0.10, 0.20
LEAST_S = 1.0  # a driver needs about this long to pass a batch around


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a finding if at least 10% of a typical step lies outside every timer."""
    rows = steps.steady & (steps.in_phases > 0)
    whole_record = steps.ranks is not None and steps.format == "rlpatch-record"
    covered = steps.timers_cover_step and any(name in steps.phases for name in phases.TRAINING)
    if rows.sum() < FEWEST_STEPS or not (covered or whole_record):
        return
    outside = np.maximum(steps.busy - steps.in_phases, 0)[rows]
    seconds, share = float(np.median(outside)), float(np.median(outside / steps.busy[rows]))
    if share < LEAST_SHARE or seconds < LEAST_S:
        return
    timed, whole = float(np.median(steps.in_phases[rows])), float(np.median(steps.busy[rows]))
    message = (
        f"No timer covers {duration(seconds)} of each step ({share:.0%}): "
        f"the timers add up to {duration(timed)}, and a step takes {duration(whole)}."
    )
    fix = (
        "Time the code between the phases with `rlpatch.phase(name)`, or sample it with `py-spy`. "
        "Start with data loading, logging and callbacks."
    )
    evidence = {"untimed_s": seconds, "timed_s": timed, "step_s": whole}
    lost = float(outside.sum()) * steps.stride
    fault = covered and share >= FAULT_SHARE
    yield Finding("untimed", fault, "untimed", message, fix, evidence, lost_s=lost)
