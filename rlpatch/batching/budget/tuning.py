"""Choose a pass's token budget before it runs, from the peaks of earlier passes."""

import multiprocessing.util
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlpatch.batching.budget.budget_kinds import TunedBudget, choose, overrides
from rlpatch.batching.budget.device_memory import GIB
from rlpatch.batching.budget.saved_budgets import SavedBudget
from rlpatch.batching.interfaces import BudgetSetting
from rlpatch.core import Decision
from rlpatch.core.messages import tell, warn_once
from rlpatch.core.votes import AnyRank, Max, Min
from rlpatch.planning.budget import Limits, Tuner, limits
from rlpatch.telemetry import device, process_group

KEEP = "to keep its budgets, add "
RELIEF = 0.02  # of the device


def _ballot(local: Limits, least: int, *, relieved: bool) -> dict[str, Min]:
    minima = {name: Min(tokens) for name, tokens in local._asdict().items()}
    return minima | {"least_budget": Max(least), "relieved": AnyRank(relieved)}


NO_LIMITS = _ballot(Limits(), 0, relieved=False)  # from a rank on which `autotune` is off


@dataclass
class Tuning:
    """The state of `autotune` in one process: its options, and a budget for each kind of pass."""

    target: float = 1.0
    folder: str = "."
    kinds: dict[tuple[str, int], TunedBudget] = field(default_factory=dict)

    def kind_of(self, setting: BudgetSetting, configured: int) -> TunedBudget:
        """Return what is known of this kind of pass, with any ceiling that an earlier job has saved."""
        if (setting.kind, configured) in self.kinds:
            return self.kinds[setting.kind, configured]
        job: dict[str, int | str] = {"kind": setting.kind, "configured": configured, "ranks": process_group.size()}
        job |= {"parameters": setting.parameters(), "device_gib": round(device.counted()["device_total"] / GIB)}
        tuner, saved = Tuner(configured, configured), SavedBudget(Path(self.folder, "autotune"), job)
        kind = self.kinds[setting.kind, configured] = TunedBudget(setting, tuner, saved)
        if len(self.kinds) == 1 and process_group.rank() == 0:
            multiprocessing.util.Finalize(
                None, lambda: say_what_to_keep(overrides(self.kinds.values())), exitpriority=1
            )
        # What was too much for a log-prob pass is too much for training.
        for name in ("train", "log_prob") if setting.kind == "train" else (setting.kind,):
            if ceiling := replace(saved, job=job | {"kind": name}).load():
                kind.ceiling = min(kind.ceiling, ceiling[0])
                tell(f"autotune: an earlier job ran out of memory in a {name} pass; delete {ceiling[1]} to forget that")
        return kind

    def ballot(self, kind: TunedBudget, least: int) -> dict[str, Min]:
        """Return this rank's limits for a vote. `least` is the lowest budget that works for its samples."""
        local, relieved = self._limits(kind)
        return _ballot(local, least, relieved=relieved)

    def settle(self, kind: TunedBudget, agreed: Mapping[str, Any], hands_off: Decision | None) -> int:
        """Return the pass's budget, which is the same on every rank. With `hands_off` it is the configured one."""
        kind.relieved |= agreed["relieved"]
        kind.hands_off = hands_off
        return choose(kind, Limits(*(agreed[name] for name in Limits._fields)), agreed["least_budget"])

    def _limits(self, kind: TunedBudget) -> tuple[Limits, bool]:
        """Return this rank's limits, and whether its device has lastingly gained free memory.

        What others hold may be gone in a moment, as a rollout engine's memory is. So only the least that they ever
        held lowers the budget, and the rest limits this pass alone.
        """
        memory = device.counted()
        total, outside = memory["device_total"], device.outside(memory["device_reserved"])
        relieved = outside < kind.least_outside - RELIEF * total
        kind.least_outside = min(kind.least_outside, outside)
        available, overshoot = self.target * total - memory["device_allocated"], max([1.0, *kind.overshoots])
        now, lasting = (
            limits(kind.readings, available - held).divided(overshoot) for held in (outside, kind.least_outside)
        )
        if now.measured < min(lasting.measured, kind.budget) and outside > kind.least_outside + RELIEF * total:
            text = f"others hold {(outside - kind.least_outside) / GIB:.1f} GiB more of the device than they did"
            warn_once("autotune crowded", f"autotune: {text}, so passes get fewer tokens for as long as that lasts")
        return now._replace(measured=min(lasting.measured, kind.ceiling)), relieved


def say_what_to_keep(*settings: str) -> None:
    """Print the overrides that would give a new job the tuned budgets."""
    if changed := sorted({override for text in settings for override in text.split()}):
        tell(f"autotune: {KEEP}{' '.join(changed)}")
