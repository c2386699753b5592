"""Work out what the patches saved, from a run's record.

On Megatron each rank estimates its own savings in each pass (`batching.accounting`), and reports them as counts. Two
savings come from the driver's metrics instead: balancing before dispatch, and the old log-probs that were not computed.
docs/savings.md explains the result.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlpatch.telemetry.run import Event, Process, Step, Usage

UNIT = "_us"  # counts are whole numbers, so times travel in microseconds
OWN = "rlpatch"  # the cost of planning and of exchanging samples
STOCK_TRAINING = "stock_training"  # the estimated time of a training pass without the patches
MEASURED = (OWN, "verify")
OLD_LOG_PROBS = "rlpatch/skipped/old_log_prob_tokens"
EPOCHS = "rlpatch/epochs"  # format 1 allows it, and stored records have it
TRAINING_WORK, LOG_PROB_WORK = "training_work", "log_prob_work"  # the part of stock's time that grows with tokens
# The driver's metrics for each kind of work: the slowest rank over the mean, before and after balancing.
IMBALANCE = {
    TRAINING_WORK: ("rlpatch/imbalance/before", "rlpatch/imbalance/after"),
    LOG_PROB_WORK: ("rlpatch/imbalance/log_probs_before", "rlpatch/imbalance/log_probs_after"),
}
# Counts of modelled work, by whether the pass trains. Each has a `_most` and a `_mean` over the DP ranks.
LOADS = {True: ("load_before", "load_after"), False: ("log_prob_load_before", "log_prob_load_after")}
FROM_DRIVER = (*IMBALANCE[TRAINING_WORK], *IMBALANCE[LOG_PROB_WORK], OLD_LOG_PROBS, EPOCHS)
AHEAD = "ahead"  # how long a rank would wait for the slowest, if the model of work were exact
PASSES = ("forward", "backward")
OPEN_STEPS = 8  # a rank's entries may arrive after its step has ended
VERIFIED = ("gap", "noise", "stock_s", "patched_s")


def count_name(name: str) -> str:
    """Return the name of the count that carries a patch's saving, or one of the times that savings come from."""
    return f"{name}{UNIT}" if name in (STOCK_TRAINING, AHEAD, *IMBALANCE) else f"saved_{name}{UNIT}"


@dataclass
class _StepSums:
    """What one step's savings are computed from."""

    metrics: dict[str, float]
    sums: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))  # by role and figure
    busy: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by process, until the step is settled
    settled: float | None = None  # see `Ledger._unmodelled_wait`


