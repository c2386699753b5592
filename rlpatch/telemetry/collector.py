"""Receive every process's entries, write the record, and answer the end of a step with its summary."""

import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rlpatch.core.messages import warn_once
from rlpatch.telemetry.gauges import Gauges
from rlpatch.telemetry.hangs.protocol import CheckIn, Request
from rlpatch.telemetry.hangs.watchdog import Limits, Watchdog
from rlpatch.telemetry.record import RecordWriter
from rlpatch.telemetry.rows import Destination, Row
from rlpatch.telemetry.run import MOST_AWAITING_A_STEP, Run, Step
from rlpatch.telemetry.summary import summarise

# Given the record's path, it returns a callback, which gets each step once no more of its entries are expected.
Watch = Callable[[str], Callable[[Run, Step], object]]
MOST_AWAITING_WITHOUT_RAY = 4096  # entries; without Ray only one rank ever ends a step, and the others must not fill up


@dataclass(frozen=True)
class Delivery:
    """One message from a process: its entries, and when by that host's clock it was sent."""

    host: str
    sent: float
    entries: list[Row]
    check_in: CheckIn | None = None


@dataclass(frozen=True)
class Reply:
    """The collector's answer to a delivery."""

    summary: dict[str, float] = field(default_factory=dict)  # of the step that the delivery ended, if any
    problem: str | None = None  # with writing the record
    has_work: bool = False  # whether any process has measured anything yet
    budgets: tuple[str, ...] = ()  # autotune's overrides, from rank 0 of each group of workers
    request: Request | None = None  # the watchdog's, if the job has one


def _is_work(entry: Row) -> bool:
    """Return whether the entry shows that the job did something. Even an idle process collects garbage."""
    return entry["kind"] != "process" and (entry["kind"], entry.get("name")) != ("event", "gc")


class Collector:
    """Writes one job's record. It is a Ray actor under Ray, and otherwise a plain object in each process."""

    def __init__(
        self,
        destination: Destination,
        watch: Watch | None = None,
        under_ray: bool = False,
        hang_limits: Limits | None = None,
    ) -> None:
        self._writer = RecordWriter(destination)
        self._run = Run(keep_steps=2, most_awaiting=MOST_AWAITING_A_STEP if under_ray else MOST_AWAITING_WITHOUT_RAY)
        self._watcher = watch(str(destination.path)) if watch else None
        self._gauges = Gauges(destination.run) if under_ray else None
        self._watchdog = Watchdog(hang_limits, self._run.processes) if hang_limits else None
        self._host = socket.gethostname()
        self._delays: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=32))
        self._has_work = False
        self._problem: str | None = None
        self._budgets: dict[str, str] = {}
        self._unwritten: dict[str, None] = {}  # processes whose description the disk refused

    def receive(self, delivery: Delivery) -> Reply:
        """Append a delivery to the record, with its times moved to this host's clock, and reply."""
        entries = delivery.entries
        if offset := self._clock_offset(delivery):
            entries = [
                entry | {key: entry[key] + offset for key in ("began", "ended") if key in entry} for entry in entries
            ]
        summary: dict[str, float] = {}
        for entry in entries:
            self._run.add(entry)
            if entry["kind"] == "step":
                summary = summarise(self._run, self._run.steps[-1])
                self._publish(summary)
            elif entry["kind"] == "process":
                self._keep_budgets(entry["process"])
        request, hang_entries = self._watch_for_hangs(delivery.check_in, entries)
        if entries or hang_entries:
            self._write(entries + hang_entries)
        self._has_work = self._has_work or any(map(_is_work, entries))
        return Reply(summary, self._problem, self._has_work, tuple(self._budgets.values()), request)

    def _watch_for_hangs(self, check_in: CheckIn | None, entries: list[Row]) -> tuple[Request | None, list[Row]]:
        """Return the watchdog's reply and its entries. If it fails, it is turned off, and recording goes on."""
        try:
            if self._watchdog and check_in:
                return self._watchdog.receive(check_in, entries)
        except Exception as error:
            self._watchdog = None
            warn_once("watchdog", f"the watch for hangs has stopped ({error!r}). Training and the record go on.")
        return None, []

    def _keep_budgets(self, name: str) -> None:
        process = self._run.processes[name]
        if process.position and process.rank == 0 and "autotune" in process.patches:
            self._budgets[name] = process.patches["autotune"].overrides

    def _publish(self, summary: dict[str, float]) -> None:
        """Pass the step on to live diagnosis and Ray's gauges. One that fails is turned off, and recording goes on."""
        try:
            if self._watcher and len(self._run.steps) > 1:
                self._watcher(self._run, self._run.steps[-2])
        except Exception as error:
            self._watcher = None
            warn_once("diagnose", f"live diagnosis has stopped ({error!r}). Training and the record go on.")
        try:
            if self._gauges:
                self._gauges.publish(self._run, self._run.steps[-1], summary)
        except Exception as error:
            self._gauges = None
            warn_once("gauges", f"Ray's gauges have stopped ({error!r}). Training and the record go on.")

    def _clock_offset(self, delivery: Delivery) -> float:
        """Return what to add to another host's times, estimated from its quickest recent message."""
        if delivery.host == self._host:
            return 0.0
        self._delays[delivery.host].append(time.time() - delivery.sent)
        return min(self._delays[delivery.host])

    def _write(self, entries: list[Row]) -> None:
        try:
            self._writer.append([*map(self._description, self._unwritten), *entries])
            self._unwritten.clear()
        except OSError as error:
            self._unwritten.update((entry["process"], None) for entry in entries if entry["kind"] == "process")
            self._problem = f"cannot write {self._writer.path} ({error.strerror}); the record has a gap until it can"

    def _description(self, name: str) -> Row:
        """Return an entry with all that is known of a process, in place of the partial ones that were lost."""
        process = self._run.processes[name]
        fields = {key: value for key, value in vars(process).items() if key != "total"}
        patches = {patch: outcome.as_dict() for patch, outcome in process.patches.items()}
        return {"kind": "process", "process": name, **fields, "patches": patches}
