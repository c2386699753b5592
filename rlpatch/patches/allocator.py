"""Return cached device memory and freed host memory now and then, on the same step on every rank.

Why: torch keeps device blocks that no longer fit any request, and glibc keeps freed pages, so both grow
until something is killed. Doing it every step has doubled weight sync times, so it is rare, and backs off.
Remove when: the trainers do this on a schedule.
"""

import ctypes
import functools
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from rlpatch.core import LivePatch, Option, Outcome, Patch, State
from rlpatch.step_ends import StepCount, at_every_step_end
from rlpatch.telemetry import device, process_group, recorder

MIN_HOST_GAIN = 16 << 20  # bytes
MIN_DEVICE_GAIN = 0.05  # of its size
MAX_BACKOFF = 16
MIN_GAP = 5  # steps between cleanups for fragmentation
MIB = 1 << 20


@dataclass
class Cleanups:
    """The schedule of cleanups in this process, and what they have returned."""

    steps: StepCount = field(default_factory=StepCount)
    backoff: int = 1  # multiplies the interval; doubles whenever a cleanup gains nothing that lasts
    before_last: dict[str, int] | None = None  # the memory before the last cleanup, until that has been judged
    requested_step: int = 0
    last_step: int = 0
    count: int = 0
    freed: int = 0


@functools.cache
def _malloc_trim() -> Callable[[object], object]:
    """Return glibc's `malloc_trim`, or a no-op with another C library."""
    return getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


def _memory() -> dict[str, int]:
    return {"host": device.host()} | device.counted()


def release() -> dict[str, int]:
    """Return cached device memory and freed host memory to the system, and report the bytes of each.

    Expandable segments and pinned host buffers are left as they are.
    """
    before = _memory()
    if cuda := device.allocator():
        cuda.empty_cache()
    _malloc_trim()(ctypes.c_size_t(0))
    now = _memory()
    kinds = {"device_freed": "device_reserved", "host_freed": "host"}
    return {figure: max(before.get(kind, 0) - now.get(kind, 0), 0) for figure, kind in kinds.items()}


def _is_fragmented(fraction: float) -> bool:
    """Return whether this fraction of the device is reserved beyond the most that was ever in use."""
    memory = device.counted()
    return memory["device_reserved"] - memory["device_peak"] > fraction * memory["device_total"]


def _has_lasted(before: dict[str, int]) -> bool:
    """Return whether the last cleanup's gain has survived a step, which on a GPU usually takes most of it back."""
    now = _memory()
    if "device_total" in before:
        needed = max(now["device_reserved"], now["device_peak"])
        if before["device_reserved"] - needed >= MIN_DEVICE_GAIN * before["device_total"]:
            return True
    return before["host"] - now["host"] >= MIN_HOST_GAIN


def end_step(live: LivePatch[Cleanups], source: Hashable = None) -> None:
    """Clean up if a rank asked for it, and ask for a cleanup after the next step if one is due.

    The request is posted a step ahead, so that the next step's collectives make it visible to every rank in time.
    """
    cleanups = live.state
    if not cleanups.steps.advances(source):
        return
    step, every, fraction = cleanups.steps.step, int(live.options["every"]), float(live.options["fragmentation"])
    if before := cleanups.before_last:
        cleanups.backoff = 1 if _has_lasted(before) else min(2 * cleanups.backoff, MAX_BACKOFF)
        cleanups.before_last = None
    watches, on_schedule = bool(fraction and device.allocator()), step % every == 0
    if step in (every, cleanups.requested_step) or (
        (watches or on_schedule) and process_group.is_posted(f"cleanup/{step}")
    ):
        _clean(cleanups, "scheduled" if on_schedule else "fragmented")
    gap_has_passed = step + 1 - cleanups.last_step >= MIN_GAP * cleanups.backoff
    if (step + 1) % (every * cleanups.backoff) == 0 or (watches and gap_has_passed and _is_fragmented(fraction)):
        cleanups.requested_step = step + 1
        process_group.post(f"cleanup/{step + 1}")


def _clean(cleanups: Cleanups, cause: str) -> None:
    cleanups.before_last = _memory()
    began, freed = time.time(), release()
    recorder.current().event("cleanup", cause, began, freed)
    cleanups.last_step, cleanups.count = cleanups.steps.step, cleanups.count + 1
    cleanups.freed += sum(freed.values())


def describe(live: LivePatch[Cleanups], applied: Outcome) -> Outcome:
    """Report how many cleanups have run, and how much they returned."""
    cleanups = live.state
    if not cleanups.steps.step:
        return replace(applied, state=State.PENDING, reason="no step has ended in this process")
    if not cleanups.count:
        return replace(applied, reason=f"the first cleanup is due after step {live.options['every']}")
    return replace(applied, reason=f"{cleanups.count} cleanups have returned {cleanups.freed / MIB:,.0f} MiB")


PATCH = Patch(
    "allocator",
    "Cached device memory and freed host memory are returned periodically",
    options={
        "every": Option(50, "steps between cleanups", minimum=1),
        "fragmentation": Option(0.1, "clean sooner if this share of the device is lost; 0 never does", maximum=1),
    },
    around=dict(at_every_step_end(end_step).items()),
    state=Cleanups,
    describe=describe,
    on_step=end_step,
)
