"""Collect a reader's rows in little memory, and turn them into a table of steps."""

from array import array

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.readers.names import LEARNING, SECONDS, SIGNED
from rlpatch.tools.diagnose.table import Column, Indices, Setback, Steps, median, total

MOST_COLUMNS, MOST_RESUMES = 96, 200
LARGEST = 1e15  # anything beyond is damage


class Rows:
    """The steps that a reader has seen so far, in the order of the log.

    A row maps column names, such as `seconds`, `phase/NAME`, `figure/NAME` and `memory/NAME`, to numbers.
    """

    def __init__(self) -> None:
        self.unused_lines = 0
        self.next_number = 1  # for a log whose steps have no number
        self.last: dict[str, float] = {}  # still open, since a step may be logged in pieces
        self._numbers = array("q")
        self._starts = array("q")
        self._resumes: dict[int, int] = {}  # the step that a search for the newest checkpoint gave, by the next row
        self._blocks: dict[tuple[str, ...], tuple[array[int], array[float]]] = {}  # rows with the same columns

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, number: int, row: dict[str, float]) -> None:
        """Add a step's row, or merge it into the last row if that is of the same step."""
        if self._numbers and self._numbers[-1] == number:
            self.last.update(row)
            return
        self._close()
        self._numbers.append(number)
        self.last, self.next_number = row, number + 1

    def restart(self) -> None:
        """Mark the next step as the first of a new start of the job."""
        self._starts.append(len(self))

    def resume(self, step: int, *, wanted_newest: bool) -> None:
        """Note that the job goes on after this step, and whether it was looking for its newest checkpoint."""
        self.next_number = step + 1
        self._resumes.pop(len(self), None)
        if wanted_newest and len(self._resumes) < MOST_RESUMES:
            self._resumes[len(self)] = step

    def _close(self) -> None:
        if self.last:
            names = tuple(self.last)
            indices, values = self._blocks.get(names) or self._blocks.setdefault(names, (array("q"), array("d")))
            indices.append(len(self) - 1)
            values.extend(self.last.values())
            self.last = {}

    def table(self, format_name: str, *, in_order: bool = True) -> Steps:
        """Return the table of steps. Where a step was run again, the later one counts.

        A step number that falls is a restart, unless the rows may be sorted in any way (`in_order=False`).
        """
        self._close()
        numbers = np.array(self._numbers, dtype=np.int64)
        starts = np.zeros(len(numbers) + 1, dtype=bool)
        starts[[0, *self._starts]] = True
        starts[1:-1] |= np.diff(numbers) < 0
        number, from_end = np.unique(numbers[::-1], return_index=True)
        kept = len(numbers) - 1 - from_end
        first = np.maximum.accumulate(np.where(starts[:-1], np.arange(len(numbers)), 0))[kept]
        age = number - (numbers[first] if in_order else number[:1])

        setbacks = self._setbacks(numbers)
        columns = self._columns(kept)
        timers = _named(columns, "phase/")
        steps = Steps(format_name, number, age, columns.get(SECONDS, np.full(len(number), np.nan)))
        steps.figures, steps.memory = _named(columns, "figure/"), _named(columns, "memory/")
        steps.learning, steps.signed = _named(columns, LEARNING), _named(columns, SIGNED)
        steps.unused_lines, steps.setbacks = self.unused_lines, setbacks
        steps.restarts = int(starts[1:-1].sum()) if in_order else 0
        add_timers(steps, timers)
        _complete(steps, has_seconds=SECONDS in columns)
        return steps

    def _setbacks(self, numbers: Indices) -> list[Setback]:
        """Return the restarts that ran steps again which a checkpoint should have kept."""
        again = {
            row: step for row, step in self._resumes.items() if 0 < row < len(self) and numbers[row] <= numbers[row - 1]
        }
        if not again:
            return []
        seconds = self._in_every_row(SECONDS)
        is_save = total([self._in_every_row(f"phase/{timer}") for timer in phases.SAVES], seconds) > 0
        setbacks = []
        for row, resumed in again.items():
            reached, earlier = int(numbers[row - 1]), numbers[:row]
            # Leave out the rows that an earlier restart had already gone back over.
            was_kept = earlier < np.append(np.minimum.accumulate(earlier[::-1])[::-1][1:], reached + 1)
            lost = np.flatnonzero(was_kept & (earlier > resumed))
            if saves := earlier[lost[is_save[lost]]].tolist():
                setbacks.append(Setback(reached, resumed, saves, float(seconds[lost].sum()), float(seconds.sum())))
        return setbacks

    def _in_every_row(self, name: str) -> Column:
        """Return a time in the order of the log, with the steps that were run again, and 0 where it is missing."""
        column = np.zeros(len(self))
        for names, (indices, values) in self._blocks.items():
            if name in names:
                column[np.array(indices)] = values[names.index(name) :: len(names)]
        return np.where((column > 0) & (column < LARGEST), column, 0)

    def _columns(self, kept: Indices) -> dict[str, Column]:
        """Return the columns of the `kept` rows, with NaN for values that are missing or cannot be right."""
        place = np.full(len(self), -1)
        place[kept] = np.arange(len(kept))
        columns: dict[str, Column] = {}
        for names in list(self._blocks):
            indices, values = self._blocks.pop(names)
            places = place[np.frombuffer(indices, dtype=np.int64)]
            wanted = places >= 0
            for name, logged in zip(names, np.frombuffer(values).reshape(-1, len(names)).T, strict=True):
                if name not in columns and (len(columns) < MOST_COLUMNS or not name.startswith("phase/")):
                    columns[name] = np.full(len(kept), np.nan)
                if name.startswith(LEARNING):
                    columns[name][places[wanted]] = np.where(np.isfinite(logged), logged, np.inf)[wanted]
                elif name in columns:
                    is_sound = (abs(logged) < LARGEST) & ((logged >= 0) | name.startswith(SIGNED))
                    columns[name][places[wanted]] = np.where(is_sound, logged, np.nan)[wanted]
        return {name: column for name, column in columns.items() if not np.isnan(column).all()}


