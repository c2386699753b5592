"""The table of steps that every reader fills and every detector reads. NaN means that a figure was not logged."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpatch.core.outcome import Outcome
from rlpatch.telemetry.hangs.hang import Hang
from rlpatch.telemetry.run import Event, Process
from rlpatch.tools.diagnose.crash import Crash, Error

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]
MOST_WARM_UP = 5  # steps


def median(values: Column) -> float:
    """Return the median of the finite values, or NaN if there are none."""
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else np.nan


def total(columns: list[Column], like: Column) -> Column:
    """Return the sum of the columns, with NaN as 0. `like` gives the shape, since there may be none."""
    return sum((np.nan_to_num(column) for column in columns), np.zeros_like(like))


def across_ranks(matrix: Column) -> Column:
    """Return each step's mean over the ranks that reported."""
    count = np.isfinite(matrix).sum(axis=1)
    return np.where(count, np.nansum(matrix, axis=1, dtype=float) / np.maximum(count, 1), np.nan)


@dataclass
class Ranks:
    """Matrices with a row for each step and a column for each rank."""

    processes: list[Process]
    working: dict[str, Column]  # by phase, without the waiting
    figures: dict[str, Column] = field(default_factory=dict)  # wait, tokens, gc, planned, and each kind of memory
    fullest: list[Event | None] = field(default_factory=list)  # each step's pass with the highest peak
    rank_of: dict[str, int] = field(default_factory=dict)  # by the process id that an event carries

    def work(self, phases: tuple[str, ...] | None = None) -> Column:
        """Return each rank's working time in these phases, or in all phases if the ranks timed none of these."""
        chosen = [self.working[name] for name in phases or () if name in self.working] or list(self.working.values())
        work = total(chosen, chosen[0])
        return np.where(work > 0, work, np.nan)


@dataclass(frozen=True)
class Setback:
    """A restart that looked for the newest checkpoint, and went on from before one that the job had saved."""

    reached: int  # the last step before the restart
    resumed: int  # the step that it loaded, or 0 if it found none
    unused_saves: list[int]  # the steps between those two that saved a checkpoint
    lost_s: float  # in the steps between those two
    logged_s: float  # in every step of the log, whether or not it was run again


