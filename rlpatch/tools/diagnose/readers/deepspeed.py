"""DeepSpeed's two forms. Neither gives a step's time, so that comes from the lines' timestamps."""

import re

from rlpatch.tools.diagnose.readers.names import GIB, SECONDS, timer_column
from rlpatch.tools.diagnose.readers.rows import Rows
from rlpatch.tools.diagnose.readers.text import NUMBER, marked_lines, timers_in, timestamp
from rlpatch.tools.diagnose.table import Steps

_PAUSES = ("Evaluat", "evaluat", "eval_loss", "Validat", "Saving ", "saving ")
_STARTING = "DeepSpeed info: version"
_PROGRESS = re.compile(r"global_step=(\d{1,15}), R|\] step=([1-9]\d{0,14}), skipped")
_MEMORY = re.compile(rf" MemAllocated=({NUMBER})GB, MaxMemAllocated=({NUMBER})GB")
_WORLD = re.compile(r"world_size(?:=| \.+ )(\d{1,6})\b")
_RANK = re.compile(r"(?:\[Rank |rank=)(\d+)")


class _Timestamped:
    """The base of both readers, which times a step from one line's timestamp to the next."""

    marker: tuple[str, ...]
    format: str

    def __init__(self) -> None:
        self.rows = Rows()
        self._before: tuple[int, float] | None = None
        self._paused = False
        self._world = 0

    def feed(self, text: str) -> None:
        """Read the lines that have a marker, and note restarts, validations and checkpoints between them."""
        if not len(self.rows) and (world := _WORLD.search(text)):
            self._world = int(world[1])
        if not len(self.rows) and not any(marker in text for marker in self.marker):
            return
        for line in marked_lines(text, (*self.marker, *_PAUSES, _STARTING)):
            if any(marker in line for marker in self.marker):
                self._read(line)
            elif _STARTING in line:
                self.rows.restart()
                self._before = None
            else:
                self._paused = True

    def _read(self, line: str) -> None:
        raise NotImplementedError

    def _add(self, number: int, line: str, row: dict[str, float]) -> None:
        now = timestamp(line)
        if self._before is None or number != self._before[0]:
            if now and self._before and number > self._before[0]:
                row[SECONDS] = (now - self._before[1]) / (number - self._before[0])
            if self._paused:
                row["figure/announced"] = 1
            self._before, self._paused = (number, now) if now else None, False
        self.rows.add(number, row)

    def table(self) -> Steps:
        """Return the steps that were read, with the world size as the number of GPUs."""
        steps = self.rows.table(self.format)
        steps.fixed_work, steps.gpus = True, self._world or None
        return steps


class DeepSpeedTimers(_Timestamped):
    """Reads `time (ms) | fwd: a | bwd: b | step: c`, from `wall_clock_breakdown`. Its `step` is the optimizer's."""

    marker = ("time (ms) | fwd:", "time (ms) | forward:")
    format = "deepspeed-timers"

    def _read(self, line: str) -> None:
        if (rank := _RANK.search(line)) and rank[1] != "0":
            return
        timers = timers_in(line)
        if "step" not in timers:
            self.rows.unused_lines += 1
        else:
            timers["optimizer"] = timers.pop("step")
        row = {column: seconds for name, seconds in timers.items() if (column := timer_column(name))}
        self._add(len(self.rows) + 1, line, row if "optimizer" in timers else {})


class DeepSpeedThroughput(_Timestamped):
    """Reads `global_step=N, ... CurrSamplesPerSec=x` or `step=N, skipped=0`, which come every few steps."""

    marker = ("SamplesPerSec=", ", skipped=")
    format = "deepspeed-throughput"

    def _read(self, line: str) -> None:
        memory = _MEMORY.search(line)
        kinds = ("memory/device_allocated", "memory/device_peak")
        row = {kind: float(gib) * GIB for kind, gib in zip(kinds, memory.groups(), strict=True)} if memory else {}
        if progress := _PROGRESS.search(line):
            self._add(int(progress[1] or progress[2]), line, row)
        elif memory and self.rows.last:  # older releases count within the epoch here
            self.rows.last.update(row)
        elif "global_step=" in line:
            self.rows.unused_lines += 1
