"""Measure each pass's peak, and tell how much of the device the next one may use.

`autotune` and `recompute` both spend from this one budget. Without a measurement it offers nothing.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rlpatch.batching.budget.budget_kinds import TunedBudget, save_lower_budget
from rlpatch.batching.budget.peak_window import PeakWindow
from rlpatch.batching.budget.saved_budgets import SavedBudget
from rlpatch.batching.interfaces import LayerKeeper
from rlpatch.core.errors import is_out_of_memory
from rlpatch.core.messages import tell
from rlpatch.planning.budget import PeakReading
from rlpatch.planning.memory import REMEMBERED, Forecast, Load
from rlpatch.telemetry import device, process_group, recorder

GIB = 1 << 30
WORTH_RETURNING = 0.02  # of the device


@dataclass
class Account:
    """What is known of the memory of one kind of pass on this rank."""

    kind: str
    forecast: Forecast
    mark: SavedBudget  # its files say that a job like this one ran out of memory
    is_frozen: bool  # there is such a file, so nothing is spent
    outside: deque[int] = field(default_factory=lambda: deque(maxlen=REMEMBERED))  # held outside torch's allocator
    fragmented: deque[int] = field(default_factory=lambda: deque(maxlen=REMEMBERED))  # reserved, and of no use

    def room(self, target: float) -> float:
        """Return the bytes that the coming pass may plan to allocate.

        What is allocated is read anew each time, so optimizer state counts from the moment that it exists.
        """
        memory = device.counted()
        self.outside.append(device.outside(memory["device_reserved"]))
        if self.is_frozen or not self.forecast.is_measured:
            return 0.0
        taken = memory["device_allocated"] + max(self.outside) + max(self.fragmented, default=0)
        return self.forecast.room(target * memory["device_total"] - taken)


@dataclass
class Measurement:
    """A pass whose peak is being measured."""

    account: Account
    loads: list[Load]  # of its micro-batches, without those of a forward-only schedule beside training
    sizes: list[int]  # the same micro-batches as the planner counted them
    stock_size: int  # the fullest of stock's
    tuned: TunedBudget | None
    budget: int
    expected: float | None = None  # bytes
    keeper: LayerKeeper | None = None
    began: float = field(default_factory=time.time)
    before: dict[str, int] = field(default_factory=device.counted)

    @property
    def spends(self) -> bool:
        """Return whether the pass may need more memory than stock's would."""
        return max(self.sizes) > self.stock_size or bool(self.keeper and any(self.keeper.counts))


@dataclass
class DeviceMemory:
    """The one memory budget of this process."""

    window: PeakWindow = field(default_factory=PeakWindow)
    accounts: dict[Hashable, Account] = field(default_factory=dict)
    is_paused: bool = False  # `verify` is running a pass without some patches, whose peak says nothing
    latest_peak: int | None = None  # of the latest pass, beyond what was allocated as it began
    _latest: Measurement | None = None
    _is_measuring: bool = False

    def account(
        self, key: Hashable, kind: str, folder: str, parameters: Callable[[], int], forecast: Forecast
    ) -> Account:
        """Return the account with this key. A new one starts with `forecast`, and with what an earlier job saved."""
        if key not in self.accounts:
            job: dict[str, int | str] = {"kind": "spending", "ranks": process_group.size(), "parameters": parameters()}
            job["device_gib"] = round(device.counted()["device_total"] / GIB)
            mark = SavedBudget(Path(folder, "autotune"), job)
            if (saved := mark.load()) and not any(account.is_frozen for account in self.accounts.values()):
                tell(f"an earlier job ran out of memory, so no free memory is spent; delete {saved[1]} to forget that")
            self.accounts[key] = Account(kind, forecast, mark, is_frozen=bool(saved))
        return self.accounts[key]

    def begin(self, measurement: Measurement) -> None:
        """Start measuring, just before the micro-batches run."""
        self.window.open(device.allocator())
        self._latest, self._is_measuring = measurement, True

    def finish(self, *, is_trial: bool = False) -> None:
        """Learn from the pass that has just run, if it was being measured, and add it to the run record."""
        measured = self._latest if self._is_measuring else None
        self._is_measuring = False
        if measured is None:
            return
        cuda, account, base = device.allocator(), measured.account, measured.before["device_allocated"]
        highest, reserved = self.window.peak(cuda), self.window.peak(cuda, "reserved_bytes")
        peak = self.latest_peak = highest - base
        if peak <= 0:
            return
        account.fragmented.append(max(reserved - max(highest, measured.before["device_reserved"]), 0))
        keeper, forecast = measured.keeper, account.forecast
        forecast.add_pass(measured.loads, peak, keeper.kept if keeper else {}, measured.expected)
        for index, layer_bytes in keeper.layer_bytes().items() if keeper else ():
            forecast.add_layers(measured.loads[index], layer_bytes)
        if is_trial:
            return
        tokens, recomputing = max(measured.sizes), peak
        if keeper and keeper.kept:
            recomputing = min(peak, int(forecast.recomputing(measured.loads).max()))
        if measured.tuned:
            measured.tuned.readings.append(PeakReading(tokens, recomputing))
        absent = device.unmapped(device.counted()["device_reserved"])
        figures = {"peak": highest - absent, "base": base - absent, "micro_batches": len(measured.sizes)}
        figures |= {"largest": measured.sizes.index(tokens), "tokens": tokens}
        if measured.spends:
            figures["spent"] = peak - recomputing * min(measured.stock_size, tokens) // max(tokens, 1)
            # torch would keep it cached, where an engine or a model in another process cannot get at it.
            if reserved - measured.before["device_reserved"] > WORTH_RETURNING * measured.before["device_total"]:
                cuda.empty_cache()
        recorder.current().event("pass", account.kind, measured.began, figures)

    @contextlib.contextmanager
    def watching_pass(self) -> Iterator[None]:
        """Finish the measurement as the trainer's pass ends, or save what a restart needs if memory runs out."""
        try:
            yield
            self.finish()
        except Exception as error:
            if self._latest and is_out_of_memory(error):
                _save_for_restart(self._latest)
            raise
        finally:
            self._latest, self._is_measuring = None, False


def _save_for_restart(measured: Measurement) -> None:
    """Keep a restart within the user's settings, or below them if this pass was within them already."""
    account, largest = measured.account, max(measured.sizes)
    try:
        saved = f"That is saved in {account.mark.save(process_group.rank(), largest)}"
    except OSError as error:
        saved = f"That could not be saved ({error}), so set RLPATCH_RECOMPUTE=0 and RLPATCH_AUTOTUNE_GROW=0"
    if measured.spends:
        what = f"rank {process_group.rank()} ran out of memory in a {account.kind} pass that spent free memory"
        tell(f"warning: {what}. A restart will keep to your own settings. {saved}.")
    elif measured.tuned:
        save_lower_budget(measured.tuned, account.kind, measured.budget, largest)
