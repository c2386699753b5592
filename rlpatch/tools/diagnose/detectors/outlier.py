"""Single steps, validations or checkpoints that took far longer than the rest."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose.finding import Finding, duration
from rlpatch.tools.diagnose.fitting import excess
from rlpatch.tools.diagnose.slow_steps import explain, slow_rank
from rlpatch.tools.diagnose.table import Column, Indices, Steps, median

LEAST_SIGMAS = 8.0
LEAST_S = 0.25  # a busy host can hold any process this long
PAUSE_TIMES = 5  # the usual
FIXES = {
    "step": "Look in the job's log at that step for a retry, a compilation or a slow file system.",
    "checkpoint": "Check the storage at that time: a full or shared disk, or a remote mount.",
    "validation": "Look for a validation request that hung or ran to the length limit.",
}


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield one finding for unusually slow steps, and one each for slow validations and checkpoints."""
    yield from _slow_steps(steps)
    for name, seconds in steps.pauses.items():
        usual, rows = slow_pauses(steps, seconds)
        if len(rows):
            worst = rows[seconds[rows].argmax()]
            message = (
                f"The {name} at step {steps.number[worst]:,} took {duration(seconds[worst])}, "
                f"where {duration(usual)} is usual.{_more(rows)}"
            )
            evidence = {"worst_s": float(seconds[worst]), "usual_s": usual}
            lost = float((seconds[rows] - usual).sum())
            yield Finding(
                "outlier",
                fault=False,
                phase=name,
                message=message,
                fix=FIXES[name],
                evidence=evidence,
                lost_s=lost,
                at=steps.number[rows].tolist(),
            )


def slow_pauses(steps: Steps, seconds: Column) -> tuple[float, Indices]:
    """Return the usual time of a validation or a checkpoint, and the rows in which it took far longer."""
    usual = median(seconds[seconds > 0])
    return usual, np.flatnonzero((seconds > PAUSE_TIMES * usual) & (seconds - usual > max(steps.typical_s, LEAST_S)))


def _slow_steps(steps: Steps) -> Iterator[Finding]:
    above = excess(steps, steps.busy)
    if above is None:
        return
    slow = (above.sigmas > LEAST_SIGMAS) & (above.seconds > np.maximum(steps.busy[above.rows] / 2, LEAST_S))
    rows, extra = above.rows[slow], above.seconds[slow]
    if not len(rows):
        return
    worst = rows[extra.argmax()]
    added = {name: np.nan_to_num(column[worst] - median(column)) for name, column in steps.phases.items()}
    phase = max(added, key=added.__getitem__) if added and max(added.values()) > extra.max() / 2 else "step"
    which = "Step" if steps.stride == 1 else f"The {steps.stride:,} steps up to"
    took, more = (duration(seconds * steps.stride) for seconds in (steps.busy[worst], extra.max()))
    usual = "usual" if steps.load is None else "the tokens explain"
    where = "" if phase == "step" else f", mostly in {phase}"
    message = f"{which} {steps.number[worst]:,} took {took}, which is {more} more than {usual}{where}.{_more(rows)}"
    known = explain(steps, rows, float(np.median(extra)))
    if known and known.planned:
        return
    yield Finding(
        "outlier",
        fault=known is not None and len(rows) >= 3,
        phase=phase,
        message=message + (f" That matches {known.cause}." if known else ""),
        fix=known.fix if known else FIXES["step"],
        evidence={"worst_s": float(steps.busy[worst])},
        lost_s=float(extra.sum()) * steps.stride,
        cause=known.cause if known else None,
        likely=False,
        at=steps.number[rows].tolist(),
        rank=known.rank if known else slow_rank(steps, rows, float(np.median(extra))),
    )


def _more(rows: Indices) -> str:
    return f" It is the worst of {len(rows):,}." if len(rows) > 1 else ""
