"""The collector's side of the watch for hangs. It has no thread: the processes' check-ins drive it."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from rlpatch.core.messages import tell
from rlpatch.telemetry.hangs import text
from rlpatch.telemetry.hangs.grouping import group
from rlpatch.telemetry.hangs.hang import NOT_RANKS, Hang
from rlpatch.telemetry.hangs.protocol import CheckIn, NoteAddress, Request, Stage, Whereabouts
from rlpatch.telemetry.rows import Row
from rlpatch.telemetry.run import Process

ANSWER_S = 10.0  # a process that takes longer has stopped reporting
RECENT_STEPS = 10


@dataclass(frozen=True)
class Limits:
    """When a job counts as hung."""

    least_s: float
    factor: float  # times the longest recent step
    pause_s: float  # without any finished call, where there is no usual time to go by


@dataclass
class _RollCall:
    """The answers that have come since the step became overdue."""

    closes_at: float
    notes_by_host: dict[str, dict[str, NoteAddress]]
    answers: dict[str, Whereabouts] = field(default_factory=dict)
    seen_by_neighbours: dict[str, Whereabouts] = field(default_factory=dict)


class Watchdog:
    """Asks every process where it is once a step is overdue, and says so once for that step.

    No limit is below `least_s`, and no process stays away for longer. So whenever the clock restarts, each process
    hears of the new deadline before it passes, and a job that reports more often than that sends nothing extra.
    """

    def __init__(
        self, limits: Limits, processes: Mapping[str, Process], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._limits, self._processes, self._clock = limits, processes, clock
        self._notes: dict[str, NoteAddress | None] = {}  # of every process that has checked in
        self._drivers: dict[str, Stage] = {}  # those that are in a step or a pause
        self._stage = Stage.OUTSIDE
        self._step: int | None = None
        self._steps_seen = 0
        self._recent_s: deque[float] = deque(maxlen=RECENT_STEPS)  # without validation and saves
        self._step_s = self._longest_quiet_s = 0.0
        self._step_ended_at = self._stage_began_at = self._restarted_at = clock()
        self._roll_call: _RollCall | None = None
        self._has_asked = self._has_warned = False

    def receive(self, check_in: CheckIn, entries: list[Row]) -> tuple[Request, list[Row]]:
        """Take in one delivery. Return the reply to its process, and any entries to add to the record."""
        now = self._clock()
        self._notes[check_in.process] = check_in.note
        self._follow_stage(check_in, now)
        added: list[Row] = []
        for entry in entries:
            if entry["kind"] == "step" and not entry.get("failed"):
                added += self._end_step(entry, now)
            elif entry["kind"] == "work" and not self._is_timed:
                self._restart(now)
        if self._roll_call and check_in.answer:
            self._roll_call.answers[check_in.process] = check_in.answer.own
            self._roll_call.seen_by_neighbours |= check_in.answer.neighbours
        if self._roll_call and now >= self._roll_call.closes_at:
            added += self._name_hang(self._roll_call, now)
            self._roll_call = None
        elif now >= self._deadline:
            self._roll_call = _RollCall(now + min(ANSWER_S, self._limits.least_s), self._notes_by_host())
            self._has_asked = True
        return self._request(check_in.process, now), added

    @property
    def _is_timed(self) -> bool:
        """Return whether the driver is in the part of a step that has a usual time."""
        return self._stage is Stage.STEP and bool(self._recent_s)

    @property
    def _deadline(self) -> float:
        if self._has_asked or self._has_warned:
            return float("inf")
        least_s, factor = self._limits.least_s, self._limits.factor
        if self._is_timed:
            return self._restarted_at + max(least_s, factor * max(self._recent_s))
        return self._restarted_at + max(least_s, self._limits.pause_s, factor * self._longest_quiet_s)

    def _restart(self, now: float) -> None:
        if self._stage is Stage.PAUSE:
            self._longest_quiet_s = max(self._longest_quiet_s, now - self._restarted_at)
        self._restarted_at, self._roll_call, self._has_asked = now, None, False

    def _follow_stage(self, check_in: CheckIn, now: float) -> None:
        if check_in.stage is Stage.OUTSIDE:
            self._drivers.pop(check_in.process, None)
        else:
            self._drivers[check_in.process] = check_in.stage
        stage = Stage.foremost(self._drivers.values())
        if stage is not self._stage:
            self._close_stage(now)
            self._stage = stage

    def _close_stage(self, now: float) -> None:
        if self._stage is Stage.STEP:
            self._step_s += now - self._stage_began_at
        self._stage_began_at = now
        self._restart(now)

    def _end_step(self, entry: Row, now: float) -> list[Row]:
        """Learn this step's time. If it was called a hang, take that back, and return the entry that says so."""
        self._close_stage(now)
        self._steps_seen += 1
        if self._steps_seen == 2:  # the first step compiles kernels and is verified
            self._recent_s.clear()
        self._recent_s.append(self._step_s)
        seconds, had_warned = now - self._step_ended_at, self._has_warned
        self._step, self._step_s, self._step_ended_at, self._has_warned = entry["step"], 0.0, now, False
        if not had_warned:
            return []
        tell(f"warning: {text.recovery(seconds)}")
        return [{"kind": "hang_over", "began": entry["ended"] - seconds, "ended": entry["ended"]}]

    def _request(self, name: str, now: float) -> Request:
        roll_call = self._roll_call
        if roll_call is None:
            return Request(min(self._deadline - now, self._limits.least_s))
        if name in roll_call.answers:
            return Request(roll_call.closes_at - now)
        notes = roll_call.notes_by_host.get(self._process(name).host, {})
        neighbours = {other: note for other, note in notes.items() if other != name and other not in roll_call.answers}
        return Request(0.0, wants_answer=True, neighbours=neighbours)

    def _notes_by_host(self) -> dict[str, dict[str, NoteAddress]]:
        by_host: dict[str, dict[str, NoteAddress]] = {}
        for name, note in self._notes.items():
            if note:
                by_host.setdefault(self._process(name).host, {})[name] = note
        return by_host

    def _process(self, name: str) -> Process:
        return self._processes.get(name) or Process()

    def _name_hang(self, roll_call: _RollCall, now: float) -> list[Row]:
        """Warn of the hang and return its entry, unless training has ended or has never begun."""
        has_ranks = any(self._process(name).role not in NOT_RANKS for name in roll_call.answers)
        if self._stage is Stage.OUTSIDE and not has_ranks:
            return []
        usual_s = statistics.median(self._recent_s) if any(self._recent_s) else None
        hang = Hang(now - self._step_ended_at, self._step, usual_s, group(self._worth_showing(roll_call)))
        self._has_warned = True
        tell(f"warning: {text.warning(hang)}")
        return [hang.as_entry(time.time())]

    def _worth_showing(self, roll_call: _RollCall) -> Iterator[tuple[Process, Whereabouts]]:
        """Yield the ranks and the driver, and any other process that is busy or frozen. Those come and go."""
        answering = {(process.role, process.rank) for process in map(self._process, roll_call.answers)}
        for name in self._notes:
            process = self._process(name)
            place = roll_call.answers.get(name) or roll_call.seen_by_neighbours.get(name)
            if process.role == "process":
                if place and place.state != "idle":
                    yield process, place
            elif process.role != "launcher" and (place or (process.role, process.rank) not in answering):
                yield process, place or Whereabouts("silent")
