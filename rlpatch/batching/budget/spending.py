"""Spend the device's free memory in one pass: on larger micro-batches, and on layers that are not recomputed.

Before the plan, the ranks vote on how large a micro-batch may be, and on what that would cost in recomputation. After
the plan they vote on how many layers each micro-batch keeps. Recomputing a layer repeats its collectives, so all ranks
of a pipeline stage must keep the same layers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlpatch.batching import state
from rlpatch.batching.budget.budget_kinds import TunedBudget
from rlpatch.batching.budget.device_memory import Account, Measurement
from rlpatch.batching.execution import Execution, Packed
from rlpatch.batching.interfaces import LayerKeeper, Model, PassContext, Pipeline
from rlpatch.batching.planner import Layout
from rlpatch.core.votes import AnyRank, EachMin, Min
from rlpatch.planning.budget import DEFAULT_TARGET, MARGIN
from rlpatch.planning.memory import SHARES_EVERY, SIZES, Forecast, Load
from rlpatch.telemetry import device


def account_of(context: PassContext, folder: str, pipeline: Pipeline, stage: int = 0) -> Account | None:
    """Return this pass's account, or None if its memory is not measured."""
    batching, model, setting = state.current(), context.model, context.budget_setting
    is_wanted = state.running_patch("autotune") or state.running_patch("recompute")
    if batching.memory.is_paused or not (is_wanted and (model or setting) and device.allocator()):
        return None
    # Without the `logits` patch a pass needs far more, and more again if it computes the entropy for the driver.
    is_lean = bool(state.active("logits"))
    adds_entropy = context.training and batching.old_log_probs.has_placeholders and not is_lean
    key = model.key if model else None, context.kind, context.training, context.loss_key, is_lean, adds_entropy
    forecast = Forecast(model.logits_bytes if model else 0, pipeline.chunks_held(stage) if context.training else 1)
    parameters = setting.parameters if setting else lambda: 0
    return batching.memory.account(key, context.kind, folder, parameters, forecast)


def room_of(account: Account | None) -> float:
    """Return the bytes that the coming pass may plan to allocate."""
    autotune = state.running_patch("autotune")
    return MARGIN * account.room(float(autotune.options["target"]) if autotune else DEFAULT_TARGET) if account else 0


def may_grow() -> bool:
    """Return whether micro-batches may be larger than stock's. A pass that `verify` judges must match its trials."""
    autotune = state.active("autotune")
    return bool(autotune and autotune.options["grow"] and not state.current().is_verified)


@dataclass
class Spending:
    """This rank's part in spending the free memory in one pass on Megatron."""

    context: PassContext
    model: Model
    pipeline: Pipeline
    stage: int
    account: Account | None

    def __post_init__(self) -> None:
        self._room = room_of(self.account)
        self._keeper: LayerKeeper | None = None
        self._loads: list[Load] = []
        self._expected: float | None = None
        chunks_held = self.account.forecast.layers_held if self.account else 1
        self._held = -(-chunks_held // self.pipeline.chunks)  # micro-batches
        self._has_peers = self.model.exchanges_tokens

    def capacity_ballot(self, longest: int, *, is_tuned: bool) -> dict[str, Min]:
        """Return the largest micro-batch that fits on this rank, and the share of layers that each size could keep."""
        is_frozen = {"is_frozen": AnyRank(bool(self.account and self.account.is_frozen))}
        if not (self.account and self._room > 0 and is_tuned and may_grow()):
            return {"proven": Min(0), "kept_shares": EachMin(None), **is_frozen}
        width = max(longest, self.context.padding.least_width) if self.context.padding.rectangular else 0
        fullest = [
            Load(size, size, size * self._held, size * self._has_peers, size * width, with_logits=size)
            for size in SIZES
        ]
        proven, shares = self.account.forecast.capacity(fullest, self._room)
        return {
            "proven": Min(proven),
            "kept_shares": EachMin(shares[::SHARES_EVERY] if any(shares) else None),
            **is_frozen,
        }

    def layers_ballot(self, execution: Execution, may_keep: bool) -> dict[str, Min]:
        """Return how many layers each of this rank's micro-batches could keep, under the name of its stage."""
        (main, *others), counts = execution.packed, [0] * len(execution.packed[0])
        if self.account:
            forecast, self._loads = self.account.forecast, self._loads_of(execution, execution.plan.main, main)
            self._keeper = self.model.keeper(self._loads) if may_keep else None
            room = self._room if self._keeper and not state.current().is_trial else 0  # a trial only measures
            counts, expected = forecast.layers_to_keep(self._loads, self.pipeline.chunks, room)
            for layout, packed in zip(execution.plan.layouts[1:], others, strict=True):
                expected = max(expected, forecast.recomputing(self._loads_of(execution, layout, packed)).max())
            self._expected = expected if expected < float("inf") else None
        stages = range(self.pipeline.stages)
        return {f"kept_in_{stage}": EachMin(counts if stage == self.stage else None) for stage in stages}

    def keeper_by(self, agreed: Mapping[str, Any]) -> LayerKeeper | None:
        """Return what keeps the layers that this stage has agreed on, or None if none may be kept."""
        if self._keeper:
            self._keeper.keep(agreed[f"kept_in_{self.stage}"])
        return self._keeper

    def begin_measuring(self, execution: Execution, tuned: TunedBudget | None, budget: int) -> None:
        """Start measuring the pass's peak. `layers_ballot` must have been called."""
        if self.account:
            plan, rank = execution.plan, execution.rank
            stock_size = max(map(max, plan.stock.sizes))
            measurement = Measurement(self.account, self._loads, plan.main.sizes[rank], stock_size, tuned, budget)
            state.current().memory.begin(replace(measurement, expected=self._expected, keeper=self._keeper))

    def _loads_of(self, execution: Execution, layout: Layout, packed: Sequence[Packed]) -> list[Load]:
        loads = []
        for index, batch in enumerate(packed):
            infos = [execution.infos[number] for number in batch.numbers]
            size = layout.sizes[execution.rank][index] or batch.filler_tokens
            load = batch.sharing.load if batch.sharing else Load(size, size, with_logits=size)
            loads.append(
                load._replace(
                    largest_peer=max(sizes[index] for sizes in layout.sizes) * self._has_peers,
                    attention_area=size * size // max(len(infos), 1) * self.context.padding.rectangular,
                    image_patches=sum(info.num_image_patches for info in infos),
                )
            )
        return [
            load._replace(in_flight=sum(later.computed for later in loads[index : index + self._held]))
            for index, load in enumerate(loads)
        ]
