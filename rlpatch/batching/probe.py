"""Measure what a model and its loss allow, on their first use.

The two shortest samples go through the model alone, then together, then with their prefix shared. In training the first
two runs have a backward pass from a gradient of zero, which must leave every parameter's gradient zero. The loss is
then called on the saved outputs, without the model. Everything that these runs change is put back.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch.batching import loss as losses
from rlpatch.batching import samples as sample_infos
from rlpatch.batching.interfaces import (
    LOG_PROBS,
    BatchAdapter,
    Loss,
    MicroBatch,
    Model,
    ModelOutput,
    PrefixSharer,
    SampleInfo,
    Schedule,
)
from rlpatch.batching.loss_probe import probe_loss
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.batching.side_effects import Observer
from rlpatch.core import Call, Incompatible
from rlpatch.core.errors import is_out_of_memory
from rlpatch.core.messages import muted
from rlpatch.core.votes import RefusedError, Sum

if TYPE_CHECKING:
    from torch import Tensor

    from rlpatch.batching.interfaces import Outputs

OLD_LOG_PROB_KEYS = {"old_log_probs", "old_action_log_probs"}


@dataclass
class Drift:
    """The total distance that log-probs have moved. The ranks pool theirs, since a few tokens' mean is noisy."""

    total: float = 0.0
    tokens: int = 0

    def add(self, before: list[Tensor], after: list[Tensor]) -> None:
        """Add the distance between two versions of each sample's log-probs, which are aligned at their ends."""
        for first, second in zip(before, after, strict=False):
            tail = second[len(second) - len(first) :].to(first.device)
            # A model that has diverged gives NaN both ways.
            self.total += float((first.float().nan_to_num() - tail.nan_to_num()).abs().sum())
            self.tokens += len(first)

    def exceeds(self, tolerance: float) -> bool:
        """Return whether the mean distance is above the tolerance, which is widened when the tokens are few."""
        return self.tokens > 0 and self.total / self.tokens > tolerance * (1 + 3 / math.sqrt(self.tokens))


@dataclass(frozen=True)
class Measured:
    """What all ranks have agreed about one model and its loss."""

    objections: Objections
    has_checked_sharing: bool


@dataclass(frozen=True)
class SharingSetup:
    """What the probe needs in order to try sharing prefixes as a real pass would."""

    sharer: Callable[[], PrefixSharer]
    logits_objections: Callable[[], Objections]  # from the code that has been seen to read the logits so far


