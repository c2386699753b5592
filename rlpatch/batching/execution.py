"""Run a pass by its plan, and give the trainer the results that its own micro-batches would have had.

In a repacked training pass the loss is called twice for each sample. The first call, on the new micro-batch, gives the
gradient for the backward pass. The model's outputs then go back to the sample's own rank, where the loss is called on
stock's micro-batches. That gives stock's metrics, whatever the loss logs, and shows whether the gradients were stock's.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from rlpatch.batching import loss as losses
from rlpatch.batching import loss_probe, samples
from rlpatch.batching.constraints import Constraints, unknown_code
from rlpatch.batching.interfaces import (
    ENTROPY,
    LOG_PROBS,
    BatchAdapter,
    Loss,
    MicroBatch,
    PrefixSharer,
    Sample,
    SampleInfo,
    Schedule,
)
from rlpatch.batching.old_log_probs import OldLogProbs
from rlpatch.batching.planner import Layout, Plan
from rlpatch.core import Incompatible
from rlpatch.core.errors import is_out_of_memory

if TYPE_CHECKING:
    from rlpatch.batching.interfaces import Outputs


class Computed(NamedTuple):
    """What a repacked training pass sends back for one sample."""

    outputs: Outputs
    gradients: Outputs | None  # that its backward pass started from; None if it had none


@dataclass
class Packed:
    """One of this rank's micro-batches, ready to run."""

    numbers: list[int]  # empty for a filler, which repeats a sample to keep the ranks in step
    micro_batch: MicroBatch
    samples: list[Sample]
    expect: Callable[[], None] = lambda: None  # announces it to the prefix sharer


@dataclass
class Runner:
    """Runs micro-batches through Megatron's schedule. It needs no plan, so it also serves once the pipeline is off."""

    adapter: BatchAdapter
    schedule: Schedule
    old_log_probs: OldLogProbs
    tolerance: float
    training: bool

    def run(self, micro_batches: list[MicroBatch], **options: Any) -> list[Any]:
        if self.training and self.old_log_probs.has_placeholders:  # the driver logs the old policy's entropy
            options["forward_step"] = self.adapter.with_entropy(self.schedule.forward_step)
        return self.schedule.run(micro_batches, **options)

    def run_whole(
        self, micro_batches: list[MicroBatch], before_forward: Callable[[int], None] | None = None
    ) -> list[Any]:
        """Run micro-batches that the trainer made. The loss is called once on each, as in stock."""
        old, adapter = self.old_log_probs, self.adapter

        def with_own_log_probs(index: int, loss: Loss) -> Loss:
            def evaluate(output: Any) -> tuple[Any, ...]:
                micro_batch = micro_batches[index]
                if not old.own_samples(adapter, micro_batch) or adapter.replay_blocker(loss, output, micro_batch):
                    return loss(output)
                outputs = adapter.outputs(loss, output, micro_batch)
                if self.schedule.reports_outputs:
                    old.keep_for_driver(adapter, micro_batch, outputs)
                return adapter.evaluate(loss, old.substitute(adapter, micro_batch, outputs, self.tolerance), outputs)

            return evaluate

        wrap_loss = with_own_log_probs if self.training else None
        return self.run(micro_batches, before_forward=before_forward, wrap_loss=wrap_loss)


