"""Memory that keeps growing, and how many steps are left before it runs out."""

from collections.abc import Iterator

import numpy as np

from rlpatch.tools.diagnose.finding import Finding, size, turn_on
from rlpatch.tools.diagnose.fitting import line
from rlpatch.tools.diagnose.table import Column, Indices, Steps

FEWEST_STEPS = 12
LEAST_BYTES, LEAST_GROWTH = 128 << 20, 0.05
SHARED_GROWTH = 0.25  # for a figure that others add to, or that caches fill
FAR_OFF = 100_000  # steps
# Each figure's place, its name for people, and whether it is the job's own live memory.
KINDS = {
    "host": ("host", "Resident memory", True),
    "node": ("host", "The node's used memory", False),
    "device_allocated": ("device", "Allocated device memory", True),
    "device_reserved": ("device", "Reserved device memory", False),
    "device_peak": ("device", "Peak device memory", False),
}


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield at most one finding for host memory and one for device memory."""
    reported = set()
    # Where the patches spend the free memory, the peak is meant to rise, and it stops short of the device's size.
    spends = any(event and event.figures.get("spent") for event in (steps.ranks.fullest if steps.ranks else ()))
    for kind, (place, _, is_live_memory) in KINDS.items():
        if spends and place == "device" and not is_live_memory:
            continue
        if place not in reported and kind in steps.memory and (finding := _growth(steps, kind)):
            reported.add(place)
            yield finding


def _since_last_start(steps: Steps, column: Column) -> Indices:
    """Return the rows of the job's latest start that logged this column for enough steps."""
    starts = np.flatnonzero(steps.age == 0)
    rows = np.flatnonzero((steps.age > 0) & np.isfinite(column))
    for start, end in zip(starts[::-1][:20], [len(steps), *starts[::-1]], strict=False):
        if len(chosen := rows[(rows >= start) & (rows < end)]) >= FEWEST_STEPS:
            return np.asarray(chosen)
    return rows[:0]


def _slope(numbers: Indices, used: Column, least_growth: float) -> float | None:
    """Return the growth in bytes per step, or None unless each quarter of the run holds clearly more than the last.

    That passes over caches, which level off.
    """
    levels = np.array([np.median(part) for part in np.array_split(used, 4)])
    gains = np.diff(levels)
    whole = gains.sum() * 4 / 3
    if whole < max(LEAST_BYTES, least_growth * levels[0]) or gains[1:].min() < gains.sum() / 6:
        return None
    slope = line(numbers[len(used) // 4 :], used[len(used) // 4 :])[1]
    return slope if slope > 0 else None


def _growth(steps: Steps, kind: str) -> Finding | None:
    place, label, is_live_memory = KINDS[kind]
    used, rank = steps.memory[kind], None
    rows = _since_last_start(steps, used)
    if not len(rows):
        return None
    numbers, least = steps.number[rows], LEAST_GROWTH if is_live_memory else 2 * LEAST_GROWTH
    if steps.ranks and kind in steps.ranks.figures:  # a small rank's growth would not show in the highest figure
        matrix, quarter = np.nan_to_num(steps.ranks.figures[kind][rows]), len(rows) // 4
        gains = np.median(matrix[-quarter:], axis=0) - np.median(matrix[:quarter], axis=0)
        worst = int(gains.argmax())
        if matrix[:, worst].all() and _slope(numbers, matrix[:, worst].astype(float), least):
            used, rank = steps.ranks.figures[kind][:, worst].astype(float), steps.ranks.processes[worst].rank
    slope = _slope(numbers, used[rows], least)
    if slope is None:
        return None
    first, last = float(np.median(used[rows[:3]])), float(np.median(used[rows[-3:]]))
    left = _steps_left(steps, kind, rows, slope, last)
    label += "" if rank is None else f" of rank {rank}"
    message = f"{label} grows by {size(slope)} a step, from {size(first)} to {size(last)}."
    if left is None and place == "device" and ("device" in steps.limits or "device_total" in steps.memory):
        message += " The figures pass the device's size, as when they count a sleeping vLLM, so the room is unknown."
    elif left is None:
        message += f" Give --{place}-gib to see when it runs out."
    else:
        message += f" At that rate it runs out in about {left:,} steps."
    follows_tokens = _follows_tokens(steps, rows, used[rows])
    if follows_tokens:
        cause, fix = "longer responses", turn_on(steps, "autotune", "Lower `autotune.target` or the token budget.")
    elif kind == "device_allocated":
        cause, fix = "tensors kept from step to step", "Look for tensors kept in lists or metrics without `.item()`."
    else:
        cause = (
            "freed pages that glibc keeps, or objects kept from step to step" if place == "host" else "fragmentation"
        )
        fix = turn_on(
            steps, "allocator", "Lower `allocator.every`. If it still grows, something keeps each step's data."
        )
    if left is None:
        fault = not follows_tokens and (is_live_memory or last > (1 + SHARED_GROWTH) * first)
    else:
        fault = left < (int(np.ptp(numbers)) if follows_tokens else FAR_OFF)
    evidence = {"bytes_per_step": slope, "first": first, "last": last}
    return Finding(
        "memory_growth",
        fault,
        place,
        message,
        fix,
        {**evidence, "figure": kind},
        cause=cause,
        rank=rank,
        steps_left=left,
    )


def _steps_left(steps: Steps, kind: str, rows: Indices, slope: float, used: float) -> int | None:
    """Return how many more steps fit in memory at this slope, or None if the capacity is unknown."""
    place = KINDS[kind][0]
    last = {name: column[rows[-1]] for name, column in steps.memory.items() if np.isfinite(column[rows[-1]])}
    if place == "device":  # it fails at the peak, which rises with what is held
        free = steps.limits.get("device", last.get("device_total", np.nan)) - max(used, last.get("device_peak", 0))
        if free < 0:
            return None
    elif "host" in steps.limits or "host_available" not in last:
        free = steps.limits.get("host", np.nan) - used
    else:
        free = last["host_available"]
    if kind == "host" and steps.ranks and "host" in steps.ranks.figures:  # a node's processes share its memory
        matrix = np.nan_to_num(steps.ranks.figures["host"][rows]).astype(float)
        hosts = np.array([process.host for process in steps.ranks.processes])
        nodes = [matrix[:, hosts == host].sum(axis=1) for host in set(hosts)]
        slope = max(slope, *(line(steps.number[rows], node)[1] for node in nodes))
        if "host" in steps.limits:
            free = steps.limits["host"] - max(used, *(node[-1] for node in nodes))
    return None if np.isnan(free) else int(max(free, 0) / slope)


def _follows_tokens(steps: Steps, rows: Indices, used: Column) -> bool:
    """Return whether memory rises and falls with each step's tokens. A lifetime peak need only rise with them."""
    if steps.load is None or not np.isfinite(load := steps.load[rows]).all():
        return False
    quarter = len(rows) // 4
    if np.median(load[-quarter:]) < 1.2 * np.median(load[:quarter]):
        return False
    changes = np.diff(load), np.diff(used)
    if np.mean(changes[1] == 0) > 0.3:
        return True
    return all(change.std() > 0 for change in changes) and np.corrcoef(*changes)[0, 1] > 0.6
