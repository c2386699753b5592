"""A run, built up row by row: its processes, its steps, and what each process spent in each step."""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlpatch.core.outcome import TROUBLE, Outcome, State, most_telling
from rlpatch.telemetry.rows import Row

MOST_AWAITING_A_STEP = 200_000  # rows


def _number(value: object) -> float:
    if isinstance(value, (float, int)) and type(value) is not bool and math.isfinite(value):
        return value
    raise ValueError(f"{value!r} is not a finite number")


def _numbers(row: Row, key: str) -> dict[str, float]:
    return {name: _number(value) for name, value in row[key].items()} if key in row else {}


@dataclass
class Usage:
    phases: dict[str, float] = field(default_factory=dict)  # exclusive: they add up
    wait: dict[str, float] = field(default_factory=dict)  # the part of each phase spent on other ranks
    timers: dict[str, float] = field(default_factory=dict)  # these overlap the phases and each other
    counts: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)  # the highest reading

    @classmethod
    def of(cls, row: Row) -> Usage:
        return cls(*(_numbers(row, key) for key in ("phases", "wait", "timers", "counts", "memory")))

    def add(self, other: Usage, scale: float = 1) -> None:
        for mine, theirs in zip(self._sums(), other._sums(), strict=True):
            for name, amount in theirs.items():
                mine[name] = mine.get(name, 0) + amount * scale
        for name, size in other.memory.items():
            self.memory[name] = max(self.memory.get(name, 0), size)

    def _sums(self) -> tuple[dict[str, float], ...]:
        return self.phases, self.wait, self.timers, self.counts

    @property
    def seconds(self) -> dict[str, float]:
        return {name: self.phases.get(name, 0) + self.timers.get(name, 0) for name in (*self.phases, *self.timers)}

    @property
    def wait_s(self) -> float:
        return sum(self.wait.values())

    @property
    def work_s(self) -> float:
        return sum(self.phases.values()) - self.wait_s


@dataclass
class Process:
    role: str = "process"
    host: str = ""
    pid: int = 0
    rank: int = 0
    position: dict[str, int] = field(default_factory=dict)  # dp, tp, pp and cp, if it holds a model
    dropped: int = 0
    patches: dict[str, Outcome] = field(default_factory=dict)
    total: Usage = field(default_factory=Usage)

    def update(self, row: Row) -> None:
        """A row holds only the fields that changed."""
        patches = {name: self._changed(name, fields) for name, fields in row.get("patches", {}).items()}
        whole: dict[str, int] = {key: int(_number(row[key])) for key in ("pid", "rank", "dropped") if key in row}
        position = {axis: int(index) for axis, index in _numbers(row, "position").items()}
        vars(self).update(whole, **{key: str(row[key]) for key in ("role", "host") if key in row})
        self.position.update(position)
        self.patches.update(patches)

    def _changed(self, name: str, fields: Mapping[str, Any]) -> Outcome:
        merged = self.patches.get(name, Outcome(State.PENDING, "")).as_dict() | dict(fields)
        return Outcome.from_dict(merged | {"calls": _number(merged["calls"])})


@dataclass(frozen=True)
class Event:
    """Something that happened once in a process, such as a pause. docs/record.md lists the names."""

    name: str
    process: str
    began: float
    ended: float
    label: str
    figures: dict[str, float]

    @classmethod
    def of(cls, row: Row) -> Event:
        times = _number(row["began"]), _number(row["ended"])
        return cls(str(row["name"]), str(row["process"]), *times, str(row.get("label", "")), _numbers(row, "figures"))


@dataclass
class Step:
    number: int
    began: float
    ended: float
    seconds: float
    metrics: dict[str, float]
    usage: dict[str, Usage] = field(default_factory=dict)  # by process
    events: list[Event] = field(default_factory=list)
    driver: str = ""  # the process that ended it
    phases: dict[str, float] = field(default_factory=dict)  # the trainer's own timers