def _named(columns: dict[str, Column], prefix: str) -> dict[str, Column]:
    return {name.removeprefix(prefix): column for name, column in columns.items() if name.startswith(prefix)}


def add_timers(steps: Steps, timers: dict[str, Column]) -> None:
    """Add timers to the table as phases or pauses, without those that would count some time twice."""
    timers = {name: column for name, column in timers.items() if phases.WHOLE_OF.get(name) not in timers}
    for name, column in timers.items():
        if pause := phases.PAUSES.get(name):
            steps.pauses[pause] = np.nan_to_num(column) + steps.pauses.get(pause, 0)
        elif phases.INSIDE.get(name) not in timers:
            steps.phases[name] = column


def _complete(steps: Steps, *, has_seconds: bool) -> None:
    """Work out what was not logged from what was."""
    again, speed = steps.figures.pop("step_again", None), steps.figures.pop("tokens_per_gpu_second", None)
    training = next((steps.phases[name] for name in phases.TRAINING if name in steps.phases), None)
    if (fixed := steps.figures.pop("fixed_step", None)) is not None:
        steps.seconds, steps.fixed_work = fixed, True
    elif not has_seconds and again is not None:
        steps.seconds = again
    elif not has_seconds and steps.phases:
        whole = total(list(steps.phases.values()), steps.seconds)
        steps.seconds = whole if training is None else np.where(np.isfinite(training), whole, np.nan)
        steps.notes.append("No step time was logged, so it is the sum of the timers.")
    if steps.phases.keys() & phases.POLICY_UPDATE and not steps.phases.keys() & phases.ROLLOUT:
        steps.timers_cover_step = False  # these trainers always time the rollout, so some timers were left out
    steps.seconds[steps.seconds < 1e-9] = np.nan
    if speed is not None and "tokens" in steps.figures:
        gpus = median(steps.figures["tokens"] / np.where(speed > 1e-9, speed * steps.seconds, np.nan))
        steps.gpus = round(gpus) if 0.9 < gpus < 1e6 and abs(gpus - round(gpus)) < 0.05 else None
