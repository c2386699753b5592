"""Carry out the first step of a pass, in which all ranks agree on what it allows and on which flags are on."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlpatch.batching import probe, samples, state
from rlpatch.batching.interfaces import BatchAdapter, Model, PassContext, SampleInfo, Schedule
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.batching.prefix_tree import TokenMemory
from rlpatch.core import Call, Cause, Incompatible
from rlpatch.core.bindings import swapped
from rlpatch.core.hook import running
from rlpatch.core.votes import All, AnyRank, Max, Min

REPACKING = ("balance", "pack", "skip", "prefix", "autotune")
FLAGS = (*REPACKING, "recompute")
ACCUMULATES = Incompatible(
    "an optimizer step has several passes, so a pass could not be taken back", cause=Cause.SETTINGS
)
NOT_YET_PROBED = Incompatible("the loss has changed within a batch", cause=Cause.UNKNOWN_CODE)
NO_ROOM_TO_SHARE = Incompatible("no micro-batch has room for two samples", "a larger micro-batch", cause=Cause.SETTINGS)
KEEPS_PADDING = Incompatible("samples keep their padding", cause=Cause.SETTINGS)
NO_GROUP = Incompatible("Megatron has made no gloo group of the DP ranks", cause=Cause.SETTINGS)


@dataclass(frozen=True)
class Examination:
    """The result of that vote, which is the same on every rank."""

    objections: Objections
    flags: frozenset[str]
    token_memory: TokenMemory
    tally: Mapping[str, Any]  # the whole vote


def key_of(context: PassContext) -> Hashable:
    """Return the key under which the probe's findings for this pass's model and loss are kept."""
    assert context.model
    return context.model.key, context.training, context.loss_key


def logits_ops() -> Any:
    """Return the state of the `logits` patch if it intercepts the model's logits, or else None."""
    logits = state.active("logits")
    return logits.state if logits and logits.state.deferred else None


@dataclass
class Examiner:
    """Describes this rank's samples, collects its objections, and votes on them with the other ranks."""

    context: PassContext
    adapter: BatchAdapter
    model: Model
    schedule: Schedule

    def __post_init__(self) -> None:
        self._batching, self._key = state.current(), key_of(self.context)
        self._measured = self._batching.measured.get(self._key)
        self._local = self._local_objections()
        shares = bool(state.active("prefix")) and not self._local.implied().share_prefixes
        self.infos: list[list[SampleInfo]] = samples.describe(
            self.adapter, self.schedule.micro_batches, with_prefixes=shares
        )

    def agree(self, call: Call[Any, Any], ballot: Mapping[str, Min]) -> Examination:
        """Vote on the objections and the flags, together with `ballot`, and return what holds on every rank.

        On the first use of a model and a loss this also runs the probe, which has votes of its own.
        """
        capacity, to_share = (
            max(sum(info.length for info in infos) for infos in self.infos),
            probe.tokens_to_share(self.infos),
        )
        memory, old_log_probs = self.model.token_memory, self._batching.old_log_probs
        tally = call.agree(
            {**self._local.as_ballot(), **{f"is_{flag}_on": All(bool(state.active(flag))) for flag in FLAGS}, **ballot},
            is_probed=All(self._measured is not None),
            has_checked_sharing=All(bool(self._measured and self._measured.has_checked_sharing)),
            has_room_to_share=AnyRank(to_share <= capacity),
            to_share=Min(to_share),
            shares_attention=All(self.model.shares_attention),
            has_gradients=AnyRank(self.context.training and self.model.key in self._batching.with_gradients),
            has_placeholders=AnyRank(self.context.training and old_log_probs.has_placeholders),
            computed_memory=Max(memory.computed),
            shared_memory=Max(memory.shared),
        )
        old_log_probs.has_placeholders = tally["has_placeholders"]
        objections, flags = Objections.from_tally(tally), frozenset(flag for flag in FLAGS if tally[f"is_{flag}_on"])
        for live in filter(None, map(state.active, set(FLAGS) - flags)):
            live.fail("the vote before a pass", "it is off on another rank")
        memory = TokenMemory(tally["computed_memory"], tally["shared_memory"])
        is_probed, has_checked_sharing = tally["is_probed"], tally["has_checked_sharing"]
        may_share = "prefix" in flags and not objections.implied().share_prefixes
        proven = tally.get("proven", 0)
        has_room = tally["has_room_to_share"] or tally["to_share"] <= proven
        is_due = may_share and has_room and not has_checked_sharing if is_probed else not old_log_probs.has_placeholders
        if is_due and not (objections.rerun or tally["has_gradients"]):
            measured = self._probe(
                call, objections, max(capacity, proven), memory if may_share else None, not is_probed
            )
            self._batching.measured[self._key] = measured
            objections |= measured.objections
            is_probed, has_checked_sharing = True, measured.has_checked_sharing
        if tally["has_gradients"]:
            objections |= Objections(replay_loss=ACCUMULATES, rerun=None if is_probed else ACCUMULATES)
        if not is_probed:
            objections |= Objections(rerun=NOT_YET_PROBED)
        objections = objections.implied()
        if "prefix" in flags and not has_checked_sharing:
            objections |= Objections(share_prefixes=NO_ROOM_TO_SHARE, trim_head=NO_ROOM_TO_SHARE)
        return Examination(objections, flags, memory, tally)

    def _local_objections(self) -> Objections:
        """Return this rank's objections, from the config, the model, earlier measurements and the call stack."""
        objections = self.context.objections | self.model.objections(training=self.context.training)
        if self._measured:
            objections |= self._measured.objections
        for name in self.context.unknown_callers():
            why = unknown_code(f"{name} is not as in a release that rlpatch knows")
            objections |= Objections(trim_head=why, reuse_forward=why)
        if self.context.padding.rectangular:
            objections |= Objections(share_prefixes=KEEPS_PADDING)
        if self.schedule.dp_group is None and self.schedule.dp_size > 1:
            objections |= Objections(rerun=NO_GROUP)
        return objections | self._logits_objections()

    def _logits_objections(self) -> Objections:
        """Rule out trimming the head if other code reads the logits, since it would see zeros for the prompts."""
        if (logits := logits_ops()) is None:
            return Objections(trim_head=Incompatible("`logits` is off", cause=Cause.SETTINGS))
        if operation := logits.other_readers.get(self.context.training):
            return Objections(trim_head=unknown_code(f"other code reads the logits (by {operation})"))
        return Objections()

    def _probe(
        self, call: Call[Any, Any], known: Objections, capacity: int, memory: TokenMemory | None, is_first: bool
    ) -> probe.Measured:
        """Run the probe. Without `memory` it does not try to share a prefix."""
        sharing = None
        if memory:
            sharer = functools.partial(self.model.sharer, self.context.padding, logits_ops(), memory)
            sharing = probe.SharingSetup(sharer, self._logits_objections)
        prepared = probe.Probe(self.adapter, self.model, self.schedule, self.infos, self.context.training, capacity)
        # Without a context the pipeline passes the probe's runs on, while its repairs for single samples stay active.
        with paused("timing"), swapped(self._batching, "context", None):
            measured = probe.measure(call, prepared, known, sharing, is_first=is_first)
        earlier = self._measured.objections if self._measured else Objections()
        return replace(measured, objections=earlier | measured.objections)


@contextlib.contextmanager
def paused(*names: str) -> Iterator[None]:
    """Return a context in which the named patches do nothing but call the functions that they wrap."""
    patches = [live for name in names if (live := running.get(name)) and not live.is_paused]
    for live in patches:
        live.is_paused = True
    try:
        yield
    finally:
        for live in patches:
            live.is_paused = False
