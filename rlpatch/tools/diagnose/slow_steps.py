"""Whether slow steps are explained by something that the ranks timed."""

from dataclasses import dataclass

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.finding import COLLECTIONS, turn_on
from rlpatch.tools.diagnose.table import Column, Indices, Steps, median

EXPLAINS = 0.5  # of the time lost


@dataclass(frozen=True)
class Explanation:
    """A measured cause of some slow steps. It is `planned` if rlpatch scheduled the pause itself."""

    phase: str
    cause: str
    seconds: float  # in each slow step
    fix: str
    rank: int | None = None
    planned: bool = False


def explain(steps: Steps, rows: Indices, extra_s: float) -> Explanation | None:
    """Return garbage collection or cache cleanup as the cause, if it takes most of the extra time in these steps."""
    figures = steps.ranks.figures if steps.ranks else {}
    for patch, phase in (("gc", "gc"), ("allocator", "cleanup")):
        planned = figures.get(f"planned_{phase}")
        if planned is not None and (seconds := _extra(np.fmax.reduce(planned, axis=1), rows)) > EXPLAINS * extra_s:
            cause = f"rlpatch's scheduled `{patch}` pause"
            return Explanation(phase, cause, seconds, f"Raise `{patch}.every`.", planned=True)
    if "gc" in steps.figures and (seconds := _extra(steps.figures["gc"], rows)) > EXPLAINS * extra_s:
        fix = turn_on(steps, "gc", "Look for calls of `gc.collect()` in your own code, or lower `gc.every`.")
        return Explanation("gc", COLLECTIONS, seconds, fix, _only_rank(steps, figures.get("gc"), rows, seconds))
    cleanup = steps.finest_phases.get("cleanup")
    if cleanup is not None and (seconds := _extra(cleanup, rows)) > EXPLAINS * extra_s:
        fix = "Look for calls of `empty_cache()` in those steps."
        return Explanation("cleanup", "emptying the device's cache", seconds, fix)
    return None


def slow_rank(steps: Steps, rows: Indices, extra_s: float) -> int | None:
    """Return the rank that worked longer in these steps, if only one did."""
    return _only_rank(steps, steps.ranks.work(phases.COMPUTE), rows, extra_s) if steps.ranks else None


def _extra(seconds: Column, rows: Indices) -> float:
    """Return how much higher the median is in these rows than in the others."""
    seconds = np.nan_to_num(seconds)
    return median(seconds[rows]) - median(np.delete(seconds, rows))


def _only_rank(steps: Steps, matrix: Column | None, rows: Indices, extra_s: float) -> int | None:
    if steps.ranks is None or matrix is None or matrix.shape[1] < 2:
        return None
    matrix = np.nan_to_num(matrix)
    extra = np.median(matrix[rows], axis=0) - np.median(np.delete(matrix, rows, axis=0), axis=0)
    second, first = np.argsort(extra)[-2:]
    alone = extra[first] > EXPLAINS * extra_s and extra[second] < EXPLAINS * extra[first]
    return steps.ranks.processes[first].rank if alone else None
