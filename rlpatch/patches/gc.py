"""Freeze the start-up heap, and run Python's full collections on the same step on every rank.

Why: a full collection walks every object that the imports and the model made, which takes half a second.
Ranks reach theirs at different times, and all wait for each. The trainers also ask for several in each step.
Remove when: the trainers freeze the heap and schedule collections themselves.
"""

import gc
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from rlpatch import seams
from rlpatch.core import Call, LivePatch, Option, Outcome, Patch, State
from rlpatch.step_ends import StepCount, after, at_every_step_end
from rlpatch.telemetry import device, recorder

# Python's own trigger stays as a backstop: a full collection after this many middle ones, which is millions of objects.
MIDDLE_COLLECTIONS_PER_FULL = 500
MIN_GROWTH = 64 << 20
WATCHED = ("host", "device_allocated")


@dataclass
class Heap:
    """What has been done to Python's collector in this process."""

    steps: StepCount = field(default_factory=StepCount)
    is_frozen: bool = False
    thresholds: tuple[int, int, int] | None = None  # Python's own, while ours are in force
    lowest: dict[str, int] = field(default_factory=dict)  # bytes at a step's end, since the last deep collection
    early_collections: int = 0  # that `gc.valve` set off


def _collect(cause: str) -> None:
    with recorder.current().collections.caused_by(cause):
        gc.collect()


def _freeze(heap: Heap, cause: str = "freeze") -> None:
    _collect(cause)  # or today's garbage would stay, with any tensors that it holds
    gc.freeze()
    heap.is_frozen = True


def _collect_deeply(heap: Heap, cause: str) -> None:
    """Collect the frozen objects too, and freeze what survives."""
    gc.unfreeze()
    _freeze(heap, cause)
    heap.lowest.clear()


def _has_outgrown(heap: Heap, fraction: float) -> bool:
    """Return whether host or device memory has grown by this fraction since its lowest point."""
    now = {name: size for name, size in device.memory().items() if name in WATCHED}
    heap.lowest = {name: min(size, heap.lowest.get(name, size)) for name, size in now.items()}
    return any(size - heap.lowest[name] > max(fraction * heap.lowest[name], MIN_GROWTH) for name, size in now.items())


def freeze_after_start_up(call: Call[object, Heap]) -> None:
    """Freeze the objects that the imports and the model's loading made."""
    _freeze(call.state)


def end_step(live: LivePatch[Heap], source: Hashable = None) -> None:
    """Run the collection that is due after this step, or an early one if memory has grown."""
    heap = live.state
    if not heap.steps.advances(source):
        return
    step, valve = heap.steps.step, float(live.options["valve"])
    if step == 1:  # the first step imports and builds much that start-up did not
        _freeze(heap)
        heap.thresholds = young, middle, full = gc.get_threshold()
        gc.set_threshold(young, middle, max(full, MIDDLE_COLLECTIONS_PER_FULL))
    elif step % int(live.options["deep_every"]) == 0:
        _collect_deeply(heap, "deep")
    elif step % int(live.options["every"]) == 0:
        _collect("scheduled")
    if valve and _has_outgrown(heap, valve):
        heap.early_collections += 1
        _collect("valve")
        # What is left is frozen garbage, or is not garbage. Either way, growth counts from here on.
        if _has_outgrown(heap, valve):
            _collect_deeply(heap, "valve")


def stop(live: LivePatch[Heap]) -> None:
    """Give Python back its thresholds and its frozen objects."""
    heap = live.state
    if heap.thresholds:
        gc.set_threshold(*heap.thresholds)
    if heap.is_frozen:
        gc.unfreeze()


def describe(live: LivePatch[Heap], applied: Outcome) -> Outcome:
    """Report whether the heap is frozen, and how often it is collected."""
    heap = live.state
    if not heap.is_frozen:
        return replace(applied, state=State.PENDING, reason="no model has loaded and no step has ended in this process")
    early = f"; the safety valve opened {heap.early_collections} times" if heap.early_collections else ""
    return replace(applied, reason=f"the heap is frozen, and is collected every {live.options['every']} steps{early}")


PATCH = Patch(
    "gc",
    "Python collects on the same step on every rank, and briefly",
    options={
        "every": Option(10, "steps between full collections", minimum=1),
        "deep_every": Option(500, "steps between collections of the frozen objects too", minimum=1),
        "valve": Option(0.25, "collect at once when memory has grown by this share; 0 never does"),
    },
    around={
        **seams.LOAD_MODEL.to(after(freeze_after_start_up)),
        **seams.BEGIN_LOOP.to(after(freeze_after_start_up)),
        **dict(at_every_step_end(end_step).items()),
    },
    state=Heap,
    stop=stop,
    describe=describe,
    on_step=end_step,
)
