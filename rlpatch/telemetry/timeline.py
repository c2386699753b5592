"""A rank's phases. At any moment exactly one is current, so they add up to the time spent in calls."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from rlpatch.telemetry import device
from rlpatch.telemetry.clocks import EventClock, HostClock
from rlpatch.telemetry.rows import Row


class Activity(NamedTuple):
    phase: str
    waiting: bool = False  # blocked in communication with other ranks
    computing: bool = False  # inside the model


class Span:
    __slots__ = ("_timeline", "activity")

    def __init__(self, timeline: Timeline, activity: Activity) -> None:
        self._timeline, self.activity = timeline, activity

    def __enter__(self) -> None:
        self._timeline.enter(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._timeline.leave(self)


class Timeline:
    """Hands one row to `deliver` each time the outermost span ends."""

    def __init__(self, deliver: Callable[[Row], None], device_events: bool = True) -> None:
        self.activity: Activity | None = None
        self._deliver, self._device_events = deliver, device_events
        self._lock = threading.RLock()
        self._open: list[Span] = []
        self._clock: HostClock[Activity] | EventClock[Activity] = HostClock(Activity(""))
        self._began = 0.0
        self._counts: list[tuple[str, Any]] = []
        self._spare_events: list[Any] = []

    def span(self, activity: Activity) -> Span:
        return Span(self, activity)

    def count(self, name: str, amount: Any) -> None:
        if self.activity is not None:
            self._counts.append((name, device.start_copy(amount)))

    def enter(self, span: Span) -> None:
        with self._lock:
            if not self._open:
                self._begin(span.activity)
            elif span.activity != self.activity:
                self._clock.switch(span.activity)
            self._open.append(span)
            self.activity = span.activity

    def leave(self, span: Span) -> None:
        with self._lock:
            self._open.remove(span)  # not always the last: coroutines and threads interleave
            if not self._open:
                self.activity = None
                self._deliver(self._row())
            elif self._open[-1].activity != self.activity:
                self.activity = self._open[-1].activity
                self._clock.switch(self.activity)

    def _begin(self, activity: Activity) -> None:
        cuda = device.cuda_in_use() if self._device_events else None
        self._began, self._counts = time.time(), []
        if cuda and not cuda.is_current_stream_capturing():
            self._clock = EventClock(activity, cuda, self._spare_events)
        else:
            self._clock = HostClock(activity)

    def _row(self) -> Row:
        phases: dict[str, float] = defaultdict(float)
        wait: dict[str, float] = defaultdict(float)
        for activity, seconds in self._clock.finish().items():
            phases[activity.phase] += seconds
            if activity.waiting:
                wait[activity.phase] += seconds
        counts: Counter[str] = Counter()
        for name, amount in self._counts:
            counts[name] += int(amount)  # the trainer has read its loss by now, so the copy is done
        return {
            "kind": "work",
            "began": self._began,
            "ended": time.time(),
            "clock": self._clock.name,
            "phases": dict(phases),
            "wait": dict(wait),
            "counts": dict(counts),
            "memory": device.memory(),
        }
