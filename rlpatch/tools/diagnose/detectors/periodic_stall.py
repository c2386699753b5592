"""Slow steps that come at a fixed interval, once validation and checkpoints are taken out."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.distributions import hypergeom_logsf
from rlpatch.tools.diagnose.finding import COLLECTIONS, Doubt, Finding, duration, turn_on
from rlpatch.tools.diagnose.fitting import Excess, excess
from rlpatch.tools.diagnose.slow_steps import explain, slow_rank
from rlpatch.tools.diagnose.table import Column, Indices, Mask, Steps, median, total

LEAST_SHARE = 0.04  # of a step
LEAST_SIGMAS = 3.0
THRESHOLDS = (1.5, 2.5, 4.0, 8.0, 20.0)  # what counts as slow, in sigmas; each is tried
FEWEST_STALLS = 4
BY_CHANCE = math.log(2e-3)
PAUSE_SHARE = 0.10  # of a step; less than this around a validation or a checkpoint is part of it
PLANNED_SHARE = 0.02  # of the run; below it, rlpatch's own pauses are not worth a word


@dataclass(frozen=True)
class Periodicity:
    """Slow steps that recur with a period, exactly or roughly."""

    log_chance: float  # of seeing this in noise, counting all the periods and offsets that could have been tried
    period: int  # in rows
    stalls: Indices  # indices into an `Excess`
    exact: bool = True


def detect(steps: Steps) -> Iterator[Finding | Doubt]:
    """Yield the least likely periodic stall, in the step time or in a phase. A sampled history also gets a doubt."""
    if len(steps) > 2 and np.mean(np.diff(steps.number) == steps.stride) < 0.6:
        yield Doubt("periodic_stall", "the steps are a sample, which can hide a period: export the whole history")
    large = {name: column for name, column in steps.phases.items() if np.any(column > LEAST_SHARE * steps.typical_s)}
    candidates = []
    for seconds in (steps.busy, *large.values()):
        above = excess(steps, seconds)
        if above and (periodicity := _strongest_periodicity(steps, above)):
            candidates.append((periodicity, above, _pause_before(steps, above.rows[periodicity.stalls])))
    if candidates:
        periodicity, above, pause = min(
            candidates, key=lambda candidate: (candidate[2] is not None, candidate[0].log_chance)
        )
        if finding := _finding(steps, periodicity, above, pause):
            yield finding


def _strongest_periodicity(steps: Steps, above: Excess) -> Periodicity | None:
    """Return the period that noise explains least, among those whose stalls are large enough to matter."""
    candidates: list[Periodicity] = []
    # What is driven by the step number keeps its beat across a restart, and what is driven by age begins again.
    for clock in (steps.number, steps.age) if steps.restarts else (steps.number,):
        beats = clock[above.rows] // steps.stride
        for threshold in THRESHOLDS:
            slow = (above.sigmas > threshold) & (above.seconds > LEAST_SHARE / 2 * steps.typical_s)
            if slow.sum() >= FEWEST_STALLS:
                candidates += [*_exact(beats, slow), *_rough(beats, slow)]
    strong = (
        periodicity
        for periodicity in candidates
        if periodicity.log_chance < BY_CHANCE
        and np.median(above.sigmas[periodicity.stalls]) >= LEAST_SIGMAS
        and np.median(above.seconds[periodicity.stalls]) >= LEAST_SHARE * steps.typical_s
    )
    return min(strong, key=lambda periodicity: periodicity.log_chance, default=None)


def _exact(beats: Indices, slow: Mask) -> Iterator[Periodicity]:
    """Yield the periods at which most steps, at one offset, are slow."""
    at = beats[slow][:5000]
    gaps = Counter(gap for apart in range(1, 5) for gap in (at[apart:] - at[:-apart]).tolist() if gap > 1)
    for period, _ in gaps.most_common(12):
        offsets, counts = np.unique(at % period, return_counts=True)
        on_beat = np.flatnonzero(beats % period == offsets[counts.argmax()])
        hits = np.flatnonzero(slow[on_beat])
        if len(hits) >= FEWEST_STALLS and len(hits) >= 0.6 * (hits[-1] - hits[0] + 1):
            log_chance = hypergeom_logsf(len(hits), len(on_beat), int(slow.sum()), len(slow))
            yield Periodicity(log_chance + math.log(period**2 * math.log(len(slow))), period, on_beat[hits])


def _rough(beats: Indices, slow: Mask) -> Iterator[Periodicity]:
    """Yield a period that may slip by a step or so, as with garbage collections, which follow allocations."""
    stalls = np.flatnonzero(slow & ~np.append(False, slow[:-1]))
    gaps = np.diff(beats[stalls])
    if len(gaps) < FEWEST_STALLS or (period := round(float(np.median(gaps)))) < 6:
        return
    slip = max(1, round(0.1 * period))
    regular = int((abs(gaps - period) <= slip).sum())
    if regular >= 0.8 * len(gaps):
        per_gap = (2 * slip + 1) / (math.e * (period - 1))  # the most that random gaps fall so close
        log_chance = (
            (regular - 1) * math.log(per_gap) + (len(gaps) - regular) * math.log(len(gaps)) + math.log(len(gaps))
        )
        yield Periodicity(log_chance, period, stalls, exact=False)


def _pause_before(steps: Steps, rows: Indices) -> str | None:
    """Return the pause that these stalls come with, if any.

    Validation and checkpoints leave caches cold and writes in flight, in their own step or the next.
    """
    announced = steps.figures.get("announced", steps.seconds * 0)
    for name, pause in (*steps.pauses.items(), ("validation or checkpoint", announced)):
        paused = np.flatnonzero(pause > 0)
        for shift in (0, 1):
            if np.isin(rows, paused + shift).mean() >= 0.8 and len(rows) >= 0.6 * len(paused):
                return name
    return None


def _phase(steps: Steps, rows: Indices, extra_s: float) -> str:
    """Return the phase that holds most of the stalls' extra time, or else `untimed` or `step`."""

    def added(seconds: Column) -> float:
        above = excess(steps, seconds) if np.any(seconds > extra_s / 2) else None
        return np.nan_to_num(median(above.seconds[np.isin(above.rows, rows)])) if above else 0.0

    working = steps.ranks.working if steps.ranks else {}
    slowest = {name: np.fmax.reduce(matrix, axis=1).astype(float) for name, matrix in working.items()}
    for level in (slowest, steps.phases):
        extra = {name: added(seconds) for name, seconds in level.items()}
        if extra and max(extra.values()) > extra_s / 2:
            return max(extra, key=extra.__getitem__)
    outside = steps.busy - total(list(steps.phases.values()), steps.busy)
    return "untimed" if steps.phases and median(outside[rows]) - median(outside[steps.steady]) > extra_s / 2 else "step"


