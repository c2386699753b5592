"""The first step of a pass: all ranks agree on what it allows, and on which flags are on."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlpatch.batching import probe, samples, state
from rlpatch.batching.constraints import Constraints, unknown_code
from rlpatch.batching.interfaces import BatchAdapter, Model, PassContext, SampleInfo, Schedule
from rlpatch.batching.prefix_tree import TokenMemory
from rlpatch.core import Call, Cause, Incompatible
from rlpatch.core.bindings import swapped
from rlpatch.core.hook import running
from rlpatch.core.votes import All, AnyRank, Max, Min

FLAGS = ("balance", "pack", "skip", "prefix", "autotune")
ACCUMULATES = Incompatible(
    "an optimizer step has several passes, so a pass could not be taken back", cause=Cause.SETTINGS
)
NOT_YET_PROBED = Incompatible("the loss has changed within a batch", cause=Cause.UNKNOWN_CODE)
NO_ROOM_TO_SHARE = Incompatible("no micro-batch has room for two samples", "a larger micro-batch", cause=Cause.SETTINGS)
KEEPS_PADDING = Incompatible("rows keep their padding", cause=Cause.SETTINGS)
NO_GROUP = Incompatible("Megatron has made no gloo group of the DP ranks", cause=Cause.SETTINGS)


@dataclass(frozen=True)
class Examination:
    """What holds on every rank."""

    constraints: Constraints
    flags: frozenset[str]
    token_memory: TokenMemory
    tally: Mapping[str, Any]  # the whole vote


def key_of(context: PassContext) -> Hashable:
    """Return what a probe's findings are kept by."""
    assert context.model
    return context.model.key, context.training, context.loss_key


def scorer() -> Any:
    """Return the `logits` patch's scorer, if it is taking the model's logits."""
    logits = state.active("logits")
    return logits.state if logits and logits.state.deferred else None


@dataclass
class Examiner:
    context: PassContext
    adapter: BatchAdapter
    model: Model
    schedule: Schedule

    def __post_init__(self) -> None:
        self._batching, self._key = state.current(), key_of(self.context)
        self._measured = self._batching.measured.get(self._key)
        self._own = self._own_constraints()
        shares = bool(state.active("prefix")) and not self._own.implied().share_prefixes
        self.infos: list[list[SampleInfo]] = samples.describe(
            self.adapter, self.schedule.micro_batches, with_prefixes=shares
        )

    def agree(self, call: Call[Any, Any], ballot: Mapping[str, Min], proven_capacity: int = 0) -> Examination:
        """Make one vote, with this ballot added to it. On a model's first use, also probe it."""
        capacity = max(proven_capacity, *(sum(info.length for info in own) for own in self.infos))
        memory, old = self.model.token_memory, self._batching.old_log_probs
        tally = call.agree(
            {**self._own.as_ballot(), **{f"is_{flag}_on": All(bool(state.active(flag))) for flag in FLAGS}, **ballot},
            is_probed=All(self._measured is not None),
            has_checked_sharing=All(bool(self._measured and self._measured.has_checked_sharing)),
            has_room_to_share=AnyRank(probe.has_room_to_share(self.infos, capacity)),
            has_gradients=AnyRank(self.context.training and self.model.key in self._batching.with_gradients),
            has_placeholders=AnyRank(self.context.training and old.has_placeholders),
            computed_memory=Max(memory.computed),
            shared_memory=Max(memory.shared),
        )
        old.has_placeholders = tally["has_placeholders"]
        constraints, flags = Constraints.from_tally(tally), frozenset(flag for flag in FLAGS if tally[f"is_{flag}_on"])
        for live in filter(None, map(state.active, set(FLAGS) - flags)):
            live.fail("the vote before a pass", "it is off on another rank")
        memory = TokenMemory(tally["computed_memory"], tally["shared_memory"])
        is_probed, has_checked_sharing = tally["is_probed"], tally["has_checked_sharing"]
        may_share = "prefix" in flags and not constraints.implied().share_prefixes
        is_due = not is_probed or (may_share and tally["has_room_to_share"] and not has_checked_sharing)
        if is_due and not (constraints.rerun or tally["has_gradients"] or old.has_placeholders):
            measured = self._batching.measured[self._key] = self._probe(call, constraints, capacity, memory, may_share)
            constraints, is_probed, has_checked_sharing = (
                constraints | measured.constraints,
                True,
                measured.has_checked_sharing,
            )
        if tally["has_gradients"]:
            constraints |= Constraints(replay_loss=ACCUMULATES, rerun=None if is_probed else ACCUMULATES)
        if not is_probed:
            constraints |= Constraints(rerun=NOT_YET_PROBED)
        constraints = constraints.implied()
        if "prefix" in flags and not has_checked_sharing:
            constraints |= Constraints(share_prefixes=NO_ROOM_TO_SHARE, trim_head=NO_ROOM_TO_SHARE)
        return Examination(constraints, flags, memory, tally)

    def _own_constraints(self) -> Constraints:
        found = self.context.constraints | self.model.constraints(training=self.context.training)
        if self._measured:
            found |= self._measured.constraints
        for name in self.context.unknown_callers():
            why = unknown_code(f"{name} is not as in a release that rlpatch knows")
            found |= Constraints(trim_head=why, reuse_forward=why)
        if self.context.padding.rectangular:
            found |= Constraints(share_prefixes=KEEPS_PADDING)
        if self.schedule.dp_group is None and self.schedule.dp_size > 1:
            found |= Constraints(rerun=NO_GROUP)
        return found | self._logits_constraints()

    def _logits_constraints(self) -> Constraints:
        """Without its own logits, a prompt's token would look like zeros to any code but the trainer's."""
        if (taker := scorer()) is None:
            return Constraints(trim_head=Incompatible("`logits` is off", cause=Cause.SETTINGS))
        if operation := taker.other_readers.get(self.context.training):
            return Constraints(trim_head=unknown_code(f"other code reads the logits (by {operation})"))
        return Constraints()

    def _probe(
        self, call: Call[Any, Any], known: Constraints, capacity: int, memory: TokenMemory, may_share: bool
    ) -> probe.Measured:
        sharer = functools.partial(self.model.sharer, self.context.padding, scorer(), memory)
        sharing = probe.Sharing(sharer, self._logits_constraints) if may_share else None
        prepared = probe.Probe(self.adapter, self.model, self.schedule, self.infos, self.context.training, capacity)
        # Without a context the pipeline passes the probe's runs on, while its repairs for single samples stay active.
        with paused("timing"), swapped(self._batching, "context", None):
            measured = probe.measure(call, prepared, known, sharing)
        earlier = self._measured.constraints if self._measured else Constraints()
        return replace(measured, constraints=earlier | measured.constraints)


@contextlib.contextmanager
def paused(*names: str) -> Iterator[None]:
    """Inside, these patches only pass their calls on."""
    patches = [live for name in names if (live := running.get(name)) and not live.is_paused]
    for live in patches:
        live.is_paused = True
    try:
        yield
    finally:
        for live in patches:
            live.is_paused = False
