"""A record's steps as flat arrays, so that thousands of ranks fit in memory. The collector keeps these too."""

import math
from array import array

from rlpatch.telemetry.generation.figures import METRIC_PREFIX, step_figures
from rlpatch.telemetry.generation.periods import EVENT
from rlpatch.telemetry.run import Event, Step, Usage
from rlpatch.tools.diagnose.readers.names import SECONDS, row_of, timer_column

PLANNED = ("scheduled", "deep", "freeze")  # pauses that rlpatch itself makes, on all ranks at once
COUNTS = ("tokens", "skipped_tokens", "shared_tokens")
MOST_FIGURES = 128
_UNKNOWN = array("f", [math.nan])


class PackedStep:
    """One step's figures, each as an array with an entry per process.

    `places` maps a process to its index in those arrays. All the steps of a run share it.
    """

    def __init__(self, step: Step, places: dict[str, int]) -> None:
        self.number = step.number
        timers = {column: seconds for name, seconds in step.phases.items() if (column := timer_column(name))}
        self.row = row_of(dict(step.metrics)) | timers | {SECONDS: step.seconds}
        self.figures: dict[str, array[float]] = {}
        self.fullest: Event | None = None
        self.generation: list[Event] = []  # until `settle`
        self._generation_row: dict[str, float] = {}
        self._places = places
        for process, usage in step.usage.items():
            # The driver may be a rank too, and the trainer's timers are not that rank's phases.
            without_timers = {name: seconds - step.phases.get(name, 0) for name, seconds in usage.phases.items()}
            phases = (
                {name: seconds for name, seconds in without_timers.items() if seconds}
                if process == step.driver
                else None
            )
            self.add_usage(process, usage, phases)
        for event in step.events:
            self.add_event(event)
        self.settle()

    def settle(self) -> None:
        """Replace the rollout engine's events by their figures. Any that come after those are left out."""
        if self.generation and not self._generation_row:
            figures = step_figures(self.generation).items()
            self._generation_row = row_of({METRIC_PREFIX + name: value for name, value in figures})
            self.row |= self._generation_row
        self.generation = []

    def add_usage(self, process: str, usage: Usage, phases: dict[str, float] | None = None) -> None:
        """Add what a process reported for this step. `phases`, if given, replaces the phases in `usage`."""
        place = self._places.setdefault(process, len(self._places))
        for name, seconds in (usage.phases if phases is None else phases).items():
            self._add(f"working/{name}", place, seconds - usage.wait.get(name, 0))
        for name, seconds in usage.timers.items():
            self._add("gc" if name == "gc" else f"timer/{name}", place, seconds)
        if usage.wait:
            self._add("wait", place, usage.wait_s)
        for name in COUNTS:
            if name in usage.counts:
                self._add(name, place, usage.counts[name])
        for name, size in usage.memory.items():
            self._add(name, place, size, highest=True)

    def add_event(self, event: Event) -> None:
        """Keep an engine's event, the time of a pause that rlpatch scheduled, or the pass with the highest peak."""
        if event.name == EVENT:
            self.generation.append(event)
            return
        place = self._places.setdefault(event.process, len(self._places))
        if event.label in PLANNED and event.name in ("gc", "cleanup"):
            self._add(f"planned_{event.name}", place, event.ended - event.began)
        elif event.name == "pass":
            highest_peak = self.fullest.figures["peak"] if self.fullest else 0
            if event.figures.get("peak", 0) > highest_peak:
                self.fullest = event

    def _add(self, figure: str, place: int, amount: float, *, highest: bool = False) -> None:
        values = self.figures.get(figure)
        if not abs(amount) < 1e15 or (values is None and len(self.figures) >= MOST_FIGURES):
            return
        if values is None:
            values = self.figures[figure] = _UNKNOWN * len(self._places)
        if place >= len(values):
            values.extend(_UNKNOWN * (len(self._places) - len(values)))
        old = values[place]
        if math.isnan(old):
            values[place] = amount
        else:
            values[place] = max(old, amount) if highest else old + amount
