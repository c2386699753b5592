"""A record in Chrome's JSON trace format, which Perfetto opens. It is written row by row."""

import json
from collections.abc import Iterable, Mapping
from typing import TextIO

from rlpatch.telemetry.record import read_into
from rlpatch.telemetry.rows import Row
from rlpatch.telemetry.run import Run
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.readers.names import timer_column

# A row has each phase's total, and not when it ran.
PHASES = "phases (totals, end to end)"
GIB = 1 << 30


class _Tracer(Run):
    def __init__(self, file: TextIO) -> None:
        super().__init__(keep_steps=1, most_awaiting=0)
        self.slices = 0
        self._file, self._separator = file, "\n"
        self._origin: float | None = None
        self._pids: dict[str, int] = {}
        self._tracks: dict[tuple[int, str], list[int]] = {}  # each one's id, and where its last slice ended

    def add(self, row: Row) -> None:
        super().add(row)  # which refuses a malformed row
        kind = row["kind"]
        if kind not in ("work", "step", "event"):
            return
        pid = self._pids.setdefault(str(row["process"]), len(self._pids) + 1)
        if self._origin is None:
            began = self.header.get("began")
            self._origin = min(row["began"], began) if isinstance(began, (int, float)) else row["began"]
        start, end = (round((row[key] - self._origin) * 1e6) for key in ("began", "ended"))
        if kind == "event":
            name = f"{row['name']} {row.get('label', '')}".strip()
            self._slice(pid, f"{row['name']} events", name, start, end, row.get("figures", {}))
            return
        own, timers = row.get("phases", {}), row.get("timers", {})
        if kind == "step":
            self._slice(pid, "steps", f"step {row['step']}", start, end, {"seconds": row["seconds"]} | own)
            own = {name: s for name, s in own.items() if timer_column(name) and phases.WHOLE_OF.get(name) not in own}
            self._phases(pid, f"the trainer's {PHASES}", own, {}, start, end)
        elif own:
            call = "update" if "backward" in own else max(own, key=own.__getitem__)
            self._slice(pid, "calls", call, start, end, row.get("counts", {}) | timers)
            self._phases(pid, PHASES, own, row.get("wait", {}), start, end)
        else:
            for name in timers:
                self._slice(pid, f"timer {name}", name, start, end, {})
        for name, size in row.get("memory", {}).items():
            self._write({"ph": "C", "pid": pid, "name": name, "ts": max(end, 0), "args": {"GiB": round(size / GIB, 4)}})

    def _phases(
        self, pid: int, track: str, totals: Mapping[str, float], wait: Mapping[str, float], start: int, end: int
    ) -> None:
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
        self.slices += 1

    def name_processes(self) -> None:
        for name, pid in self._pids.items():
            if process := self.processes.get(name):
                label = f"{process.role} {process.rank} ({process.host})"
                order = process.rank + 1 if process.position else 0 if process.role == "driver" else 1_000_000
                self._write({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": label}})
                self._write({"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": order}})

    def _write(self, event: Row) -> None:
        self._file.write(self._separator + json.dumps(event, separators=(",", ":")))
        self._separator = ",\n"


def write_trace(text: Iterable[str], name: str, file: TextIO) -> tuple[int, int]:
    """Returns how many slices were written, and how many lines were damaged."""
    file.write('{"displayTimeUnit":"ms","traceEvents":[')
    tracer = _Tracer(file)
    read_into(tracer, text, name)
    tracer.name_processes()
    file.write("\n]}\n")
    return tracer.slices, tracer.damaged_lines
