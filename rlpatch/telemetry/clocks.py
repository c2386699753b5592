"""A clock divides one call's time among the labels that were current during it."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Hashable
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from torch.cuda import Event

Label = TypeVar("Label", bound=Hashable)

READ_EVERY = 256  # events
MOST_UNREAD = 8192


class HostClock(Generic[Label]):
    """Reads the host's clock at each switch. On a GPU that times the launch of kernels, not their work."""

    name = "host"

    def __init__(self, label: Label) -> None:
        self._seconds: dict[Label, float] = defaultdict(float)
        self._label, self._since = label, perf_counter()

    def switch(self, label: Label) -> None:
        """Charge the time from now on to this label."""
        now = perf_counter()
        self._seconds[self._label] += now - self._since
        self._label, self._since = label, now

    def finish(self) -> dict[Label, float]:
        """Stop, and return each label's seconds."""
        self.switch(self._label)
        return dict(self._seconds)


class EventClock(Generic[Label]):
    """Marks each switch with a CUDA event, and reads only the events that the device has passed.

    Events are read in the training thread: a query from another could break a graph capture.
    """

    name = "cuda"

    def __init__(self, label: Label, cuda: ModuleType, spare_events: list[Event]) -> None:
        self._cuda, self._spare = cuda, spare_events
        self._stream = cuda.current_stream()  # helper threads may have another device selected
        self._lock = threading.Lock()
        self._began = perf_counter()
        self._seconds: dict[Label, float] = defaultdict(float)
        self._marks: deque[tuple[Event, Label]] = deque()
        self._mark(label)

    def switch(self, label: Label) -> None:
        """Charge the work that is queued from now on to this label. It does nothing during a graph capture."""
        with self._lock:
            if not self._marks or label is self._marks[-1][1] or self._cuda.is_current_stream_capturing():
                return
            if len(self._marks) % READ_EVERY == 0:
                self._read_passed()
            if len(self._marks) < MOST_UNREAD:
                self._mark(label)

    def finish(self) -> dict[Label, float]:
        """Stop, and return each label's seconds, without waiting for the device.

        What is left of the call's wall time goes to the label that the device is still in.
        """
        with self._lock:
            self._read_passed()
            left = perf_counter() - self._began - sum(self._seconds.values())
            while self._marks:
                event, label = self._marks.popleft()
                self._seconds[label] += max(left, 0.0)
                self._spare.append(event)
                left = 0.0
            return self._seconds

    def _mark(self, label: Label) -> None:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append((event, label))

    def _read_passed(self) -> None:
        marks = self._marks
        while len(marks) > 1 and marks[1][0].query():
            event, label = marks.popleft()
            self._seconds[label] += event.elapsed_time(marks[0][0]) / 1000
            self._spare.append(event)
