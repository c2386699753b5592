"""A rank's phases. At any moment exactly one is current, so they add up to the time spent in calls."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, SupportsInt

from rlpatch.telemetry import device
from rlpatch.telemetry.clocks import EventClock, HostClock
from rlpatch.telemetry.hangs import phase_note, stacks
from rlpatch.telemetry.rows import Row

if TYPE_CHECKING:
    from torch.cuda import Event


class Activity(NamedTuple):
    """What a rank is doing: its phase, and how it spends the time."""

    phase: str
    waiting: bool = False  # blocked in communication with other ranks
    computing: bool = False  # inside the model


class Span:
    """A context manager that makes an activity current.

    It is reusable and re-entrant, and takes no lock: the list of open spans is only changed in atomic steps.
    """

    __slots__ = ("_note", "_noted_phase", "_open", "_timeline", "activity")

    def __init__(self, timeline: Timeline, activity: Activity) -> None:
        self._timeline, self._open, self.activity = timeline, timeline.open, activity
        self._note, self._noted_phase = timeline.note, phase_note.encode(activity.phase)

    def __enter__(self) -> None:
        self._open.append(self)
        self._note.buffer[:] = self._noted_phase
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
            outer = open_spans[-1]
            self._note.buffer[:] = outer._noted_phase
            self._timeline.clock.switch(outer)
        else:
            self._note.buffer[:] = phase_note.BLANK
            self._timeline.finish()


class Timeline:
    """Divides a rank's time among nested spans, and hands one entry to `deliver` when the outermost ends."""

    def __init__(self, deliver: Callable[[Row], None], device_events: bool = True) -> None:
        self.open: list[Span] = []
        self.note = phase_note.PhaseNote()
        self.caller: stacks.Caller | None = None  # of the outermost span
        self.span = functools.cache(functools.partial(Span, self))
        self.clock: HostClock[Span] | EventClock[Span] = HostClock(self.span(Activity("")))
        self._deliver, self._device_events = deliver, device_events
        self._began = 0.0
        self._counts: list[tuple[str, SupportsInt]] = []
        self._spare_events: list[Event] = []

    @property
    def activity(self) -> Activity | None:
        """Return the innermost span's activity, or None between calls."""
        return self.open[-1].activity if self.open else None

    def count(self, name: str, amount: object) -> None:
        """Add a number or a scalar tensor to the open call's count of that name. Between calls it is ignored."""
        if self.open:
            self._counts.append((name, device.start_copy(amount)))

    def begin(self, span: Span) -> None:
        """Start a clock, as the outermost span opens."""
        cuda = device.cuda_in_use() if self._device_events else None
        self._began, self._counts, self.caller = time.time(), [], stacks.current_caller()
        if cuda and not cuda.is_current_stream_capturing():
            self.clock = EventClock(span, cuda, self._spare_events)
        else:
            self.clock = HostClock(span)

    def finish(self) -> None:
        """Deliver the call's entry, as the outermost span closes."""
        self.caller = None  # a finished task holds its result
        self._deliver(self._entry())

    def _entry(self) -> Row:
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
