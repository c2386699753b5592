"""Move the token budget of one kind of pass, and tell the user about it."""

import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from rlpatch.batching.budget.saved_budgets import SavedBudget
from rlpatch.batching.interfaces import BudgetSetting
from rlpatch.core import Decision
from rlpatch.core.messages import tell, warn_once_for_job
from rlpatch.planning.budget import UNLIMITED, Limits, PeakReading, Tuner
from rlpatch.planning.memory import REMEMBERED
from rlpatch.telemetry import process_group, recorder


@dataclass
class TunedBudget:
    """What `autotune` knows about one kind of pass with one configured budget."""

    setting: BudgetSetting
    tuner: Tuner
    saved: SavedBudget
    hands_off: Decision | None = None  # why its latest pass was only measured
    readings: deque[PeakReading] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    # How far each pass's fullest micro-batch went beyond its budget, as padding does without `pack`.
    overshoots: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    ceiling: int = UNLIMITED  # what an earlier job saved
    least_outside: float = math.inf  # the least of the device that was ever held outside torch's allocator
    relieved: bool = False  # that has fallen, on some rank, since the budget last moved

    @property
    def budget(self) -> int:
        """Return the budget in force: the tuned one, or the configured one if it may not be changed."""
        return self.tuner.configured if self.hands_off else self.tuner.budget

    def override(self, tokens: int) -> str:
        """Return the command-line override that sets this budget to `tokens`."""
        return f"{self.setting.switch} {self.setting.key}={-(-tokens // self.setting.ranks_per_sequence)}".lstrip()


def choose(kind: TunedBudget, agreed: Limits, least: int) -> int:
    """Move the budget by what all ranks have measured, and return the tokens that the coming pass may use."""
    old, name = kind.tuner.budget, kind.setting.kind
    if kind.relieved:
        kind.relieved = False
        kind.tuner.start_over()
    tokens = kind.tuner.next_pass(agreed, least)
    new = kind.tuner.budget
    if kind.hands_off:
        if new != old:
            text = f"autotune would set {kind.override(new)}, but leaves it: {kind.hands_off.reason}"
            warn_once_for_job(f"autotune {name}", text)
        return kind.tuner.configured
    if new != old and process_group.rank() == 0:
        before = "none" if old == UNLIMITED else f"{old:,}"
        tell(f"autotune: the {name} budget goes from {before} to {new:,} tokens ({kind.override(new)})")
        recorder.current().event("budget", name, time.time(), {"old": old, "new": new})
    if kind.tuner.tokens < min(new, kind.tuner.least):
        text = f"one sequence of {new:,} tokens may pass autotune.target in a {name} pass, and cannot be split"
        warn_once_for_job(f"autotune floor {name}", text)
    return tokens


def save_lower_budget(kind: TunedBudget, name: str, budget: int, largest: int) -> None:
    """After running out of memory, save half the budget for a restart, and say so.

    The pass cannot be retried, since the other ranks are already waiting in its collectives.
    """
    lower = kind.tuner.at_most(min(largest, budget) // 2)
    what = f"warning: autotune: rank {process_group.rank()} ran out of memory in a {name} pass"
    what += f", with up to {largest:,} tokens in a micro-batch"
    if lower >= min(largest, budget):
        tell(f"{what}. No budget can be lower than {lower:,}: shorten the sequences, or split the model further.")
    elif kind.hands_off:
        tell(f"{what}. Restart with {kind.override(lower)}. It is not set for you, because {kind.hands_off.reason}.")
    else:
        try:
            file = kind.saved.save(process_group.rank(), lower)
            tell(f"{what}. A restart will use at most {kind.override(lower)}, which is saved in {file}.")
        except OSError as error:
            tell(f"{what}. Restart with {kind.override(lower)}, which could not be saved ({error}).")


def overrides(budgets: Iterable[TunedBudget]) -> str:
    """Return the overrides that keep the tuned budgets. Kinds of pass that share a setting get their lowest."""
    kinds = sorted(budgets, key=lambda kind: kind.budget)
    lowest = {kind.setting.key: kind for kind in reversed(kinds)}
    changed = (kind for kind in lowest.values() if kind.budget != kind.tuner.configured)
    return " ".join(sorted(kind.override(kind.budget) for kind in changed))
