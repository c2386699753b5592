"""Receives every process's rows, writes the record, and answers the end of a step with its summary."""

import socket
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

from rlpatch.telemetry.record import RecordWriter
from rlpatch.telemetry.rows import Destination, Row
from rlpatch.telemetry.run import Run
from rlpatch.telemetry.summary import summarise


@dataclass(frozen=True)
class Batch:
    host: str
    sent: float
    rows: list[Row]


@dataclass(frozen=True)
class Reply:
    summary: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    has_work: bool = False


class Collector:
    """A Ray actor under Ray, and a plain object without it."""

    def __init__(self, destination: Destination) -> None:
        self._writer = RecordWriter(destination)
        self._run = Run(keep_steps=2)
        self._host = socket.gethostname()
        self._delays: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=32))
        self._has_work = False
        self._problem: str | None = None
        self._unwritten: dict[str, None] = {}  # processes whose description the disk refused

    def receive(self, batch: Batch) -> Reply:
        offset = self._clock_offset(batch)
        rows = [row | {key: row[key] + offset for key in ("began", "ended") if key in row} for row in batch.rows]
        summary: dict[str, float] = {}
        for row in rows:
            self._run.add(row)
            if row["kind"] == "step":
                summary = summarise(self._run, self._run.steps[-1])
        if rows:
            self._write(rows)
        self._has_work = self._has_work or any(row["kind"] != "process" for row in rows)
        return Reply(summary, self._problem, self._has_work)

    def _clock_offset(self, batch: Batch) -> float:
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