def _finding(steps: Steps, periodicity: Periodicity, above: Excess, pause: str | None) -> Finding | None:
    rows, extra = above.rows[periodicity.stalls], float(np.median(above.seconds[periodicity.stalls]))
    period, numbers = periodicity.period * steps.stride, steps.number[rows].tolist()
    lost, phase = float(above.seconds[periodicity.stalls].sum()) * steps.stride, _phase(steps, rows, extra)
    known = explain(steps, rows, extra)
    if pause and not known and extra < PAUSE_SHARE * steps.typical_s:
        return None
    if known and phase in ("step", "untimed", "waiting"):
        phase = known.phase
    where = {"step": "", "untimed": " outside every timer"}.get(phase, f" in {phase}")
    more = " and on" if len(rows) > 4 else ""
    every = "Every" if periodicity.exact else "About every"
    message = (
        f"{every} {period:,} steps, one loses {duration(extra * steps.stride)}{where}: "
        f"{len(rows):,} times, at steps {', '.join(map(str, numbers[:4]))}{more}."
    )
    evidence = {"stalls": len(rows), "extra_s": extra * steps.stride}
    rank = known.rank if known else slow_rank(steps, rows, extra)
    on_rank = "" if rank is None else f" on rank {rank}"
    cause: str | None
    if known:
        if known.planned and lost < PLANNED_SHARE * steps.run_s:
            return None
        message += f" That matches {known.cause}{on_rank}, at {duration(known.seconds)} more in those steps."
        cause, fix = known.cause, known.fix
    elif pause:
        message += f" They come with each {pause}, on top of its own time."
        cause, fix = f"what a {pause} leaves behind: cold caches, or writes in flight", f"Space each {pause} further."
    elif "gc" in steps.figures or steps.format == "rlpatch-record":
        message += " It does not match collections."
        if on_rank:
            message += f" The time is spent{on_rank}."
        cause, fix = None, f"Look for work that runs every {period:,} steps, and time it with `rlpatch.phase(name)`."
    else:
        message += " The log does not time collections, so they cannot be matched."
        cause = None if phase in phases.FOLLOW_THE_TEXT else COLLECTIONS
        fix = (
            f"{turn_on(steps, 'gc', '')} It also times them. Otherwise look for work that runs every {period:,} steps."
        )
    fault = not known.planned if known else not pause
    return Finding(
        "periodic_stall",
        fault,
        phase,
        message,
        fix,
        evidence,
        lost_s=lost,
        cause=cause,
        likely=not known,
        rank=rank,
        period=period,
        at=numbers,
    )
