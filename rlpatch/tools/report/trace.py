"""Convert a record to Chrome's JSON trace format, which Perfetto opens. It is written entry by entry."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TextIO

from rlpatch.telemetry.record import read_into
from rlpatch.telemetry.rows import Row
from rlpatch.telemetry.run import Process, Run
from rlpatch.telemetry.summary import GIB
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.readers.names import timer_column

# An entry has each phase's total, and not when it ran.
PHASES = "phases (totals, end to end)"


class Traced(NamedTuple):
    """What a trace covers."""

    steps: int
    processes: int
    damaged_lines: int


class _Tracer(Run):
    """A run that writes each entry to the trace as it is read."""

    def __init__(self, file: TextIO) -> None:
        super().__init__(keep_steps=1, most_awaiting=0)
        self.step_count = 0
        self._file, self._separator = file, "\n"
        self._origin: float | None = None
        self.pids: dict[str, int] = {}
        self._tracks: dict[tuple[int, str], list[int]] = {}  # each one's id, and where its last slice ended

    def add(self, entry: Row) -> None:
        """Write the slices and memory counters of one entry."""
        super().add(entry)  # which refuses a malformed entry
        kind = entry["kind"]
        if kind not in ("work", "step", "event"):
            return
        pid = self.pids.setdefault(str(entry["process"]), len(self.pids) + 1)
        if self._origin is None:
            began = self.header.get("began")
            self._origin = min(entry["began"], began) if isinstance(began, (int, float)) else entry["began"]
        start, end = (round((entry[key] - self._origin) * 1e6) for key in ("began", "ended"))
        if kind == "event":
            name = f"{entry['name']} {entry.get('label', '')}".strip()
            self._slice(pid, f"{entry['name']} events", name, start, end, entry.get("figures", {}))
            return
        totals, timers = entry.get("phases", {}), entry.get("timers", {})
        if kind == "step":
            self.step_count += 1
            self._slice(pid, "steps", f"step {entry['step']}", start, end, {"seconds": entry["seconds"]} | totals)
            totals = {
                name: seconds
                for name, seconds in totals.items()
                if timer_column(name) and phases.WHOLE_OF.get(name) not in totals
            }
            self._phases(pid, f"the trainer's {PHASES}", totals, {}, start, end)
        elif totals:
            call = "update" if "backward" in totals else max(totals, key=totals.__getitem__)
            self._slice(pid, "calls", call, start, end, entry.get("counts", {}) | timers)
            self._phases(pid, PHASES, totals, entry.get("wait", {}), start, end)
        else:
            for name in timers:
                self._slice(pid, f"timer {name}", name, start, end, {})
        for name, size in entry.get("memory", {}).items():
            self._write({"ph": "C", "pid": pid, "name": name, "ts": max(end, 0), "args": {"GiB": round(size / GIB, 4)}})

    def _phases(
        self, pid: int, track: str, totals: Mapping[str, float], wait: Mapping[str, float], start: int, end: int
    ) -> None:
        """Lay the phases end to end between `start` and `end`, which are microseconds."""
        for name, seconds in totals.items():
            until = min(start + round(seconds * 1e6), end)
            self._slice(pid, track, name, start, until, {"seconds": seconds, "waiting": wait.get(name, 0)})
            start = until

    def _slice(self, pid: int, track: str, name: str, start: int, end: int, figures: Mapping[str, float]) -> None:
        if (pid, track) not in self._tracks:
            self._tracks[pid, track] = [tid := len(self._tracks) + 1_000_000, 0]  # no thread may share a process's id
            self._write({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": track}})
        tid, free = self._tracks[pid, track]
        start = max(start, free)  # Perfetto drops a slice that overlaps another in part
        self._tracks[pid, track][1] = end = max(end, start)
        self._write({"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start, "dur": end - start, "args": figures})

    def name_processes(self) -> None:
        """Label and order the processes. This comes last, since a role may be reported late."""
        for name, pid in self.pids.items():
            if process := self.processes.get(name):
                label = f"{process.role} {process.rank} ({process.host})"
                order = _sort_index(process)
                self._write({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": label}})
                self._write({"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": order}})

    def _write(self, event: Row) -> None:
        self._file.write(self._separator + json.dumps(event, separators=(",", ":")))
        self._separator = ",\n"


def _sort_index(process: Process) -> int:
    """Put the driver first, then the ranks in order, and then any other process."""
    if process.position:
        return process.rank + 1
    return 0 if process.role == "driver" else 1_000_000


def write_trace(text: Iterable[str], name: str, file: TextIO) -> Traced:
    """Write the trace of a record's lines to the file. `name` is the record's, for error messages."""
    file.write('{"displayTimeUnit":"ms","traceEvents":[')
    tracer = _Tracer(file)
    read_into(tracer, text, name)
    tracer.name_processes()
    file.write("\n]}\n")
    return Traced(tracer.step_count, len(tracer.pids), tracer.damaged_lines)