@dataclass
class Probe:
    """The small micro-batches of one rank's probe, and what running them has shown.

    The constructor does all that may fail on one rank alone, so that nothing does between the collectives.
    """

    adapter: BatchAdapter
    model: Model
    schedule: Schedule
    infos: list[list[SampleInfo]]
    training: bool
    capacity: int  # tokens that are known to fit in a micro-batch

    def __post_init__(self) -> None:
        stock, count = self.schedule.micro_batches, self.schedule.pipeline.multiple
        (self._first, first), (self._second, second) = (
            (self.adapter.split(stock[batch], len(stock))[index], self.infos[batch][index])
            for batch, index in shortest(self.infos)
        )
        self._together = [0, 1] if first.length + second.length <= self.capacity else [0]
        self._shared = [0, 1, 0] if 2 * first.length + second.length <= self.capacity else [0, 0]
        if tokens_to_share(self.infos) > self.capacity:
            self._shared = [0]
        self._micro_batches = [
            self.adapter.collate([(self._first, self._second)[which] for which in group], count, stock[0])
            for group in ([0], [1], self._together, self._shared)
        ]
        self._shared_infos = [(first, second)[which] for which in self._shared]
        self._shared_ids = sample_infos.sharable_ids(self.adapter, self._micro_batches[-1], self._shared_infos)
        if len(self._shared) > 1:  # the copy's end must be computed again, or no query would meet shared keys
            copy = self._shared_ids[-1] = self._shared_ids[-1].astype("int64")
            copy[-(-3 * len(copy) // 4) :] = -1
        self._observer, self._restore = Observer(), self.model.save_state()
        self._loss: Loss | None = None
        self._replay_blocker: Incompatible | None = None
        self._outputs: list[Outputs] = []
        self._alone: list[Tensor] = []
        self._adds_gradient = False
        self.together, self.shared, self.from_old = Drift(), Drift(), Drift()

    def run_unshared(self) -> None:
        """Run each sample alone, and then both together."""
        with self._leaving_no_trace():
            with self.model.without_reduction() if self.training else contextlib.nullcontext():
                for micro_batch in self._micro_batches[:2]:
                    self._alone += self._run(micro_batch, forward_only=not self.training)
            if self.training:
                self._adds_gradient = any(part.any() for part in self.model.gradients(reduced=False))
            together = self._run(self._micro_batches[2])
        if len(together) > 1:
            self.together.add(self._alone, together)

    def run_shared(self, sharer: PrefixSharer, *, trims_head: bool) -> None:
        """Run a micro-batch in which the first sample comes twice, and shares most of its tokens."""
        responses = [info.num_response_tokens for info in self._shared_infos] if trims_head else None
        with self._leaving_no_trace(), sharer.attached():
            sharing = sharer.foresee(self._shared_ids, responses)
            shared = self._run(self._micro_batches[3], before_forward=lambda _: sharer.expect(sharing))
        if len(shared) > 1:
            self.shared.add([self._alone[which] for which in self._shared], shared)

    def objections(self) -> Objections:
        """Return what this rank saw in `run_unshared`, and what the loss does with its outputs."""
        objections = self._of_model() | Objections(replay_loss=self._replay_blocker)
        if self._loss and not (objections.replay_loss or objections.rerun):
            self.from_old.add(
                self._alone, [old for batch in self._micro_batches[:2] for old in self.adapter.old_log_probs(batch)]
            )
            pairs = list(zip((self._first, self._second), self._outputs, strict=False))
            try:
                objections |= probe_loss(self.adapter, self._loss, pairs, self.schedule.micro_batches[0])
            finally:
                self._restore()
        return objections

    def _of_model(self) -> Objections:
        """Return the objections from what the observer saw while the model ran."""
        observer, objections = self._observer, Objections()
        if observer.side_effect:
            objections |= Objections(rerun=unknown_code(observer.side_effect))
        if observer.randomness:
            why = unknown_code(f"{observer.randomness} draws random numbers")
            objections |= Objections(rebalance=why, share_prefixes=why, equate_log_probs=why)
        if self.training and (observer.graph_change or self._adds_gradient):
            why = unknown_code(f"{observer.graph_change or 'a layer of the model'} adds to the gradient, or changes it")
            objections |= Objections(repack=why, share_prefixes=why)
        if any(LOG_PROBS not in outputs for outputs in self._outputs):
            objections |= Objections(reuse_forward=Incompatible("the training pass computes no log-probs"))
        for code, name in observer.functions.items():
            if code.co_name != "loss_func" and not OLD_LOG_PROB_KEYS.isdisjoint(code.co_consts):
                objections |= Objections(reuse_forward=unknown_code(f"{name} reads the old log-probs"))
        return objections

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._observer.restore()
            self._restore()
            if self.training:
                self.model.discard_gradients()

    def _run(
        self, micro_batch: MicroBatch, forward_only: bool = True, before_forward: Callable[[int], None] | None = None
    ) -> list[Tensor]:
        """Run one micro-batch, and return each sample's response log-probs. Only the last pipeline stage has any."""
        kept: list[Outputs] = []

        def keep_outputs(loss: Loss, output: ModelOutput) -> tuple[Any, ...]:
            self._replay_blocker = self._replay_blocker or self.adapter.replay_blocker(loss, output, micro_batch)
            if self._replay_blocker:
                value, *_, result = loss(output)
                return value * 0, result
            outputs, self._loss = self.adapter.outputs(loss, output, micro_batch), losses.without_data(loss)
            kept[:] = [{name: values.detach() for name, values in sample.items()} for sample in outputs]
            return losses.surrogate(outputs, [{}] * len(outputs)), {}

        copies = [self.adapter.copy(micro_batch) for _ in range(self.schedule.pipeline.multiple)]
        wrap_loss = (lambda _, loss: functools.partial(keep_outputs, loss)) if self.training else None
        with muted(), self._observer.watching(may_stop=False):
            results = self.schedule.run(
                copies, forward_only=forward_only, before_forward=before_forward, wrap_loss=wrap_loss
            )
        if not kept:
            return self.adapter.response_log_probs(results[0], micro_batch) if results else []
        self._outputs += kept
        spans = self.adapter.response_spans(micro_batch)
        return [
            sample.get(LOG_PROBS, next(iter(sample.values())))[span] for sample, span in zip(kept, spans, strict=True)
        ]


def shortest(infos: list[list[SampleInfo]]) -> list[tuple[int, int]]:
    """Return the micro-batch and the index of the two shortest samples that have a loss. They may be the same."""
    candidates = (
        (info.is_filler, info.is_masked, info.length, batch, index)
        for batch, batch_infos in enumerate(infos)
        for index, info in enumerate(batch_infos)
    )
    best = sorted(candidates)[:2]
    return [(batch, index) for is_filler, _, _, batch, index in (best[0], best[0] if best[-1][0] else best[-1])]


def tokens_to_share(infos: list[list[SampleInfo]]) -> int:
    """Return the tokens that checking a shared prefix takes, which are those of the shortest sample twice."""
    batch, index = shortest(infos)[0]
    return 2 * infos[batch][index].length


def measure(
    call: Call[Any, Any], probe: Probe, known: Objections, sharing: SharingSetup | None, *, is_first: bool
) -> Measured:
    """Run the probe on every rank, and return what all of them found. `sharing` is None if `prefix` is off.

    A later probe is only for sharing. It leaves the loss alone, since its batch may hold placeholders.
    """
    call.agree()
    error = _run_on_all_ranks(call, probe.schedule, probe.run_unshared)
    measured = probe.objections() if is_first and not error else Objections(rerun=error)
    if sharing:
        measured |= sharing.logits_objections()
    measured, drifts = _agree(call, measured, together=probe.together, from_old=probe.from_old)
    if drifts["together"].exceeds(probe.model.tolerance) and not measured.rerun:
        why = unknown_code("a sample's log-probs depend on the other samples in its micro-batch")
        measured |= Objections(repack=why, share_prefixes=why, equate_log_probs=why)
    if drifts["from_old"].exceeds(probe.model.tolerance):
        measured |= Objections(reuse_forward=Incompatible("training's log-probs are not the batch's old log-probs"))
    allowed = (known | measured).implied()
    if sharing is None or allowed.share_prefixes:
        return Measured(measured, has_checked_sharing=False)

    sharer = sharing.sharer()
    run = functools.partial(probe.run_shared, sharer, trims_head=not allowed.trim_head)
    problem = _run_on_all_ranks(call, probe.schedule, run)
    if sharer.misfits:
        problem = unknown_code("the samples reach the decoder in a layout that it does not know")
    problems, drifts = _agree(call, Objections(share_prefixes=problem), shared=probe.shared)
    if (drift := drifts["shared"]).exceeds(probe.model.tolerance):
        text = f"its check on first use changed the log-probs (by {drift.total / drift.tokens:.2g} on average)"
        problems |= Objections(share_prefixes=unknown_code(text))
    return Measured(measured | problems, has_checked_sharing=drift.tokens > 0)


def _run_on_all_ranks(call: Call[Any, Any], schedule: Schedule, run: Callable[[], None]) -> Incompatible | None:
    """Call `run` on every rank, and return its error as an objection if the job can go on after it.

    With pipeline stages the error is raised instead, since the other stages would wait for ever.
    """
    with call.collective():
        try:
            run()
        except Exception as error:
            if schedule.pipeline.stages > 1 or is_out_of_memory(error):
                raise
            try:
                call.agree()
            except RefusedError:  # another rank was left in a collective
                raise error from None
            return unknown_code(f"the model failed on a small micro-batch ({type(error).__name__}: {error})")
    call.agree(patient=True)
    return None


def _agree(call: Call[Any, Any], objections: Objections, **drifts: Drift) -> tuple[Objections, dict[str, Drift]]:
    totals = {name: Sum(drift.total) for name, drift in drifts.items()}
    tokens = {f"{name}_tokens": Sum(drift.tokens) for name, drift in drifts.items()}
    agreed = call.agree(objections.as_ballot() | totals | tokens, patient=True)
    return Objections.from_tally(agreed), {name: Drift(agreed[name], agreed[f"{name}_tokens"]) for name in drifts}
