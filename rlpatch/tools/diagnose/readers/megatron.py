"""Megatron-LM: `iteration 9/ 12 | ... | elapsed time per iteration (ms): 32108.9 | ...`, and the timers after it."""

import re
from array import array

import numpy as np

from rlpatch.telemetry.run import Process
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.readers.names import SECONDS, timer_column
from rlpatch.tools.diagnose.readers.rows import Rows
from rlpatch.tools.diagnose.readers.text import NUMBER, marked_lines, timers_in
from rlpatch.tools.diagnose.table import Ranks, Steps

_ELAPSED = "elapsed time per iteration"
_ITERATION = re.compile(
    rf"iteration +(\d{{1,15}})/ *\d+ \|.{{0,300}}?{_ELAPSED} \((ms|s)\): *({NUMBER}) *\|"
    r"(?:.{0,400}?global batch size: *(\d+) *\|)?"
)
_DOTTED = re.compile(rf"([\w/-]{{1,80}}) \.{{2,80}}: (?:\({NUMBER}, )?({NUMBER})")
_TIMER_HEADING = re.compile(r"  ([\w-]{1,80}):\s*$")
_RANK = re.compile(rf"  rank +(\d{{1,5}}): ({NUMBER})")
_WORLD = re.compile(r"using world size: (\d{1,6})(?:.{0,300}pipeline.model.parallel size: (\d{1,4}))?")
_PAUSES = ("validation loss at", "saving checkpoint at")
_STARTING = "[before the start of training step]"
_MARKERS = (_ELAPSED, "time (ms) |", "..: ", "using world size", _STARTING, *_PAUSES)
_BY_RANK = "times across ranks (ms):"
MOST_RANK_TIMES = 4_000_000


class Megatron:
    """Reads Megatron-LM's iteration lines, and its timers in all three forms: maximum, range, and by rank."""

    def __init__(self) -> None:
        self.rows = Rows()
        self._world, self._stages = 0, 1
        self._paused = self._by_rank = False
        self._timer = ""
        self._number = 0
        self._rank_times: dict[str, array[float]] = {}  # step, rank and seconds, in turn

    def feed(self, text: str) -> None:
        """Add a row for each iteration in these lines, and give it the timers that follow."""
        self._by_rank = self._by_rank or _BY_RANK in text
        for line in marked_lines(text, (*_MARKERS, "  rank ", ":") if self._by_rank else _MARKERS):
            if _ELAPSED in line:
                self._iteration(line)
            elif "time (ms) |" in line:
                if "[Rank" not in line:  # such a line is DeepSpeed's
                    for name, seconds in timers_in(line).items():
                        self._time(name, seconds)
            elif "..: " in line and (dotted := _DOTTED.search(line)):
                self._time(dotted[1], float(dotted[2]) / 1e3)
            elif world := _WORLD.search(line):
                self._world, self._stages = int(world[1]), int(world[2] or 1)
            elif _STARTING in line:
                self.rows.restart()
            elif any(pause in line for pause in _PAUSES):
                self._paused = True
            elif heading := _TIMER_HEADING.search(line):
                self._timer = heading[1]
            elif rank := _RANK.search(line):
                self._time_rank(int(rank[1]), float(rank[2]) / 1e3)

    def _iteration(self, line: str) -> None:
        if not (match := _ITERATION.search(line)):
            self.rows.unused_lines += 1
            return
        number, unit, elapsed, batch = match.groups()
        row = {SECONDS: float(elapsed) / (1e3 if unit == "ms" else 1)}
        if batch:
            row["figure/sequences"] = float(batch)
        if self._paused:  # older releases leave the interval's timer running
            row["figure/announced"], self._paused = 1, False
        self._number = int(number)
        self.rows.add(self._number, row)

    def _time(self, name: str, seconds: float) -> None:
        if self.rows.last and not name.endswith("-setup") and (column := timer_column(name)):
            self.rows.last[column] = max(self.rows.last.get(column, 0), seconds)

    def _time_rank(self, rank: int, seconds: float) -> None:
        self._time(self._timer, seconds)
        if self._timer in phases.COMPUTE and self._timer != "optimizer":
            times = self._rank_times.setdefault(self._timer, array("d"))
            if len(times) < MOST_RANK_TIMES:
                times.extend((self._number, rank, seconds))

    def table(self) -> Steps:
        """Return the steps that were read, with each rank's times if the log has them."""
        steps = self.rows.table("megatron")
        steps.fixed_work, steps.gpus = True, self._world or None
        # Without pipeline timers, what is left of a step is mostly the bubble.
        steps.timers_cover_step = "forward-backward" in steps.phases or "backward-compute" in steps.phases
        steps.ranks = self._ranks(steps)
        return steps

    def _ranks(self, steps: Steps) -> Ranks | None:
        timers = {name: np.frombuffer(times).reshape(-1, 3) for name, times in self._rank_times.items()}
        count = max((int(times[:, 1].max()) + 1 for times in timers.values()), default=0)
        if not 0 < count * len(steps) <= MOST_RANK_TIMES:
            return None
        working = {name: np.full((len(steps), count), np.nan) for name in timers}
        for name, times in timers.items():
            times = times[np.isin(times[:, 0], steps.number) & (times[:, 2] < 1e9)]
            working[name][np.searchsorted(steps.number, times[:, 0]), times[:, 1].astype(int)] = times[:, 2]
        # The pipeline is the outermost axis of Megatron's default order of ranks.
        stages = (rank * self._stages // max(self._world, count) for rank in range(count))
        return Ranks([Process("rank", rank=rank, position={"pp": stage}) for rank, stage in enumerate(stages)], working)
