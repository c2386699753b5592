"""A rank's phases. At any moment exactly one is current, so they add up to the time spent in calls."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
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
    """Reusable and re-entrant. It takes no lock: the list of open spans is only changed in single steps."""

    __slots__ = ("_open", "_timeline", "activity")

    def __init__(self, timeline: Timeline, activity: Activity) -> None:
        self._timeline, self._open, self.activity = timeline, timeline.open, activity

    def __enter__(self) -> None:
        self._open.append(self)
        if len(self._open) == 1:
            self._timeline.begin(self)
        else:
            self._timeline.clock.switch(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        open_spans = self._open
        if open_spans[-1] is self:
            open_spans.pop()
        else:  # coroutines and threads interleave
            open_spans.remove(self)
        if open_spans:
            self._timeline.clock.switch(open_spans[-1])
        else:
            self._timeline.finish()


class Timeline:
    """Hands one row to `deliver` each time the outermost span ends."""

    def __init__(self, deliver: Callable[[Row], None], device_events: bool = True) -> None:
        self.open: list[Span] = []
        self.span = functools.cache(functools.partial(Span, self))
        self.clock: HostClock[Span] | EventClock[Span] = HostClock(self.span(Activity("")))
        self._deliver, self._device_events = deliver, device_events
        self._began = 0.0
        self._counts: list[tuple[str, Any]] = []
        self._spare_events: list[Any] = []

    @property
    def activity(self) -> Activity | None:
        return self.open[-1].activity if self.open else None

    def count(self, name: str, amount: Any) -> None:
        if self.open:
            self._counts.append((name, device.start_copy(amount)))

    def begin(self, span: Span) -> None:
        cuda = device.cuda_in_use() if self._device_events else None
        self._began, self._counts = time.time(), []
        if cuda and not cuda.is_current_stream_capturing():
            self.clock = EventClock(span, cuda, self._spare_events)
        else:
            self.clock = HostClock(span)

    def finish(self) -> None:
        self._deliver(self._row())

    def _row(self) -> Row:
        phases: dict[str, float] = defaultdict(float)
        wait: dict[str, float] = defaultdict(float)
        for span, seconds in self.clock.finish().items():
            phases[span.activity.phase] += seconds
            if span.activity.waiting:
                wait[span.activity.phase] += seconds
        counts: dict[str, int] = defaultdict(int)
        for name, amount in self._counts:
            counts[name] += int(amount)  # the trainer has read its loss by now, so the copy is done
        return {
            "kind": "work",
            "began": self._began,
            "ended": time.time(),
            "clock": self.clock.name,
            "phases": dict(phases),
            "wait": dict(wait),
            "counts": dict(counts),
            "memory": device.memory(),
        }
