"""Run one pass several ways from the same weights, and compare what each gives. Nothing of it is kept.

A training pass is compared by its reduced gradients, and a forward-only pass by its log-probs. Neither is copied: each
rank adds its part into a sketch, and the ranks add up the sketches' lengths.
"""

import contextlib
import importlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from rlpatch.batching import state
from rlpatch.batching.examination import REPACKING, logits_ops, paused
from rlpatch.batching.interfaces import BatchAdapter, Model, Schedule
from rlpatch.core import Call
from rlpatch.core.messages import muted
from rlpatch.core.votes import Max, Min, Sum
from rlpatch.patches.verify.judging import Difference, Products
from rlpatch.telemetry import device, process_group

SUSPECTS = ("prefix", "skip", "logits", "overlap", "balance", "pack")
MARGIN = 1.1
MOST_LOGITS_BYTES = 20  # for each logit, in the trainers' own log-probs and entropy


@dataclass(frozen=True)
class Trial:
    """What one run of the pass gave on this rank."""

    sketch: list[float]
    seconds: float
    results: list[Any]  # of a forward-only pass in stock


@dataclass
class Trials:
    """Runs one pass with chosen patches paused, and puts the model back as it was after each run."""

    call: Call[Schedule, Any]
    adapter: BatchAdapter
    model: Model
    training: bool

    def __post_init__(self) -> None:
        self._restore = self.model.save_state()
        self._held = device.counted().get("device_allocated", 0)

    def run(self, without: Collection[str] = (), perturbation: int = 0) -> Trial:
        """Run the pass without these patches. With all of `SUSPECTS` and no perturbation, that is stock."""
        schedule, batching = self.call.facts, state.current()
        # A perturbed run keeps the pipeline, which then only gives the first step its own log-probs as the old ones.
        is_stock = set(REPACKING) - {"autotune"} <= set(without) and not perturbation
        # `overlap` itself stays, since it also repairs the overlap that users turn on.
        off = {"timing", "autotune", *without, *([state.NAME] if is_stock else [])} - {"overlap"}
        reduction = self.model.with_reduction(overlapped="overlap" not in without)
        with self.call.collective(), paused(*off), self._leaving_no_trace():
            batching.is_trial, batching.memory.is_paused = True, bool(without)
            perturbed = self.model.perturbed(perturbation) if perturbation else contextlib.nullcontext()
            with reduction if self.training else contextlib.nullcontext(), perturbed, muted():
                results, seconds = timed(lambda: schedule.run(schedule.micro_batches, forward_step=self.step_on_a_copy))
            return Trial(self.sketch(results), seconds, [] if self.training or not is_stock else results)

    def step_on_a_copy(self, micro_batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's forward step. Its code may change a micro-batch, which a later run has yet to use."""
        return self.call.facts.forward_step(iter([self._to_device(next(micro_batches))]), *args, **kwargs)

    def _to_device(self, micro_batch: Any) -> Any:
        """Return a copy on the device. The rehearsal wraps this, since on a CPU stock's own move copies nothing."""
        return self.adapter.copy(micro_batch)

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        try:
            yield
        finally:
            state.current().is_trial = state.current().memory.is_paused = False
            self.take_back()

    def take_back(self) -> None:
        """Undo the pass that has just run."""
        self._restore()
        if self.training:
            self.model.discard_gradients()

    def sketch(self, results: list[Any]) -> list[float]:
        """Return the sketch of the pass that has just run."""
        sketch = importlib.import_module("rlpatch.ops.sketch").Sketch(process_group.rank())
        if self.training:
            parts = self.model.gradients(reduced=True)
        else:
            pairs = zip(results, self.call.facts.micro_batches, strict=False)
            parts = (sample for pair in pairs for sample in self.adapter.response_log_probs(*pair))
        for part in parts:
            sketch.add(part)
        return list(sketch.sums.tolist())

    def difference(self, stock: list[float], other: list[float]) -> Difference | None:
        """Return how far the other is from stock over all ranks. None if stock's is zero, or not finite."""
        local = Products.of(stock, other)
        tally = self.call.agree({name: Sum(value) for name, value in local._asdict().items()}, patient=True)
        return Products(**tally).difference()

    def slowest(self, seconds: float) -> float:
        """Return the longest of the ranks' times."""
        return float(self.call.agree(patient=True, seconds=Max(seconds))["seconds"])

    def needed_to_fit(self) -> set[str] | None:
        """Return the patches that must stay on for stock's pass to fit, or None if it might not fit even so.

        It judges by the peak of the patched trial, which must have just run.
        """
        room, logits = float("inf"), 0
        if (cuda := device.allocator()) and (plan := state.current().last_plan):
            stock, ran = (max(map(max, layout.sizes)) for layout in (plan.stock, plan.main))
            memory, (free, _) = device.counted(), cuda.mem_get_info()
            peak = state.current().memory.latest_peak or max(memory["device_peak"] - self._held, 0)
            in_a_pass = peak * max(stock / max(ran, 1), 1)
            room = free + memory["device_reserved"] - self._held - MARGIN * in_a_pass
            if (ops := logits_ops()) and ops.taken:
                logits = MOST_LOGITS_BYTES * self.model.logits_width * stock // self.model.context_ranks
        tally = self.call.agree(patient=True, room=Min(room), room_for_logits=Min(room - logits))
        if tally["room"] < 0:
            return None
        return {"logits"} if tally["room_for_logits"] < 0 else set()


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    """Return the function's result, and how long the device took over it."""

    def now() -> float:
        if cuda := device.cuda_in_use():
            cuda.synchronize()
        return time.perf_counter()

    began = now()
    return run(), now() - began