class Ledger:
    """Adds up each patch's savings over steps. Costs, which are planning and `verify`, are negative.

    It keeps a few sums for each step, however many ranks there are.
    """

    def __init__(self, processes: Mapping[str, Process], steps: Iterable[Step] = ()) -> None:
        self._processes = processes
        self._steps: list[_StepSums] = []
        for step in steps:
            self.open(step)

    def open(self, step: Step) -> None:
        """Add a step that has ended, with the usage and events that it holds so far."""
        self._steps.append(_StepSums({name: step.metrics[name] for name in FROM_DRIVER if name in step.metrics}))
        for process, usage in step.usage.items():
            self.credit(-1, process, usage)
        for event in step.events:
            self.credit(-1, event.process, event)
        for old in self._steps[-OPEN_STEPS - 1 : -OPEN_STEPS]:
            old.settled = self._unmodelled_wait(old)
            old.busy.clear()

    def credit(self, step: int, process: str, item: Usage | Event) -> None:
        """Add a process's usage or event to the step at that index, as when it arrives late."""
        step_sums, described = self._steps[step], self._processes.get(process)
        sums = step_sums.sums
        if isinstance(item, Event):
            if item.name == "verify":
                sums["", "verify"] -= item.ended - item.began
        elif described and described.position:
            for name, amount in item.counts.items():
                if name.endswith(UNIT):
                    sums[described.role, name.removeprefix("saved_").removesuffix(UNIT)] += amount / 1e6
            for name in item.phases.keys() & PASSES:
                sums["", name] += item.phases[name]
            if step_sums.settled is None and (ahead := item.counts.get(count_name(AHEAD))) is not None:
                busy = sum(item.phases.get(name, 0) - item.wait.get(name, 0) for name in (*PASSES, "log_prob"))
                step_sums.busy[process] += busy + ahead / 1e6

    def seconds(self) -> dict[str, float]:
        """Return the seconds that each patch saved over all steps, the largest first."""
        ranks, saved = self._ranks(), defaultdict[str, float](float)
        for step_sums in self._steps:
            for name, amount in self._saved_in(step_sums, ranks).items():
                saved[name] += amount
        return dict(sorted(saved.items(), key=lambda pair: -pair[1]))

    def _saved_in(self, step_sums: _StepSums, ranks: Counter[str]) -> dict[str, float]:
        """Return the seconds that each patch saved in one step."""
        # Workers of different roles take turns, usually on the same GPUs, so the means over their ranks add up.
        saved = defaultdict[str, float](float)
        for (role, name), amount in step_sums.sums.items():
            saved[name] += amount / (ranks[role] or 1)
        forward, backward, training, _ = (saved.pop(name, 0) for name in (*PASSES, STOCK_TRAINING, AHEAD))

        # Where the driver balanced the batch before dispatch, the ranks never saw stock's partition.
        saved.setdefault(TRAINING_WORK, training)  # a record may have only the time of the whole pass
        for name, metrics in IMBALANCE.items():
            work, (before, after) = saved.pop(name, 0), map(step_sums.metrics.get, metrics)
            if work and before and after:
                saved["balance"] += work * (before / after - 1)
        if training and (saving := saved.get("balance", 0)) > 0:
            saved["balance"] = max(saving - self._unmodelled_wait(step_sums) * (1 + saving / training), 0)

        # An old log-prob token that was left out is priced as a token of training's forward pass.
        left_out, epochs = map(step_sums.metrics.get, (OLD_LOG_PROBS, EPOCHS))
        if training and left_out and forward > 0 and backward >= 0:
            saved["skip"] += left_out * training / (epochs or 1) * forward / (forward + backward)
        return saved

    def priced(self) -> dict[str, dict[str, Any]]:
        """Return each patch's `seconds`, its `gpu_hours`, and whether their `basis` is measured or estimated."""
        gpus = max(self._ranks().values(), default=0)
        return {
            name: {
                "seconds": seconds,
                "gpu_hours": seconds * gpus / 3600,
                "basis": "measured" if name in MEASURED else "estimated",
            }
            for name, seconds in self.seconds().items()
        }

    def _unmodelled_wait(self, step_sums: _StepSums) -> float:
        """Return how long ranks waited for the slowest of their pipeline stage, beyond what their work explains.

        Ranks with equal work still differ in speed. That waiting remains after balancing, so it was not saved.
        """
        if step_sums.settled is not None:
            return step_sums.settled
        stages = defaultdict(list)
        for name, seconds in step_sums.busy.items():
            stages[self._processes[name].role, self._processes[name].position.get("pp")].append(seconds)
        return max((max(busy) - fmean(busy) for busy in stages.values()), default=0)

    def _ranks(self) -> Counter[str]:
        """Count the ranks of each role."""
        return Counter(process.role for process in self._processes.values() if process.position)


def verdict_of(events: Iterable[Event]) -> dict[str, Any]:
    """Return `verify`'s verdict and figures: those of the last difference, or else of the last comparison."""
    comparisons = [event for event in events if event.name == "verify" and event.label != "log_probs"]
    if not comparisons:
        return {"verdict": "not_run", **dict.fromkeys(VERIFIED), "patches": []}
    differences = [event for event in comparisons if event.label.startswith("differs")]
    shown = (differences or comparisons)[-1]
    verdict, *patches = shown.label.split() or ["not_run"]
    return {"verdict": verdict, **{name: shown.figures.get(name) for name in VERIFIED}, "patches": patches}
