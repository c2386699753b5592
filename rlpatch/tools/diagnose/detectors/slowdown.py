"""A phase that jumps to a slower level and stays there. `creep` calls this, since a jump also fits a rising line."""

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import Finding, duration
from rlpatch.tools.diagnose.fitting import FEWEST_STEPS, Trend, line, spread
from rlpatch.tools.diagnose.table import Steps

LEAST_JUMP, LEAST_SIGMAS = 0.10, 4.0
BETTER_FIT = 0.4  # what a jump leaves unexplained, against what a line does


def find(steps: Steps, phase: str, fit: Trend, *, known_to_rise: bool = False) -> Finding | None:
    """Return a slowdown if one jump fits the phase's times much better than a line does.

    Unless the phase is `known_to_rise`, both levels must also last, and lie well apart.
    """
    rows, level = fit.rows, np.log(fit.adjusted)
    if not np.isfinite(level).all():
        return None
    level = np.clip(level, *np.quantile(level, (0.03, 0.97)))
    level -= level.mean()
    before = np.arange(1, len(level))
    explained = np.cumsum(level)[:-1] ** 2 * len(level) / (before * (len(level) - before))
    jump, whole = int(explained.argmax()) + 1, float((level**2).sum())
    age = steps.age[rows]
    by_line = line(age, level)[1] ** 2 * float(((age - age.mean()) ** 2).sum())
    if whole - explained.max() > BETTER_FIT * (whole - by_line):
        return None
    old, new = (float(np.median(part)) for part in np.split(fit.adjusted, [jump]))
    noise = max(spread(part) for part in np.split(level, [jump]))
    lasts = min(jump, len(rows) - jump) >= FEWEST_STEPS
    if not known_to_rise and not (lasts and np.log(new / old) > max(LEAST_SIGMAS * noise, np.log1p(LEAST_JUMP))):
        return None
    number, equal = int(steps.number[rows[jump]]), "" if steps.load is None else ", at equal tokens"
    return Finding(
        "slowdown",
        fault=new / old - 1 >= LEAST_JUMP * (2 if phase in phases.FOLLOW_THE_TEXT else 1),
        phase=phase,
        message=f"{phase} jumps from {duration(old)} to {duration(new)} at step {number:,} and stays there{equal}.",
        fix="Look at what changed there: a restart on other nodes, a throttled device, or a schedule in the config.",
        evidence={"step": number, "before_s": old, "after_s": new},
        lost_s=(new - old) * (len(rows) - jump) * steps.stride,
        at=[number],
    )