@dataclass
class Execution:
    """One rank's part of a plan."""

    runner: Runner
    plan: Plan
    infos: list[SampleInfo]  # of all ranks
    rank: int
    sharer: PrefixSharer | None
    trims_head: bool
    packed: list[list[Packed]] = field(default_factory=list)  # for each of the plan's layouts
    problem: Incompatible | None = None  # that the loss had on a repacked micro-batch
    _loss: Loss | None = None
    _entropy: float | None = None
    _like: Any = None  # any result of this pass, or any sample's outputs

    def __post_init__(self) -> None:
        self.adapter, self.stock = self.runner.adapter, self.runner.schedule.micro_batches
        self.own = self.plan.stock.ranks[self.rank]
        self.is_changed = self.plan.main is not self.plan.stock
        self.is_replayed = self.runner.training and not self.plan.is_whole

    @functools.cached_property
    def destinations(self) -> dict[int, int]:
        """The rank that runs each sample."""
        return {number: rank for layout in self.plan.layouts for number, rank in layout.rank_of.items()}

    @property
    def moves_samples(self) -> bool:
        """Whether any sample of any rank runs on another."""
        return self.is_changed and not self.destinations.items() <= self.plan.stock.rank_of.items()

    @functools.cached_property
    def own_samples(self) -> dict[int, Sample]:
        """Stock's micro-batches, taken apart."""
        split = (self.adapter.split(micro_batch, len(self.stock)) for micro_batch in self.stock if self.is_changed)
        return dict(zip(itertools.chain(*self.own), itertools.chain(*split), strict=self.is_changed))

    def collate(self, received: dict[int, Sample]) -> None:
        """Make this rank's micro-batches."""
        available = self.own_samples | received
        self.packed = [self._collate(layout, available) for layout in self.plan.layouts]

    def _collate(self, layout: Layout, available: dict[int, Sample]) -> list[Packed]:
        count, packed = len(layout.ranks[self.rank]), []
        filler = min(itertools.chain(*self.own), key=lambda n: (self.infos[n].is_filler, self.infos[n].length))
        for index, numbers in enumerate(layout.ranks[self.rank]):
            if self.is_changed:
                chosen = [available[number] for number in numbers or [filler]]
                micro_batch = self.adapter.collate(chosen, count, self.stock[0], is_whole=self.plan.is_whole)
                packed.append(Packed(numbers, micro_batch, chosen))
            else:
                packed.append(Packed(numbers, self.stock[index], []))
            if self.sharer:
                infos = [self.infos[number] for number in numbers or [filler]]
                ids = samples.sharable_ids(self.adapter, packed[-1].micro_batch, infos)
                responses = [info.num_response_tokens for info in infos] if self.trims_head else None
                packed[-1].expect = functools.partial(self.sharer.expect, ids, responses)
        return packed

    def run(self) -> dict[int, Any] | None:
        """Return what each sample's own rank must get back, by number. None before the last pipeline stage."""
        with self.sharer.attached() if self.sharer else contextlib.nullcontext():
            if self.is_replayed:
                return self._run_repacked()
            (packed,) = self.packed
            results = self.runner.run_whole([own.micro_batch for own in packed], lambda index: packed[index].expect())
        if not results:
            return None
        pairs = [(own.numbers, result) for own, result in zip(packed, results, strict=True) if own.numbers]
        self._like = results[0]
        if self.runner.training or not self.is_changed:
            return {numbers[0]: result for numbers, result in pairs}
        parts = (
            zip(numbers, self.adapter.split_result(result, len(numbers)), strict=True) for numbers, result in pairs
        )
        return dict(itertools.chain(*parts))

    def _run_repacked(self) -> dict[int, Any] | None:
        computed: dict[int, Computed] = {}
        main, *others = self.packed
        # The forward-only schedule goes first, since the training schedule ends by reducing the gradients.
        for packed, wrap in (*((own, self._keep_outputs) for own in others), (main, self._backward_from_loss)):
            results = self.runner.run(
                [own.micro_batch for own in packed],
                forward_only=packed is not main,
                before_forward=lambda index, packed=packed: packed[index].expect(),
                wrap_loss=lambda index, loss, packed=packed, wrap=wrap: functools.partial(
                    wrap, packed, index, computed, loss
                ),
            )
        return computed if results else None

    def _keep_outputs(
        self, packed: list[Packed], index: int, computed: dict[int, Computed], loss: Loss, output: Any
    ) -> tuple[Any, ...]:
        own = packed[index]
        outputs = self.adapter.outputs(loss, output, own.micro_batch)
        computed.update(zip(own.numbers, (Computed(each, None) for each in outputs), strict=False))
        return losses.surrogate(outputs, [{}] * len(outputs)), {}

    def _backward_from_loss(
        self, packed: list[Packed], index: int, computed: dict[int, Computed], loss: Loss, output: Any
    ) -> tuple[Any, ...]:
        own, adapter, count = packed[index], self.adapter, len(packed)
        outputs, self._loss = adapter.outputs(loss, output, own.micro_batch), losses.without_data(loss)
        self._like = {name: values.detach() for name, values in outputs[0].items()}
        try:
            micro_batch = self.runner.old_log_probs.substitute(adapter, own.micro_batch, outputs, self.runner.tolerance)
            with adapter.stock_weights(own.samples, count), losses.muted():
                (_, *rest), gradients, scale = losses.differentiate(adapter, loss, micro_batch, outputs, count)
        except Exception as error:  # the other ranks are waiting in the schedule, so it must go on
            if is_out_of_memory(error):
                raise
            self.problem = unknown_code(f"{losses.name_of(loss)} failed on a repacked micro-batch ({error})")
            return losses.surrogate(outputs, [{}] * len(outputs)), {}
        for number, values, grads in zip(own.numbers, outputs, gradients, strict=False):
            computed[number] = Computed({name: tensor.detach() for name, tensor in values.items()}, grads)
        value = losses.surrogate(outputs, gradients if own.numbers else [{}], 1 / scale)
        if len(rest) == 1:
            return value, {}
        # Megatron divides the gradients by the sum of these counts, which must therefore be stock's.
        tokens = sum(map(adapter.num_counted_tokens, self.stock)) if index == 0 else 0
        return value, rest[0].new_full((), tokens), {}

    def restore(self, returned: dict[int, Any]) -> list[Any]:
        """Return the results of stock's micro-batches, for a pass whose loss is not replayed."""
        if self.runner.training or not self.is_changed:
            return [returned[numbers[0]] for numbers in self.own]
        return self.adapter.join_results(self._like, [[returned.get(number) for number in own] for own in self.own])

    def replay(self, computed: dict[int, Computed]) -> tuple[list[Any], Constraints]:
        """Call the loss on stock's micro-batches. Return its results, and which shortcuts have changed the gradient."""
        if self.problem or self._loss is None:
            return [], Constraints(replay_loss=self.problem)
        adapter, old, device = self.adapter, self.runner.old_log_probs, next(iter(self._like.values())).device
        computed = {
            number: Computed(_on(device, own.outputs), own.gradients and _on(device, own.gradients))
            for number in itertools.chain(*self.own)
            if (own := computed.get(number))
        }
        results, stocks = [], list[tuple[int, slice, "Outputs"]]()
        for numbers, micro_batch in zip(self.own, self.stock, strict=True):
            outputs = self._outputs_of(numbers, micro_batch, computed)
            if self.runner.schedule.reports_outputs:
                estimated = {index for index, number in enumerate(numbers) if number not in computed}
                old.keep_for_driver(adapter, micro_batch, outputs, estimated)
            for_loss = old.substitute(adapter, micro_batch, outputs, self.runner.tolerance)
            evaluation = losses.differentiate(adapter, self._loss, for_loss, outputs, len(self.stock))
            results.append(evaluation.result[-1])
            stocks += zip(numbers, adapter.response_spans(micro_batch), evaluation.gradients, strict=True)
        return results, self._check(losses.name_of(self._loss), stocks, computed)

    def _check(self, name: str, stocks: list[tuple[int, slice, Outputs]], computed: dict[int, Computed]) -> Constraints:
        expected, used, masked, dropped, prompts = ([] for _ in range(5))  # type: ignore[var-annotated]
        for number, span, gradients in stocks:
            if self.infos[number].is_filler:
                continue
            if number in computed and (own := computed[number].gradients) is not None:
                expected.append(gradients)
                used.append(own)
            else:
                (masked if self.infos[number].is_masked else dropped).append(gradients)
            if self.trims_head:
                prompts.append(losses.outside(span, gradients))
        found = Constraints()
        if not losses.are_close(expected, used):
            found |= Constraints(repack=loss_probe.depends_on_micro_batch(name))
        if not losses.is_zero(masked):
            found |= Constraints(drop_masked=Incompatible(f"{name} has a gradient where the loss mask is empty"))
        if not losses.is_zero(dropped):
            found |= Constraints(drop_zero_advantage=loss_probe.has_gradient_without_advantage(name))
        if not losses.is_zero(prompts):
            found |= Constraints(trim_head=loss_probe.reads_prompts(name))
        return found

    def _outputs_of(self, numbers: list[int], micro_batch: MicroBatch, computed: dict[int, Computed]) -> list[Outputs]:
        """A filler row's outputs are zeros, as in stock.

        With `skip.sample` below 1, a sample may have had no forward pass. It gets its old log-probs and a mean entropy.
        """
        if all(number in computed for number in numbers):
            return [computed[number].outputs for number in numbers]
        olds, spans = self.adapter.old_log_probs(micro_batch), self.adapter.response_spans(micro_batch)
        found = []
        for index, (number, length) in enumerate(zip(numbers, self.adapter.output_lengths(micro_batch), strict=True)):
            if number in computed:
                found.append(computed[number].outputs)
                continue
            found.append(own := {name: like.new_zeros(length, *like.shape[1:]) for name, like in self._like.items()})
            if olds and LOG_PROBS in own and not self.infos[number].is_filler:
                response = own[LOG_PROBS][spans[index]]
                response.copy_(olds[index][len(olds[index]) - len(response) :].nan_to_num())
                if ENTROPY in own:
                    own[ENTROPY][spans[index]] = self._mean_entropy(computed)
        return found

    def _mean_entropy(self, computed: dict[int, Computed]) -> float:
        """Of this rank's samples that had only a forward pass, or else of all that had one."""
        if self._entropy is None:
            spans = itertools.chain(*map(self.adapter.response_spans, self.stock))
            pairs = [
                (computed[n], span) for n, span in zip(itertools.chain(*self.own), spans, strict=True) if n in computed
            ]
            chosen = [pair for pair in pairs if pair[0].gradients is None] or pairs
            values = [own.outputs[ENTROPY][span] for own, span in chosen]
            self._entropy = float(sum(part.sum() for part in values)) / max(sum(map(len, values)), 1)
        return self._entropy


def _on(device: Any, outputs: Outputs) -> Outputs:
    return {name: values.to(device) for name, values in outputs.items()}
