"""What the patches saved, from a run's record. docs/savings.md has the method."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlpatch.telemetry.run import Event, Process, Step, Usage

UNIT = "_us"  # counts are whole numbers
OWN, STOCK_TRAINING = "rlpatch", "stock_training"
MEASURED = (OWN, "verify")
OLD_LOG_PROBS = "rlpatch/skipped/old_log_prob_tokens"
EPOCHS = "rlpatch/epochs"
TRAINING_WORK, LOG_PROB_WORK = "training_work", "log_prob_work"  # the part of stock's time that grows with tokens
DEALT = {
    TRAINING_WORK: ("rlpatch/imbalance/before", "rlpatch/imbalance/after"),
    LOG_PROB_WORK: ("rlpatch/imbalance/log_probs_before", "rlpatch/imbalance/log_probs_after"),
}
# Counts of modelled work, by whether the pass trains. Each has a `_most` and a `_mean` over the DP ranks.
LOADS = {True: ("load_before", "load_after"), False: ("log_prob_load_before", "log_prob_load_after")}
FROM_DRIVER = (*DEALT[TRAINING_WORK], *DEALT[LOG_PROB_WORK], OLD_LOG_PROBS, EPOCHS)
AHEAD = "ahead"  # how long a rank would wait for the slowest, if the model of work were exact
PASSES = ("forward", "backward")
OPEN_STEPS = 8  # a rank's rows may arrive after its step has ended
VERIFIED = ("gap", "noise", "stock_s", "patched_s")


def count_name(name: str) -> str:
    return f"{name}{UNIT}" if name in (STOCK_TRAINING, AHEAD, *DEALT) else f"saved_{name}{UNIT}"


@dataclass
class _Entry:
    metrics: dict[str, float]
    sums: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))  # by role and figure
    busy: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by process, until the step is settled
    settled: float | None = None  # see `Ledger._unmodelled_wait`


class Ledger:
    """It keeps a few sums for each step, however many ranks there are. What rlpatch itself cost is negative."""

    def __init__(self, processes: Mapping[str, Process], steps: Iterable[Step] = ()) -> None:
        self._processes = processes
        self._entries: list[_Entry] = []
        for step in steps:
            self.open(step)

    def open(self, step: Step) -> None:
        self._entries.append(_Entry({name: step.metrics[name] for name in FROM_DRIVER if name in step.metrics}))
        for process, usage in step.usage.items():
            self.credit(-1, process, usage)
        for event in step.events:
            self.credit(-1, event.process, event)
        for old in self._entries[-OPEN_STEPS - 1 : -OPEN_STEPS]:
            old.settled = self._unmodelled_wait(old)
            old.busy.clear()

    def credit(self, step: int, process: str, item: Usage | Event) -> None:
        entry, known = self._entries[step], self._processes.get(process)
        sums = entry.sums
        if isinstance(item, Event):
            if item.name == "verify":
                sums["", "verify"] -= item.ended - item.began
        elif known and known.position:
            for name, amount in item.counts.items():
                if name.endswith(UNIT):
                    sums[known.role, name.removeprefix("saved_").removesuffix(UNIT)] += amount / 1e6
            for name in item.phases.keys() & PASSES:
                sums["", name] += item.phases[name]
            if entry.settled is None and (ahead := item.counts.get(count_name(AHEAD))) is not None:
                busy = sum(item.phases.get(name, 0) - item.wait.get(name, 0) for name in (*PASSES, "log_prob"))
                entry.busy[process] += busy + ahead / 1e6

    def seconds(self) -> dict[str, float]:
        """By patch, the largest first. Workers of different roles take turns, usually on the same GPUs."""
        ranks, saved = self._ranks(), defaultdict[str, float](float)
        for entry in self._entries:
            own = defaultdict[str, float](float)
            for (role, name), amount in entry.sums.items():
                own[name] += amount / (ranks[role] or 1)
            forward, backward, training, _ = (own.pop(name, 0) for name in (*PASSES, STOCK_TRAINING, AHEAD))
            own.setdefault(TRAINING_WORK, training)  # older records have only the whole time
            for name, metrics in DEALT.items():  # the driver dealt the rows before the ranks saw them
                work, (before, after) = own.pop(name, 0), map(entry.metrics.get, metrics)
                if work and before and after:
                    own["balance"] += work * (before / after - 1)
            if training and (saving := own.get("balance", 0)) > 0:
                own["balance"] = max(saving - self._unmodelled_wait(entry) * (1 + saving / training), 0)
            left_out, epochs = map(entry.metrics.get, (OLD_LOG_PROBS, EPOCHS))
            if training and left_out and forward > 0 <= backward:
                own["skip"] += left_out * training / (epochs or 1) * forward / (forward + backward)
            for name, amount in own.items():
                saved[name] += amount
        return dict(sorted(saved.items(), key=lambda pair: -pair[1]))

    def priced(self) -> dict[str, dict[str, Any]]:
        gpus = max(self._ranks().values(), default=0)
        return {
            name: {
                "seconds": each,
                "gpu_hours": each * gpus / 3600,
                "basis": "measured" if name in MEASURED else "estimated",
            }
            for name, each in self.seconds().items()
        }

    def _unmodelled_wait(self, entry: _Entry) -> float:
        """Ranks with equal work still differ in speed. That waiting is in the passes' time, and was not saved."""
        if entry.settled is not None:
            return entry.settled
        stages = defaultdict(list)
        for name, seconds in entry.busy.items():
            stages[self._processes[name].role, self._processes[name].position.get("pp")].append(seconds)
        return max((max(each) - fmean(each) for each in stages.values()), default=0)

    def _ranks(self) -> Counter[str]:
        return Counter(each.role for each in self._processes.values() if each.position)


def verdict_of(events: Iterable[Event]) -> dict[str, Any]:
    """The last difference that was found, or else the last comparison."""
    found = [each for each in events if each.name == "verify" and each.label != "log_probs"]
    shown = max(reversed(found), key=lambda each: each.label.startswith("differs"), default=None)
    verdict, *patches = (shown and shown.label.split()) or ["not_run"]
    return {"verdict": verdict, **{name: shown and shown.figures.get(name) for name in VERIFIED}, "patches": patches}