class Run:
    def __init__(self, keep_steps: int | None = None, most_awaiting: int = MOST_AWAITING_A_STEP) -> None:
        self.header: Row = {}
        self.processes: dict[str, Process] = {}
        self.steps: list[Step] = []
        self.events: deque[Event] = deque(maxlen=0 if keep_steps else None)  # a step also holds its own
        self.damaged_lines = self.unknown_rows = 0
        self._keep_steps = keep_steps
        self._awaiting_step: deque[tuple[float, str, Usage | Event]] = deque(maxlen=most_awaiting)

    def add(self, row: Row) -> None:
        """Raises on a malformed row, and then nothing has changed. Unknown kinds are only counted."""
        kind = row["kind"]
        if kind == "run":
            self.header = self.header or row
        elif kind == "process":
            name = str(row["process"])
            process = self.processes.get(name, Process())
            process.update(row)
            self.processes[name] = process
        elif kind == "work":
            middle = (_number(row["began"]) + _number(row["ended"])) / 2
            self._add_work(middle, str(row["process"]), Usage.of(row))
        elif kind == "step":
            self._add_step(row)
        elif kind == "event":
            event = Event.of(row)
            self.events.append(event)
            self._file_under_step((event.began + event.ended) / 2, event.process, event)
        else:
            self.unknown_rows += 1

    def _add_work(self, moment: float, process: str, usage: Usage) -> None:
        (self.processes.get(process) or self.processes.setdefault(process, Process())).total.add(usage)
        self._file_under_step(moment, process, usage)

    def _file_under_step(self, moment: float, process: str, item: Usage | Event) -> None:
        # Ranks do not know the step number, so work belongs to the first step that ended after it.
        index = bisect.bisect_left(self.steps, moment, key=lambda step: step.ended)
        if index == len(self.steps):
            self._awaiting_step.append((moment, process, item))
        elif moment >= self.steps[index].began:
            self._credit(index, process, item)

    def _credit(self, index: int, process: str, item: Usage | Event) -> None:
        if isinstance(item, Event):
            self.steps[index].events.append(item)
        else:
            usage = self.steps[index].usage
            (usage.get(process) or usage.setdefault(process, Usage())).add(item)

    def _add_step(self, row: Row) -> None:
        began, ended, seconds = (_number(row[key]) for key in ("began", "ended", "seconds"))
        step = Step(int(_number(row["step"])), began, ended, seconds, _numbers(row, "metrics"))
        step.metrics |= dict.fromkeys(map(str, row.get("not_finite", ())), math.nan)
        driver, own = str(row["process"]), Usage.of(row)
        step.driver, step.phases = driver, dict(own.phases)
        if self.steps:
            step.began = self.steps[-1].ended
            step.ended = max(step.ended, step.began)
        self.steps.append(step)
        if self._keep_steps:
            del self.steps[: -self._keep_steps]
        self.processes.setdefault(driver, Process()).total.add(own)
        step.usage[driver] = own
        for _ in range(len(self._awaiting_step)):
            self._file_under_step(*self._awaiting_step.popleft())

    def per_step(self, process: str) -> Usage:
        """The mean over finished steps. Start-up is left out."""
        mean = Usage()
        for step in self.steps:
            if process in step.usage:
                mean.add(step.usage[process], 1 / len(self.steps))
        return mean

    def patches(self) -> dict[str, Outcome]:
        """Trouble anywhere is shown. Otherwise the ranks speak for the job, or else whoever ran the patch."""
        everyone = list(self.processes.values())
        ranks = [process for process in everyone if process.position] or everyone
        overall = {}
        for name in dict.fromkeys(name for process in everyone for name in process.patches):
            outcomes = _outcomes(name, everyone)
            trouble = [outcome for outcome in outcomes if outcome.state in TROUBLE]
            shown = most_telling(trouble or _that_ran(_outcomes(name, ranks)) or _that_ran(outcomes) or outcomes)
            overall[name] = replace(shown, calls=sum(outcome.calls for outcome in outcomes))
        return overall


def _outcomes(patch: str, processes: Iterable[Process]) -> list[Outcome]:
    return [process.patches[patch] for process in processes if patch in process.patches]


def _that_ran(outcomes: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.calls and outcome.state is not State.PENDING]