@dataclass
class Steps:
    """A run as a table, with a row for each logged step, and what else its log says about the job."""

    format: str
    number: Indices  # the trainer's own, rising
    age: Indices  # steps since the job last started
    seconds: Column  # as logged
    phases: dict[str, Column] = field(default_factory=dict)  # none lies inside another
    pauses: dict[str, Column] = field(default_factory=dict)  # validation and checkpoint
    figures: dict[str, Column] = field(default_factory=dict)  # tokens, lengths, and `announced` pauses of unknown size
    memory: dict[str, Column] = field(default_factory=dict)  # bytes
    limits: dict[str, float] = field(default_factory=dict)  # bytes on a `host` and on a `device`, if the user says
    ranks: Ranks | None = None
    patches: dict[str, Outcome] = field(default_factory=dict)
    source: str = ""
    gpus: int | None = None
    unused_lines: int = 0
    restarts: int = 0
    fixed_work: bool = False  # a step's size is set by the config, so no token count is needed
    timers_cover_step: bool = True  # they are meant to, unlike a user's own timers or a choice of columns
    leak_warning: bool = False  # torch warned of a collective without an autograd kernel
    notes: list[str] = field(default_factory=list)
    learning: dict[str, Column] = field(default_factory=dict)  # infinite where NaN or infinity was logged
    gains: dict[str, Any] = field(default_factory=dict)  # a record's `verify` and `saved`, as `status` gives them
    signed: dict[str, Column] = field(default_factory=dict)  # the extremes of scores and advantages
    settings: dict[str, str] = field(default_factory=dict)  # a few, by the last part of their keys
    crash: Crash | None = None
    last_error: Error | None = None  # that the job may have survived
    interruptions: list[Crash] = field(default_factory=list)  # starts that Slurm or the user ended, before the last
    setbacks: list[Setback] = field(default_factory=list)
    hangs: list[Hang] = field(default_factory=list)  # that the job itself named
    last_generation: dict[str, list[Event]] = field(default_factory=dict)  # by replica, in a record's last step
    may_skip: bool = False  # the log says that `skip` or `prefix` is on

    def setting(self, name: str) -> float | None:
        """Return a setting as a number, with False and True as 0 and 1, or None if the log does not give it."""
        text = self.settings.get(name, "").lower()
        with contextlib.suppress(ValueError):
            value = float({"true": "1", "false": "0"}.get(text, text))
            return value if 0 <= value < 1e9 else None
        return None

    def figure(self, name: str) -> Column:
        """Return the column of a figure of any sort, which is all NaN if it was not logged."""
        logged = (columns[name] for columns in (self.figures, self.signed, self.learning) if name in columns)
        return next(logged, np.full(len(self), np.nan))

    def __len__(self) -> int:
        return len(self.number)

    @cached_property
    def timed(self) -> int:
        """Return how many steps have a step time or a phase's time."""
        return int((np.isfinite(self.seconds) | (self.in_phases > 0)).sum())

    @property
    def is_async(self) -> bool:
        """Return whether verl's rollout runs on GPUs of its own, while the trainer trains."""
        return "is_async" in self.figures or self.settings.get("trainer_mode") == "separate_async"

    @cached_property
    def has_kl_loss(self) -> bool:
        """Return whether the loss has a KL term. SkyRL on Megatron logs one of 0 where there is none."""
        return bool(self.setting("use_kl_loss") or np.any(self.figure("kl_loss") > 0))

    @cached_property
    def has_regularizer(self) -> bool:
        """Return whether a KL loss or an entropy bonus gives every sample a gradient."""
        return self.has_kl_loss or bool(self.setting("entropy_coeff"))

    @cached_property
    def has_kl_reward(self) -> bool:
        """Return whether a KL penalty is taken from the rewards, so that equal scores get unequal advantages."""
        is_logged = "kl_in_reward" in self.signed or "apply_reward_kl_penalty" in self.phases
        penalty = abs(self.figure("reward") - self.figure("reward_after_kl"))
        return bool(self.setting("use_kl_in_reward") or is_logged or median(penalty) > 1e-6)

    @cached_property
    def in_phases(self) -> Column:
        """Return the sum of each step's phases."""
        return total(list(self.phases.values()), self.seconds)

    @cached_property
    def stride(self) -> int:
        """Return how many steps a row stands for, which is above 1 if the trainer logs only every few steps."""
        return int(np.median(np.diff(self.number))) if len(self) > 1 else 1

    @cached_property
    def busy(self) -> Column:
        """Return each step's time without validation and checkpoints.

        Releases differ in which of those the step time includes, so this subtracts the pauses that best explain the
        time outside the phases.
        """
        pauses = [np.nan_to_num(column) for column in self.pauses.values()]
        slack = self.seconds - self.in_phases
        usual = median(slack[total(pauses, slack) == 0])
        slack -= 0 if np.isnan(usual) else usual
        inside = np.zeros_like(slack)
        for chosen in (*itertools.combinations(pauses, 1), pauses):
            paused = total(list(chosen), slack)
            inside = np.where((abs(slack - paused) < abs(slack - inside)) & (paused < self.seconds), paused, inside)
        announced = np.isfinite(self.figures.get("announced", np.full(len(self), np.nan)))
        return np.where(announced & (announced.sum() <= len(self) / 2), np.nan, self.seconds - inside)

    @cached_property
    def steady(self) -> Mask:
        """Return a mask of the timed steps after warm-up, which is each start's first step and slow ones after it."""
        warming = self.age == 0
        for start in np.flatnonzero(warming)[:1000]:
            settled = median(self.busy[start + 1 : start + 3 * MOST_WARM_UP])
            for row in range(start + 1, min(start + MOST_WARM_UP, len(self))):
                if not self.busy[row] > 1.25 * settled:
                    break
                warming[row] = True
        return np.asarray(np.isfinite(self.busy) & ~warming)

    def before(self, crash: Crash) -> Mask:
        """Return a mask of the steps up to the last one that was logged before this crash."""
        return self.number <= (crash.after_step or np.inf)

    @cached_property
    def typical_s(self) -> float:
        """Return the median time of a steady step, without validation and checkpoints."""
        return median(self.busy[self.steady])

    @cached_property
    def whole(self) -> Column:
        """Return each step's time with validation and checkpoints."""
        return np.fmax(self.busy + total(list(self.pauses.values()), self.seconds), self.seconds)

    @cached_property
    def run_s(self) -> float:
        """Return the time of the whole run."""
        return float(np.nansum(self.whole)) * self.stride

    @cached_property
    def breakdown(self) -> dict[str, float]:
        """Return each phase's and pause's share of the whole run, the largest first."""
        is_timed, columns = np.isfinite(self.whole), self.phases | self.pauses
        parts = {name: float(np.nansum(column[is_timed])) for name, column in columns.items()}
        rest = "other" if parts else "step"
        parts[rest] = parts.get(rest, 0) + max(float(np.nansum(self.whole)) - sum(parts.values()), 0)
        whole = sum(parts.values())
        return {name: parts[name] / whole for name in sorted(parts, key=lambda name: -parts[name]) if parts[name]}

    @cached_property
    def load(self) -> Column | None:
        """Return each step's tokens, or else the best logged figure that is proportional to them."""
        figures = self.figures
        lengths = figures.get("response_length")
        if lengths is not None and "prompt_length" in figures:
            lengths = lengths + figures["prompt_length"]
        sequences = figures.get("sequences")
        product = None if lengths is None or sequences is None else lengths * sequences
        for column in (figures.get("tokens"), product, lengths, sequences):
            if column is not None and (column > 0).sum() > len(self) / 2:
                return np.where(column > 0, column, np.nan)
        return None

    @cached_property
    def finest_phases(self) -> dict[str, Column]:
        """Return the phases that the ranks timed, as means over the ranks, then the driver's other phases."""
        working = self.ranks.working if self.ranks else {}
        of_ranks = {name: across_ranks(matrix) for name, matrix in working.items()}
        return of_ranks | {name: column for name, column in self.phases.items() if name not in of_ranks}

    @cached_property
    def generation(self) -> dict[str, float]:
        """Return the rollout engine's figures as means over the steps, or nothing if the run has none."""
        columns = {name: column for name, column in self.figures.items() if name.startswith("generation/")}
        known = {name: column[np.isfinite(column)] for name, column in columns.items()}
        return {name.removeprefix("generation/"): float(values.mean()) for name, values in known.items() if len(values)}

    def first_of(self, names: tuple[str, ...]) -> str | None:
        """Return the first of these phases that the run timed."""
        return next((name for name in names if name in self.finest_phases), None)

    def patched(self, patch: str) -> bool:
        """Return whether this patch was applied in the run, or was not needed."""
        outcome = self.patches.get(patch)
        return outcome is not None and outcome.state.value in ("applied", "not_needed")
