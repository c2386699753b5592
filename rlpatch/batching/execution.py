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
from rlpatch.batching.interfaces import (
    ENTROPY,
    LOG_PROBS,
    BatchAdapter,
    LayerKeeper,
    Loss,
    LossResult,
    MicroBatch,
    ModelOutput,
    PrefixSharer,
    Sample,
    SampleInfo,
    Schedule,
    Sharing,
)
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.batching.old_log_probs import OldLogProbs
from rlpatch.batching.planner import Layout, Plan
from rlpatch.core import Incompatible
from rlpatch.core.errors import is_out_of_memory
from rlpatch.core.messages import muted

if TYPE_CHECKING:
    import torch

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
    filler_tokens: int = 0
    sharing: Sharing | None = None


@dataclass
class Runner:
    """Runs micro-batches through Megatron's schedule. It needs no plan, so it also serves once the pipeline is off."""

    adapter: BatchAdapter
    schedule: Schedule
    old_log_probs: OldLogProbs
    tolerance: float
    training: bool

    def run(self, micro_batches: list[MicroBatch], **options: Any) -> list[LossResult]:
        """Run the schedule with the options of `Schedule.run`, and with the entropy if the driver is waiting for it."""
        if self.training and self.old_log_probs.has_placeholders:  # the driver logs the old policy's entropy
            options["forward_step"] = self.adapter.with_entropy(self.schedule.forward_step)
        return self.schedule.run(micro_batches, **options)

    def run_whole(
        self, micro_batches: list[MicroBatch], before_forward: Callable[[int], None] | None = None
    ) -> list[LossResult]:
        """Run micro-batches that the trainer made. The loss is called once on each, as in stock."""
        old_log_probs, adapter = self.old_log_probs, self.adapter

        def with_on_policy_log_probs(index: int, loss: Loss) -> Loss:
            def evaluate(output: ModelOutput) -> tuple[Any, ...]:
                micro_batch = micro_batches[index]
                on_policy = old_log_probs.on_policy_samples(adapter, micro_batch)
                if not on_policy or adapter.replay_blocker(loss, output, micro_batch):
                    return loss(output)
                outputs = adapter.outputs(loss, output, micro_batch)
                if self.schedule.reports_outputs:
                    old_log_probs.keep_for_driver(adapter, micro_batch, outputs)
                for_loss = old_log_probs.substitute(adapter, micro_batch, outputs, self.tolerance)
                return adapter.evaluate(loss, for_loss, outputs)

            return evaluate

        wrap_loss = with_on_policy_log_probs if self.training else None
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
    keeper: LayerKeeper | None = None
    problem: Incompatible | None = None  # that the loss had on a repacked micro-batch
    _loss: Loss | None = None
    _entropy: float | None = None
    _example: Any = None  # any result of this pass, or any sample's outputs

    def __post_init__(self) -> None:
        self.adapter, self.stock = self.runner.adapter, self.runner.schedule.micro_batches
        self.stock_numbers = self.plan.stock.ranks[self.rank]
        self.is_changed = self.plan.main is not self.plan.stock
        self.is_replayed = self.runner.training and not self.plan.is_whole

    @functools.cached_property
    def destinations(self) -> dict[int, int]:
        """Return the rank that runs each sample, by the sample's number."""
        return {number: rank for layout in self.plan.layouts for number, rank in layout.rank_of.items()}

    @property
    def moves_samples(self) -> bool:
        """Return whether any sample of any rank runs on another rank."""
        return self.is_changed and not self.destinations.items() <= self.plan.stock.rank_of.items()

    @functools.cached_property
    def local_samples(self) -> dict[int, Sample]:
        """Return the samples of stock's micro-batches on this rank, by number. Empty if the plan is stock's."""
        split = (self.adapter.split(micro_batch, len(self.stock)) for micro_batch in self.stock if self.is_changed)
        return dict(zip(itertools.chain(*self.stock_numbers), itertools.chain(*split), strict=self.is_changed))

    def collate(self, received: dict[int, Sample]) -> None:
        """Build this rank's micro-batches from its own samples and those that it has received."""
        available = self.local_samples | received
        self.packed = [self._collate(layout, available) for layout in self.plan.layouts]

    def _collate(self, layout: Layout, available: dict[int, Sample]) -> list[Packed]:
        count, packed = len(layout.ranks[self.rank]), []
        filler = min(
            itertools.chain(*self.stock_numbers), key=lambda n: (self.infos[n].is_filler, self.infos[n].length)
        )
        for index, numbers in enumerate(layout.ranks[self.rank]):
            if self.is_changed:
                chosen = [available[number] for number in numbers or [filler]]
                micro_batch = self.adapter.collate(chosen, count, self.stock[0], is_whole=self.plan.is_whole)
                packed.append(Packed(numbers, micro_batch, chosen, 0 if numbers else self.infos[filler].length))
            else:
                packed.append(Packed(numbers, self.stock[index], []))
            if self.sharer:
                infos = [self.infos[number] for number in numbers or [filler]]
                ids = samples.sharable_ids(self.adapter, packed[-1].micro_batch, infos)
                responses = [info.num_response_tokens for info in infos] if self.trims_head else None
                packed[-1].sharing = self.sharer.foresee(ids, responses)
        return packed

    def run(self) -> dict[int, Any] | None:
        """Run this rank's micro-batches, and return what each sample's home rank must get back, by number.

        Pipeline stages before the last return None.
        """
        with contextlib.ExitStack() as stack:
            if self.sharer:
                stack.enter_context(self.sharer.attached())
            if self.keeper:
                stack.enter_context(self.keeper.attached())
            if self.is_replayed:
                return self._run_repacked()
            (packed,) = self.packed
            results = self.runner.run_whole(
                [batch.micro_batch for batch in packed], functools.partial(self._expect, packed)
            )
        if not results:
            return None
        pairs = [(batch.numbers, result) for batch, result in zip(packed, results, strict=True) if batch.numbers]
        self._example = results[0]
        if self.runner.training or not self.is_changed:
            return {numbers[0]: result for numbers, result in pairs}
        parts = (
            zip(numbers, self.adapter.split_result(result, len(numbers)), strict=True) for numbers, result in pairs
        )
        return dict(itertools.chain(*parts))

    def _expect(self, packed: list[Packed], index: int) -> None:
        if self.sharer and (sharing := packed[index].sharing):
            self.sharer.expect(sharing)
        if self.keeper:
            self.keeper.expect(index)

    def _run_repacked(self) -> dict[int, Any] | None:
        computed: dict[int, Computed] = {}
        main, *forward_only = self.packed

        def run(packed: list[Packed], loss_step: Callable[..., tuple[Any, ...]]) -> list[LossResult]:
            return self.runner.run(
                [batch.micro_batch for batch in packed],
                forward_only=packed is not main,
                before_forward=functools.partial(self._expect, packed),
                wrap_loss=lambda index, loss: functools.partial(loss_step, packed, index, computed, loss),
            )

        # The forward-only schedule goes first, since the training schedule ends by reducing the gradients.
        for packed in forward_only:
            run(packed, self._keep_outputs)
        return computed if run(main, self._backward_from_loss) else None

    def _keep_outputs(
        self, packed: list[Packed], index: int, computed: dict[int, Computed], loss: Loss, output: ModelOutput
    ) -> tuple[Any, ...]:
        """Replace the loss in the forward-only schedule: keep each sample's outputs for the replay."""
        batch = packed[index]
        outputs = self.adapter.outputs(loss, output, batch.micro_batch)
        computed.update(zip(batch.numbers, (Computed(values, None) for values in outputs), strict=False))
        return losses.surrogate(outputs, [{}] * len(outputs)), {}

    def _backward_from_loss(
        self, packed: list[Packed], index: int, computed: dict[int, Computed], loss: Loss, output: ModelOutput
    ) -> tuple[Any, ...]:
        """Replace the loss in the training schedule: keep each sample's outputs, and their gradient in the job's loss.

        Megatron gets a surrogate loss that has the same gradient.
        """
        batch, adapter, count = packed[index], self.adapter, len(packed)
        outputs, self._loss = adapter.outputs(loss, output, batch.micro_batch), losses.without_data(loss)
        self._example = {name: values.detach() for name, values in outputs[0].items()}
        try:
            micro_batch = self.runner.old_log_probs.substitute(
                adapter, batch.micro_batch, outputs, self.runner.tolerance
            )
            with adapter.stock_weights(batch.samples, count), muted():
                (_, *rest), gradients, scale = losses.differentiate(adapter, loss, micro_batch, outputs, count)
        except Exception as error:  # the other ranks are waiting in the schedule, so it must go on
            if is_out_of_memory(error):
                raise
            self.problem = unknown_code(f"{losses.name_of(loss)} failed on a repacked micro-batch ({error})")
            return losses.surrogate(outputs, [{}] * len(outputs)), {}
        for number, values, grads in zip(batch.numbers, outputs, gradients, strict=False):
            computed[number] = Computed({name: tensor.detach() for name, tensor in values.items()}, grads)
        value = losses.surrogate(outputs, gradients if batch.numbers else [{}], 1 / scale)
        if len(rest) == 1:
            return value, {}
        # Megatron divides the gradients by the sum of these counts, which must therefore be stock's.
        tokens = sum(map(adapter.num_counted_tokens, self.stock)) if index == 0 else 0
        return value, rest[0].new_full((), tokens), {}

    def restore(self, returned: dict[int, Any]) -> list[LossResult]:
        """Return the results of stock's micro-batches, for a pass whose loss is not replayed."""
        if self.runner.training or not self.is_changed:
            return [returned[numbers[0]] for numbers in self.stock_numbers]
        by_sample = [[returned.get(number) for number in numbers] for numbers in self.stock_numbers]
        return self.adapter.join_results(self._example, by_sample)

    def replay(self, computed: dict[int, Computed]) -> tuple[list[LossResult], Objections]:
        """Call the loss on stock's micro-batches. Return its results, and which shortcuts have changed the gradient."""
        if self.problem or self._loss is None:
            return [], Objections(replay_loss=self.problem)
        adapter, old_log_probs = self.adapter, self.runner.old_log_probs
        device = next(iter(self._example.values())).device
        computed = {
            number: Computed(_on(device, sample.outputs), sample.gradients and _on(device, sample.gradients))
            for number in itertools.chain(*self.stock_numbers)
            if (sample := computed.get(number))
        }
        results, stock_gradients = [], list[tuple[int, slice, "Outputs"]]()
        for numbers, micro_batch in zip(self.stock_numbers, self.stock, strict=True):
            outputs = self._outputs_of(numbers, micro_batch, computed)
            if self.runner.schedule.reports_outputs:
                estimated = {index for index, number in enumerate(numbers) if number not in computed}
                old_log_probs.keep_for_driver(adapter, micro_batch, outputs, estimated)
            for_loss = old_log_probs.substitute(adapter, micro_batch, outputs, self.runner.tolerance)
            evaluation = losses.differentiate(adapter, self._loss, for_loss, outputs, len(self.stock))
            results.append(evaluation.result[-1])
            stock_gradients += zip(numbers, adapter.response_spans(micro_batch), evaluation.gradients, strict=True)
        return results, self._check(losses.name_of(self._loss), stock_gradients, computed)

    def _check(
        self, name: str, stock_gradients: list[tuple[int, slice, Outputs]], computed: dict[int, Computed]
    ) -> Objections:
        """Compare the replay's gradients with those that were used, and rule out each shortcut that changed one."""
        expected, used, masked, dropped, prompts = ([] for _ in range(5))  # type: ignore[var-annotated]
        for number, span, gradients in stock_gradients:
            if self.infos[number].is_filler:
                continue
            if number in computed and (used_gradients := computed[number].gradients) is not None:
                expected.append(gradients)
                used.append(used_gradients)
            else:
                (masked if self.infos[number].is_masked else dropped).append(gradients)
            if self.trims_head:
                prompts.append(losses.outside(span, gradients))
        faults = Objections()
        if not losses.are_close(expected, used):
            faults |= Objections(repack=loss_probe.depends_on_micro_batch(name))
        if not losses.is_zero(masked):
            faults |= Objections(drop_masked=Incompatible(f"{name} has a gradient where the loss mask is empty"))
        if not losses.is_zero(dropped):
            faults |= Objections(drop_zero_advantage=loss_probe.has_gradient_without_advantage(name))
        if not losses.is_zero(prompts):
            faults |= Objections(trim_head=loss_probe.reads_prompts(name))
        return faults

    def _outputs_of(self, numbers: list[int], micro_batch: MicroBatch, computed: dict[int, Computed]) -> list[Outputs]:
        """Return the model's outputs for one of stock's micro-batches. A filler's are zeros, as in stock.

        With `skip.sample` below 1, a sample may have had no forward pass. It gets its old log-probs and a mean entropy.
        """
        if all(number in computed for number in numbers):
            return [computed[number].outputs for number in numbers]
        old_log_probs, spans = self.adapter.old_log_probs(micro_batch), self.adapter.response_spans(micro_batch)
        outputs = []
        for index, (number, length) in enumerate(zip(numbers, self.adapter.output_lengths(micro_batch), strict=True)):
            if number in computed:
                outputs.append(computed[number].outputs)
                continue
            estimate = {name: like.new_zeros(length, *like.shape[1:]) for name, like in self._example.items()}
            outputs.append(estimate)
            if old_log_probs and LOG_PROBS in estimate and not self.infos[number].is_filler:
                response = estimate[LOG_PROBS][spans[index]]
                response.copy_(old_log_probs[index][len(old_log_probs[index]) - len(response) :].nan_to_num())
                if ENTROPY in estimate:
                    estimate[ENTROPY][spans[index]] = self._mean_entropy(computed)
        return outputs

    def _mean_entropy(self, computed: dict[int, Computed]) -> float:
        """Return the mean entropy of this rank's forward-only samples, or if there are none, of all that ran."""
        if self._entropy is None:
            spans = itertools.chain(*map(self.adapter.response_spans, self.stock))
            pairs = [
                (computed[n], span)
                for n, span in zip(itertools.chain(*self.stock_numbers), spans, strict=True)
                if n in computed
            ]
            chosen = [pair for pair in pairs if pair[0].gradients is None] or pairs
            values = [sample.outputs[ENTROPY][span] for sample, span in chosen]
            self._entropy = float(sum(part.sum() for part in values)) / max(sum(map(len, values)), 1)
        return self._entropy


def _on(device: torch.device, outputs: Outputs) -> Outputs:
    return {name: values.to(device) for name, values in outputs.items()}
