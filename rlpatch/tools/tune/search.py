"""Choose the trials within a time budget, and say whether the best of them beats the user's own settings."""

import math
import time
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

from rlpatch.config.engine import Engine
from rlpatch.core.errors import RlpatchError
from rlpatch.tools.diagnose.distributions import student_quantile
from rlpatch.tools.tune import levers
from rlpatch.tools.tune.trials import Changes, Trial

WORTH_IT = 1.05  # a setting must seem this much faster to be kept
LEAST_GAIN, CONFIDENCE = 1.02, 0.975  # and the winner must be this much faster, with this confidence
SLOWEST, GRACE_S = 3, 60  # a trial is ended after this many times the first one's time, and these seconds
NO_MISMATCH = "the trainer logs no mismatch with the engine, so other kernels could not be checked"
Run = Callable[[Changes, float], Trial]  # takes the most seconds that the trial may take


class Search:
    """The trials of one job. Each lever is tried on top of the settings that have won so far."""

    def __init__(self, run: Run, budget_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._run, self._clock, self._deadline = run, clock, clock() + budget_s
        self._baseline = run({}, budget_s)
        if self._baseline.error:
            raise RlpatchError(f"the job failed with its own settings, so nothing was tuned: {self._baseline.error}")
        self._engine = Engine(**self._baseline.setup["engine"])
        self._trials = [self._baseline]
        self._leaders = [self._baseline]  # each seemed faster than the one before
        self._untried: dict[str, str] = {}  # the reason for each lever

    def result(self) -> dict[str, Any]:
        """Run the trials, and return what `rlpatch tune --json` prints."""
        setup = self._baseline.setup
        self._try_other_kernels("CUDA graphs", levers.graphs(self._engine))
        self._make_room()
        if "drafts" in setup:
            self._try_other_kernels("drafts", [setup["drafts"]])
        else:
            self._untried["drafts"] = setup["no_drafts"]
        own, winner = self._confirm()
        low, speedup = _speedup(own, winner) if winner is not own else (1.0, 1.0)
        step_s = self._baseline.whole_step_s
        saved_s = min(self._baseline.seconds, step_s) * (1 - 1 / speedup)
        return {
            "trials": [self._describe(trial) for trial in self._trials],
            "best": self._engine.overrides(winner[0].changes),
            "speedup": speedup,
            "speedup_at_least": low,
            "step_speedup": step_s / (step_s - saved_s),
            "generation": self._baseline.generation,
            "not_tried": self._untried,
        }

    @property
    def _best(self) -> Trial:
        return self._leaders[-1]

    def _try_other_kernels(self, lever: str, options: list[Changes]) -> None:
        if options and self._baseline.mismatch is None:
            self._untried[lever] = NO_MISMATCH
        else:
            self._try(lever, self._best, options)

    def _make_room(self) -> None:
        """Lift one limit after another. One that gains nothing stays lifted, since another may have bound next."""
        reached, used = self._best, set[str]()
        while True:
            proposed = levers.more_room(self._engine, reached.changes, reached.generation)
            lever = next((name for name, options in proposed.items() if options and name not in used), None)
            if lever is None:
                return
            used.add(lever)
            reached = self._try(lever.replace("_", " "), reached, proposed[lever]) or reached

    def _try(self, lever: str, base: Trial, options: list[Changes]) -> Trial | None:
        """Try the options on top of `base`, and return the first trial that is not rejected. It may be the best."""
        for option in options:
            # Time to confirm a gain comes before looking for another.
            if not self._has_time_for(1 if self._best is self._baseline else len(self._leaders) + 2):
                self._untried[lever] = "the time budget ran out"
                return None
            trial = self._add({**base.changes, **option})
            if not trial.rejection(self._baseline):
                if WORTH_IT * trial.seconds <= self._best.seconds:
                    self._leaders.append(trial)
                return trial
        return None

    def _confirm(self) -> tuple[list[Trial], list[Trial]]:
        """Return the runs of the user's settings, and those of the winner, which may be the same.

        Any leader may have been lucky, so each runs again if there is time. It must then beat the winner so far.
        """
        runs = [[leader] for leader in self._leaders]
        if len(runs) > 1 and self._has_time_for(len(runs)):
            for of_leader in reversed(runs):
                of_leader.append(self._add(of_leader[0].changes))
        own = winner = [trial for trial in runs[0] if not trial.rejection(self._baseline)]
        for of_leader in runs[1:]:
            if not any(trial.rejection(self._baseline) for trial in of_leader):
                lows = (_speedup(rival, of_leader)[0] for rival in (own, winner))
                winner = of_leader if min(lows) >= LEAST_GAIN else winner
        return own, winner

    def _has_time_for(self, trials: int) -> bool:
        return self._clock() + trials * self._baseline.wall_s <= self._deadline

    def _add(self, changes: Changes) -> Trial:
        timeout_s = min(SLOWEST * self._baseline.wall_s + GRACE_S, self._deadline - self._clock())
        self._trials.append(self._run(changes, timeout_s))
        return self._trials[-1]

    def _describe(self, trial: Trial) -> dict[str, Any]:
        mismatch = trial.mismatch
        return {
            "overrides": self._engine.overrides(trial.changes),
            "seconds": None if trial.error else trial.seconds,
            "mismatch": mismatch if mismatch is not None and math.isfinite(mismatch) else None,
            "decode_steps": trial.generation.get("decode_steps"),
            "rejected": trial.rejection(self._baseline),
        }


def _speedup(slower: list[Trial], faster: list[Trial]) -> tuple[float, float]:
    """Return a lower confidence bound on the speed-up, and its estimate, from steps that had the same prompts."""
    ratios = [
        math.log(before / second.step_seconds[step])
        for first, second in zip(slower, faster, strict=False)
        for step, before in first.step_seconds.items()
        if step in second.step_seconds
    ]
    if len(ratios) < 2:
        return 0.0, 1.0
    margin = student_quantile(CONFIDENCE, len(ratios) - 1) * stdev(ratios) / math.sqrt(len(ratios))
    return math.exp(fmean(ratios) - margin), math.exp(fmean(ratios))
