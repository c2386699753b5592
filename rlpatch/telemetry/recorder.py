"""This process's measurements. Wrappers reach it through `current()`, which survives pickling and forks."""

import atexit
import contextlib
import math
import multiprocessing.util
import numbers
import os
import secrets
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from rlpatch.core.outcome import Outcome
from rlpatch.seams import DecodeStep, LoggedStep, TrainerTimer
from rlpatch.telemetry import device
from rlpatch.telemetry.collector import Reply
from rlpatch.telemetry.generation.inbox import Inbox
from rlpatch.telemetry.generation.periods import Periods
from rlpatch.telemetry.hangs.responder import Responder
from rlpatch.telemetry.links import Link
from rlpatch.telemetry.pauses import Collections
from rlpatch.telemetry.reporter import CHECK_IN_S, MOST_QUEUED, Reporter
from rlpatch.telemetry.rows import Row
from rlpatch.telemetry.timeline import Timeline
from rlpatch.telemetry.timers import Timer

MOST_TIMERS = 256
EXIT_WAIT_S = 5.0
_UNTIMED = contextlib.nullcontext()


class Recorder:
    """Turns this process's spans, timers, events and steps into entries, and hands them to the reporter.

    The `timing` patch starts it, and the session connects it. Either may come first.
    """

    def __init__(self) -> None:
        self.timeline = Timeline(self._add_work)
        self.timers: dict[str, Timer] = {}
        self.holds_model = False
        self.speaks_once_driving = False  # whether it warns about the collector once it has ended a step
        self._running = self._device_events = False
        self._name = secrets.token_hex(4)
        self._responder = Responder(self._name, lambda: self.timeline, self.timers)
        self._identity: Row = {}
        self.collections = Collections(self.event)
        self._events: deque[Row] = deque(maxlen=MOST_QUEUED)
        self._inbox, self._periods = Inbox(), Periods()
        self._has_decoded = False
        self._reporter: Reporter | None = None
        self._outcomes: Callable[[], Mapping[str, Outcome]] = dict
        self._link_for_forks: Callable[[], Link] | None = None
        self._last_description: Row = {}
        self._described_at = 0.0
        self._finishes_at_exit = False

    def start(self, device_events: bool) -> None:
        """Start measuring. With `device_events`, phases on a GPU are timed by CUDA events."""
        self._running, self._device_events = True, device_events
        self.timeline = Timeline(self._add_work, device_events)

    def stop(self) -> None:
        """Send what is left, and stop measuring."""
        self.disconnect()
        self._running = False
        self.timers.clear()
        self.collections.stop_watching()

    def connect(
        self,
        link: Link,
        outcomes: Callable[[], Mapping[str, Outcome]],
        speaks: bool,
        link_for_forks: Callable[[], Link] | None = None,
    ) -> None:
        """Send entries over this link from now on. Nothing is sent until there is something to report.

        `outcomes` gives the patches' states. With `speaks`, this process warns if the collector fails. A forked child
        connects through `link_for_forks`, and without that it reports nothing.
        """
        self.disconnect()
        self._outcomes, self._link_for_forks = outcomes, link_for_forks
        self._last_description, self._described_at = {}, 0.0
        self._reporter = Reporter(link, self._gather, speaks, self._responder)
        if self.timers or self._identity:
            self._begin_reporting()

    def disconnect(self, wait_s: float = EXIT_WAIT_S) -> Reply:
        """Send what is left, close the link, and return the collector's last reply."""
        last = self._reporter.stop(wait_s) if self._reporter else Reply()
        self._reporter = None
        return last

    def flush(self, wait_s: float = EXIT_WAIT_S) -> None:
        """Wait until the collector has all entries so far, for at most `wait_s`."""
        if self._reporter:
            self._reporter.flush(wait_s)

    def timer(self, name: str) -> AbstractContextManager[None]:
        """Return the timer of this name, creating it if needed. Names beyond `MOST_TIMERS` share the timer `other`."""
        if not self._running:
            return _UNTIMED
        name = str(name)
        if name not in self.timers:
            name = name if len(self.timers) < MOST_TIMERS else "other"
            self.timers.setdefault(name, Timer())
            self._begin_reporting()
        return self.timers[name]

    def event(self, name: str, label: str, began: float, figures: Mapping[str, float]) -> None:
        """Record an event that ends now. This takes no lock: the reporter's thread fetches the entry."""
        if self._running:
            entry = {"kind": "event", "process": self._name, "name": name, "label": label, "figures": dict(figures)}
            self._events.append(entry | {"began": began, "ended": time.time()})

    def decode_step(self, reading: DecodeStep) -> None:
        """Record one step of a rollout engine. This takes no lock: the reporter's thread fetches the reading."""
        if self._inbox.put(reading) and not self._has_decoded:
            self._has_decoded = True
            self._begin_reporting()

    def reporting_for_children(self) -> AbstractContextManager[None]:
        """Return a context in which engine processes can be started whose decode steps this process records."""
        self._begin_reporting()
        return self._inbox.open_to_children()

    def identify(self, role: str, position: Mapping[str, int]) -> None:
        """Describe this process as a rank that holds a model. `position` has its `rank`, and its index on each axis."""
        axes = dict(position)
        self._identity = {"role": role, "rank": axes.pop("rank"), "position": axes}
        self.holds_model, self._described_at = True, 0.0
        self._begin_reporting()

    def identify_by_default(self, role: str, rank: int = 0) -> None:
        """Give this process a role and a rank, unless `identify` has."""
        if not self.holds_model:
            identity = {"role": role, "rank": rank}
            if identity != self._identity:
                self._identity, self._described_at = identity, 0.0
        self._begin_reporting()

    def begin_trainer_timer(self, timer: TrainerTimer) -> None:
        """Note that one of the trainer's own timers starts. The process that times a step is the driver."""
        self._responder.begin_timer(timer)
        if timer.is_step:
            self.identify_by_default("driver")
        elif timer.is_pause:
            self._begin_reporting()

    def end_step(self, step: LoggedStep, wait_s: float, short_step_s: float = 0.0) -> dict[str, float]:
        """Record the driver's view of a step, and return the newest summary of the ranks.

        It waits up to `wait_s` for this step's summary. After a step shorter than `short_step_s` it returns an earlier
        one.
        """
        self.identify_by_default("driver")
        if self._reporter is None:
            return {}
        now = time.time()
        entry: Row = {"kind": "step", "process": self._name, "step": step.step, "seconds": step.seconds}
        entry |= {"began": now - step.seconds - step.seconds_after, "ended": now, "memory": device.memory()}
        entry |= {"phases": _finite(step.phases), "timers": self._gc_timer(), "metrics": _finite(step.metrics)}
        if not_finite := [str(name) for name, value in step.metrics.items() if _is_not_finite(value)]:
            entry["not_finite"] = not_finite  # JSON has no NaN
        if sys.exc_info()[1]:  # SkyRL logs the step that it dies in
            entry["failed"] = True
        self._reporter.speaks |= self.speaks_once_driving
        if step.seconds < short_step_s and self._reporter.summary:
            self._reporter.send(entry)  # the round trip would be a measurable part of the step
        else:
            self._reporter.ask(entry, wait_s=wait_s)
        return self._reporter.summary

    def end_loop_step(self, step: int, began: float, leads: bool) -> None:
        """Report this rank's memory and collections in a loop with no driver. The rank that `leads` ends the step."""
        span = {"began": began, "ended": time.time()}
        self._add_work({"kind": "work", **span, "memory": device.memory()})
        if leads and self._reporter:
            self._reporter.speaks |= self.speaks_once_driving
            entry = {"kind": "step", "process": self._name, "step": step, "seconds": span["ended"] - began}
            self._reporter.send(entry | span)

    def in_fork(self) -> "Recorder":
        """Return a fresh recorder for a forked child, which has none of this one's threads."""
        self.collections.stop_watching()
        self._reporter = None
        child = Recorder()
        if self._running:
            child.start(self._device_events)
            if self._link_for_forks:
                child.connect(self._link_for_forks(), self._outcomes, speaks=True, link_for_forks=self._link_for_forks)
        return child

    def _begin_reporting(self) -> None:
        if self._reporter is None:
            return
        self.timeline.note.share(self._name)
        self._reporter.start()
        self.collections.watch()
        if not self._finishes_at_exit:
            self._finishes_at_exit = True
            atexit.register(self.disconnect)
            multiprocessing.util.Finalize(None, self.disconnect, exitpriority=0)  # its children skip atexit

    def _gc_timer(self) -> dict[str, float]:
        return {"gc": self.collections.timer.take()}

    def _add_work(self, entry: Row) -> None:
        if self._reporter:
            self._reporter.send(entry | {"process": self._name, "timers": self._gc_timer()})
            self._begin_reporting()

    def _gather(self, asked: bool, has_entries: bool) -> list[Row]:
        """Return the entries that the reporter's thread polls for: timers, events and this process's description."""
        entries = self._timer_entries() + [self._events.popleft() for _ in range(len(self._events))]
        periods = self._periods.entries(self._inbox.take(), time.time())
        entries += (period | {"process": self._name} for period in periods)
        # Call counts change all through a long call, so they wait for a message that is going anyway.
        due = time.monotonic() - self._described_at > CHECK_IN_S and bool(
            has_entries or entries or not self.timeline.open
        )
        return self._process_entries() + entries if asked or due else entries

    def _timer_entries(self) -> list[Row]:
        wall_offset = time.time() - time.perf_counter()
        entries = []
        for name, timer in list(self.timers.items()):
            if seconds := timer.take():
                ended = timer.ended + wall_offset
                span = {"began": ended - seconds, "ended": ended, "timers": {name: seconds}}
                entries.append({"kind": "work", "process": self._name, **span})
        return entries

    def _process_entries(self) -> list[Row]:
        """Return an entry with what has changed in this process's description, if anything has."""
        self._described_at = time.monotonic()
        description: Row = {"host": socket.gethostname(), "pid": os.getpid(), **self._identity}
        description["dropped"] = self._reporter.dropped if self._reporter else 0
        description["patches"] = {name: outcome.as_dict(whole=True) for name, outcome in self._outcomes().items()}
        changed, self._last_description = _changes(self._last_description, description), description
        return [{"kind": "process", "process": self._name, **changed}] if changed else []


def _changes(old: Row, new: Row) -> Row:
    """Return the fields of `new` that differ from `old`, at any depth."""
    return {
        key: _changes(old.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in new.items()
        if old.get(key) != value
    }


def _is_not_finite(value: object) -> bool:
    return isinstance(value, (float, numbers.Real)) and not math.isfinite(value)


def _finite(values: Mapping[str, object]) -> dict[str, float]:
    real = {str(name): float(value) for name, value in values.items() if isinstance(value, (float, numbers.Real))}
    return {name: value for name, value in real.items() if math.isfinite(value)}


_current = Recorder()


def current() -> Recorder:
    """Return this process's recorder."""
    return _current


def phase(name: str) -> AbstractContextManager[None]:
    """Time a block of your own code: `with rlpatch.phase("reward"): ...`. Does nothing while `timing` is off."""
    return _current.timers.get(name) or _current.timer(name)


def _restart_in_child() -> None:
    global _current
    _current = _current.in_fork()


os.register_at_fork(after_in_child=_restart_in_child)
