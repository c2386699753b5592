"""A run, built up entry by entry: its processes, its steps, and what each process spent in each step."""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlpatch.core.outcome import TROUBLE, Outcome, State, most_telling
from rlpatch.telemetry.hangs.hang import Hang
from rlpatch.telemetry.rows import Row, finite_number

MOST_AWAITING_A_STEP = 200_000  # entries
MOST_HANGS = 20


def _numbers(entry: Row, key: str) -> dict[str, float]:
    return {name: finite_number(value) for name, value in entry[key].items()} if key in entry else {}


@dataclass
class Usage:
    """The seconds, counts and memory of one process, over a call, a step or the whole run."""

    phases: dict[str, float] = field(default_factory=dict)  # exclusive: they add up
    wait: dict[str, float] = field(default_factory=dict)  # the part of each phase spent on other ranks
    timers: dict[str, float] = field(default_factory=dict)  # these overlap the phases and each other
    counts: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)  # the highest reading

    @classmethod
    def of(cls, entry: Row) -> Usage:
        """Read the figures of a `work` or `step` entry. It raises if one is not a finite number."""
        return cls(*(_numbers(entry, key) for key in ("phases", "wait", "timers", "counts", "memory")))

    def add(self, other: Usage, scale: float = 1) -> None:
        """Add the other's times and counts, multiplied by `scale`, and keep the higher memory readings."""
        for totals, amounts in zip(self._sums(), other._sums(), strict=True):
            for name, amount in amounts.items():
                totals[name] = totals.get(name, 0) + amount * scale
        for name, size in other.memory.items():
            self.memory[name] = max(self.memory.get(name, 0), size)

    def _sums(self) -> tuple[dict[str, float], ...]:
        return self.phases, self.wait, self.timers, self.counts

    @property
    def seconds(self) -> dict[str, float]:
        """Return the phases and the timers in one mapping."""
        return {name: self.phases.get(name, 0) + self.timers.get(name, 0) for name in (*self.phases, *self.timers)}

    @property
    def wait_s(self) -> float:
        """Return the seconds spent blocked on other ranks."""
        return sum(self.wait.values())

    @property
    def work_s(self) -> float:
        """Return the seconds in phases that were not spent waiting."""
        return sum(self.phases.values()) - self.wait_s


@dataclass
class Process:
    """What the record says of one process: its identity, its patches, and its usage over the whole run."""

    role: str = "process"
    host: str = ""
    pid: int = 0
    rank: int = 0
    position: dict[str, int] = field(default_factory=dict)  # dp, tp, pp and cp, if it holds a model
    dropped: int = 0  # entries, while the collector was slow
    patches: dict[str, Outcome] = field(default_factory=dict)
    total: Usage = field(default_factory=Usage)

    def update(self, entry: Row) -> None:
        """Apply a `process` entry, which holds only the fields that changed."""
        patches = {name: self._changed(name, fields) for name, fields in entry.get("patches", {}).items()}
        integers: dict[str, int] = {
            key: int(finite_number(entry[key])) for key in ("pid", "rank", "dropped") if key in entry
        }
        position = {axis: int(index) for axis, index in _numbers(entry, "position").items()}
        vars(self).update(integers, **{key: str(entry[key]) for key in ("role", "host") if key in entry})
        self.position.update(position)
        self.patches.update(patches)

    def _changed(self, name: str, fields: Mapping[str, Any]) -> Outcome:
        merged = self.patches.get(name, Outcome(State.PENDING, "")).as_dict() | dict(fields)
        return Outcome.from_dict(merged | {"calls": finite_number(merged["calls"])})


@dataclass(frozen=True)
class Event:
    """Something that happened once in a process, such as a pause. docs/record.md lists the names."""

    name: str
    process: str
    began: float
    ended: float
    label: str
    figures: dict[str, float]
    running: tuple[float, ...] = ()  # in a rollout engine: its samples, at even intervals

    @classmethod
    def of(cls, entry: Row) -> Event:
        """Read an `event` entry."""
        times = finite_number(entry["began"]), finite_number(entry["ended"])
        label, running = str(entry.get("label", "")), tuple(map(finite_number, entry.get("running", ())))
        return cls(str(entry["name"]), str(entry["process"]), *times, label, _numbers(entry, "figures"), running)


