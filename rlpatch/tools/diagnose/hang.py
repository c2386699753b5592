"""Whether a job that was ended from outside had stopped making progress long before."""

from dataclasses import dataclass

import numpy as np

from rlpatch.tools.diagnose.crash import Crash
from rlpatch.tools.diagnose.table import Steps

HOUR_S = 3600
LONGEST_TIMES = 4  # the longest step, with its validation and checkpoint
LEAST_S = HOUR_S / 4
UNTIMED_S = 2 * HOUR_S  # allowed for a start-up, validation or save that the log gives no time for
BETWEEN_STEPS = 0.1  # of the steps' time, allowed for what the trainer does outside its step timer
MOST_ZONE_HOURS = 14
INTERVALS = ("test_freq", "save_freq", "eval_interval", "ckpt_interval")


@dataclass(frozen=True)
class Hang:
    """A time without progress, at the end of a job."""

    seconds: float
    longest_step_s: float
    may_be_time_zone: bool  # Slurm's clock and the job's would differ by as much


def hang_before(crash: Crash, steps: Steps) -> Hang | None:
    """Return the hang that Slurm or the user ended, or None if the job may have been at work until then.

    verl's steps have no timestamp, so the last one's is an earlier line's plus the times of the steps in between.
    """
    ending, times = crash.ending, steps.whole[steps.before(crash) & np.isfinite(steps.whole)] * steps.stride
    if not crash.first.is_from_outside or ending.seconds is None or not len(times):
        return None
    longest, count = float(times.max()), ending.steps_within
    stepping_s = float(times[::-1][:count].sum()) + max(count - len(times), 0) * longest
    has_untimed_work = ending.is_paused or _is_pause_due(crash, steps) or count > 1
    allowed_s = max(LONGEST_TIMES * longest, UNTIMED_S if has_untimed_work else LEAST_S) + BETWEEN_STEPS * stepping_s
    if (silent_s := ending.seconds - stepping_s) <= allowed_s:
        return None
    hours, rest_s = divmod(silent_s + longest, HOUR_S)
    return Hang(silent_s, longest, may_be_time_zone=1 <= hours <= MOST_ZONE_HOURS and rest_s <= 2 * longest)


def _is_pause_due(crash: Crash, steps: Steps) -> bool:
    """Return whether the settings make the step that never ended validate or save."""
    step = (crash.after_step or 0) + 1
    return crash.ending.timer is None and any(
        (every := steps.setting(name)) and step % every == 0 for name in INTERVALS
    )
