"""Receives every process's rows, writes the record, and answers the end of a step with its summary."""

import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rlpatch.core.messages import warn_once
from rlpatch.telemetry.gauges import Gauges
from rlpatch.telemetry.record import RecordWriter
from rlpatch.telemetry.rows import Destination, Row
from rlpatch.telemetry.run import MOST_AWAITING_A_STEP, Run, Step
from rlpatch.telemetry.summary import summarise

# Given the record's path, it makes what is told of each step once no more of its rows are expected.
Watch = Callable[[str], Callable[[Run, Step], object]]
MOST_AWAITING_ALONE = 4096  # rows; without Ray only one rank ever ends a step, and the others must not fill up


@dataclass(frozen=True)
class Delivery:
    host: str
    sent: float
    rows: list[Row]


@dataclass(frozen=True)
class Reply:
    summary: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    has_work: bool = False
    budgets: tuple[str, ...] = ()  # autotune's overrides, from rank 0 of each group of workers


def _is_work(row: Row) -> bool:
    """A process collects garbage even if it does nothing."""
    return row["kind"] != "process" and (row["kind"], row.get("name")) != ("event", "gc")


class Collector:
    """A Ray actor under Ray, and a plain object without it."""

    def __init__(self, destination: Destination, watch: Watch | None = None, under_ray: bool = False) -> None:
        self._writer = RecordWriter(destination)
        self._run = Run(keep_steps=2, most_awaiting=MOST_AWAITING_A_STEP if under_ray else MOST_AWAITING_ALONE)
        self._watcher = watch(str(destination.path)) if watch else None
        self._gauges = Gauges(destination.run) if under_ray else None
        self._host = socket.gethostname()
        self._delays: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=32))
        self._has_work = False
        self._problem: str | None = None
        self._budgets: dict[str, str] = {}
        self._unwritten: dict[str, None] = {}  # processes whose description the disk refused

    def receive(self, batch: Delivery) -> Reply:
        rows = batch.rows
        if offset := self._clock_offset(batch):
            rows = [row | {key: row[key] + offset for key in ("began", "ended") if key in row} for row in rows]
        summary: dict[str, float] = {}
        for row in rows:
            self._run.add(row)
            if row["kind"] == "step":
                summary = summarise(self._run, self._run.steps[-1])
                self._show(summary)
            elif row["kind"] == "process":
                self._note_budgets(row["process"])
        if rows:
            self._write(rows)
        self._has_work = self._has_work or any(map(_is_work, rows))
        return Reply(summary, self._problem, self._has_work, tuple(self._budgets.values()))

    def _note_budgets(self, name: str) -> None:
        process = self._run.processes[name]
        if process.position and process.rank == 0 and "autotune" in process.patches:
            self._budgets[name] = process.patches["autotune"].overrides

    def _show(self, summary: dict[str, float]) -> None:
        """Neither of these is worth the record."""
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

    def _clock_offset(self, batch: Delivery) -> float:
        """Another host's clock may be off. Its quickest recent message shows by how much."""
        if batch.host == self._host:
            return 0.0
        self._delays[batch.host].append(time.time() - batch.sent)
        return min(self._delays[batch.host])

    def _write(self, rows: list[Row]) -> None:
        try:
            self._writer.append([*map(self._description, self._unwritten), *rows])
            self._unwritten.clear()
        except OSError as error:
            self._unwritten.update((row["process"], None) for row in rows if row["kind"] == "process")
            self._problem = f"cannot write {self._writer.path} ({error.strerror}); the record has a gap until it can"

    def _description(self, name: str) -> Row:
        process = self._run.processes[name]
        fields = {key: value for key, value in vars(process).items() if key != "total"}
        patches = {patch: outcome.as_dict() for patch, outcome in process.patches.items()}
        return {"kind": "process", "process": name, **fields, "patches": patches}
