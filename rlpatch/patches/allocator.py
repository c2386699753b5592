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

HOST_WORTH_IT = 16 << 20  # bytes
DEVICE_WORTH_IT = 0.05  # of its size
MOST_PATIENCE = 16
LEAST_GAP = 5  # steps between cleanups for fragmentation
MIB = 1 << 20


@dataclass
class Cleanups:
    steps: StepCount = field(default_factory=StepCount)
    patience: int = 1  # doubles whenever a cleanup gains nothing that lasts
    before_last: dict[str, int] | None = None  # the memory before the last cleanup, until that has been judged
    asked_for: int = 0  # the step
    last: int = 0
    count: int = 0
    freed: int = 0


@functools.cache
def _malloc_trim() -> Callable[[object], object]:
    """Only glibc has it."""
    return getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


def _memory() -> dict[str, int]:
    return {"host": device.host()} | device.counted()


def release() -> dict[str, int]:
    """The bytes returned. Expandable segments and pinned host buffers are left as they are."""
    before = _memory()
    if cuda := device.allocator():
        cuda.empty_cache()
    _malloc_trim()(ctypes.c_size_t(0))
    now = _memory()
    kinds = {"device_freed": "device_reserved", "host_freed": "host"}
    return {figure: max(before.get(kind, 0) - now.get(kind, 0), 0) for figure, kind in kinds.items()}


def _is_fragmented(share: float) -> bool:
    """A cache is normal. Fragmentation is what is reserved beyond the most that was ever in use."""
    memory = device.counted()
    return memory["device_reserved"] - memory["device_peak"] > share * memory["device_total"]


def _has_lasted(before: dict[str, int]) -> bool:
    """A step after a cleanup. On a GPU every cleanup frees much, but the next step takes most of that back."""
    now = _memory()
    if "device_total" in before:
        needed = max(now["device_reserved"], now["device_peak"])
        if before["device_reserved"] - needed >= DEVICE_WORTH_IT * before["device_total"]:
            return True
    return before["host"] - now["host"] >= HOST_WORTH_IT


def end_step(live: LivePatch[Cleanups], source: Hashable = None) -> None:
    """Any rank may ask for a cleanup after the next step. That step's collectives put the others behind its notice."""
    cleanups = live.state
    if not cleanups.steps.advances(source):
        return
    step, every, share = cleanups.steps.step, int(live.options["every"]), float(live.options["fragmentation"])
    if before := cleanups.before_last:
        cleanups.patience = 1 if _has_lasted(before) else min(2 * cleanups.patience, MOST_PATIENCE)
        cleanups.before_last = None
    watches, on_schedule = bool(share and device.allocator()), step % every == 0
    if step in (every, cleanups.asked_for) or ((watches or on_schedule) and process_group.is_posted(f"cleanup/{step}")):
        _clean(cleanups, "scheduled" if on_schedule else "fragmented")
    rested = step + 1 - cleanups.last >= LEAST_GAP * cleanups.patience
    if (step + 1) % (every * cleanups.patience) == 0 or (watches and rested and _is_fragmented(share)):
        cleanups.asked_for = step + 1
        process_group.post(f"cleanup/{step + 1}")


def _clean(cleanups: Cleanups, cause: str) -> None:
    cleanups.before_last = _memory()
    began, freed = time.time(), release()
    recorder.current().event("cleanup", cause, began, freed)
    cleanups.last, cleanups.count = cleanups.steps.step, cleanups.count + 1
    cleanups.freed += sum(freed.values())


def describe(live: LivePatch[Cleanups], applied: Outcome) -> Outcome:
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
    around=at_every_step_end(end_step),
    state=Cleanups,
    describe=describe,
    on_step=end_step,
)