@dataclass
class Step:
    """One training step: the driver's timers and metrics, and what each process spent during it."""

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
    """The state that a record's entries add up to.

    It keeps only the last `keep_steps` steps, if that is given, and at most `most_awaiting` entries whose step has not
    ended.
    """

    def __init__(self, keep_steps: int | None = None, most_awaiting: int = MOST_AWAITING_A_STEP) -> None:
        self.header: Row = {}
        self.processes: dict[str, Process] = {}
        self.steps: list[Step] = []
        self.events: deque[Event] = deque(maxlen=0 if keep_steps else None)  # a step also holds its own
        self.hangs: deque[Hang] = deque(maxlen=MOST_HANGS)
        self.damaged_lines = self.unknown_rows = 0
        self._keep_steps = keep_steps
        self._awaiting_step: deque[tuple[float, str, Usage | Event]] = deque(maxlen=most_awaiting)

    def add(self, entry: Row) -> None:
        """Add an entry. A malformed one raises and changes nothing, and one of an unknown kind is only counted."""
        kind = entry["kind"]
        if kind == "run":
            self.header = self.header or entry
        elif kind == "process":
            name = str(entry["process"])
            process = self.processes.get(name, Process())
            process.update(entry)
            self.processes[name] = process
        elif kind == "work":
            middle = (finite_number(entry["began"]) + finite_number(entry["ended"])) / 2
            self._add_work(middle, str(entry["process"]), Usage.of(entry))
        elif kind == "step":
            self._add_step(entry)
        elif kind == "event":
            event = Event.of(entry)
            self.events.append(event)
            self._file_under_step((event.began + event.ended) / 2, event.process, event)
        elif kind == "hang":
            self.hangs.append(Hang.of(entry))
        elif kind == "hang_over":
            lasted_s = finite_number(entry["ended"]) - finite_number(entry["began"])
            if self.hangs and not self.hangs[-1].is_over:
                self.hangs[-1] = replace(self.hangs[-1], is_over=True, lasted_s=lasted_s)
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

    def _add_step(self, entry: Row) -> None:
        began, ended, seconds = (finite_number(entry[key]) for key in ("began", "ended", "seconds"))
        step = Step(int(finite_number(entry["step"])), began, ended, seconds, _numbers(entry, "metrics"))
        step.metrics |= dict.fromkeys(map(str, entry.get("not_finite", ())), math.nan)
        driver, usage = str(entry["process"]), Usage.of(entry)
        step.driver, step.phases = driver, dict(usage.phases)
        if self.steps:
            step.began = self.steps[-1].ended
            step.ended = max(step.ended, step.began)
        self.steps.append(step)
        if self._keep_steps:
            del self.steps[: -self._keep_steps]
        self.processes.setdefault(driver, Process()).total.add(usage)
        step.usage[driver] = usage
        for _ in range(len(self._awaiting_step)):
            self._file_under_step(*self._awaiting_step.popleft())

    def per_step(self, process: str) -> Usage:
        """Return a process's mean usage over the finished steps, which leaves out start-up."""
        mean = Usage()
        for step in self.steps:
            if process in step.usage:
                mean.add(step.usage[process], 1 / len(self.steps))
        return mean

    def patches(self) -> dict[str, Outcome]:
        """Return one outcome for each patch, with its calls summed over all processes.

        Trouble in any process is shown first. Otherwise the outcome is that of the ranks that ran the patch, or else of
        any process that did.
        """
        processes = list(self.processes.values())
        ranks = [process for process in processes if process.position] or processes
        overall = {}
        for name in dict.fromkeys(name for process in processes for name in process.patches):
            outcomes = _outcomes(name, processes)
            trouble = [outcome for outcome in outcomes if outcome.state in TROUBLE]
            shown = most_telling(trouble or _that_ran(_outcomes(name, ranks)) or _that_ran(outcomes) or outcomes)
            overall[name] = replace(shown, calls=sum(outcome.calls for outcome in outcomes))
        return overall


def _outcomes(patch: str, processes: Iterable[Process]) -> list[Outcome]:
    return [process.patches[patch] for process in processes if patch in process.patches]


def _that_ran(outcomes: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.calls and outcome.state is not State.PENDING]
