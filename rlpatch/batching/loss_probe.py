"""Learn what a loss allows by calling it, with no table of names.

It is first watched on real outputs. Only a loss that keeps nothing and writes nothing is then called on variations of
them. The answers spare a wasted pass, and are not what safety rests on: every repacked pass is checked again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rlpatch.batching import loss as losses
from rlpatch.batching.interfaces import LOG_PROBS, BatchAdapter, Loss, MicroBatch, Sample
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.batching.side_effects import Observer, SideEffectError
from rlpatch.core import Incompatible
from rlpatch.core.errors import is_out_of_memory
from rlpatch.core.messages import muted

if TYPE_CHECKING:
    from rlpatch.batching.interfaces import Outputs

SPREADS = (1e-4, 0.1, 2.0)  # of the log-probs: inside the narrowest clip range, inside the usual one, and beyond it
ADVANTAGES = (1.0, -0.5, 0.0, 0.0)  # of the four samples that the loss is tried on
REPACKED = ([0, 2], [1], [3])  # those four samples, in other micro-batches


def has_gradient_without_advantage(loss: str) -> Incompatible:
    """Return the objection to dropping zero-advantage samples under the loss with this name."""
    return Incompatible(f"{loss} has a gradient where the advantages are zero, as with a KL loss or an entropy bonus")


def depends_on_micro_batch(loss: str) -> Incompatible:
    """Return the objection to repacking samples under the loss with this name."""
    return Incompatible(f"in {loss}, a sample's gradient depends on the others in its micro-batch")


def reads_prompts(loss: str) -> Incompatible:
    """Return the objection to leaving out the prompts' logits under the loss with this name."""
    return Incompatible(f"{loss} reads the log-probs of the prompts")


def probe_loss(
    adapter: BatchAdapter, loss: Loss, samples: Sequence[tuple[Sample, Outputs]], like: MicroBatch
) -> Objections:
    """Return what the loss allows, given two samples and the model's outputs for each."""
    observer, name = Observer(), losses.name_of(loss)
    try:
        for sample, outputs in samples:
            micro_batch = adapter.copy(adapter.collate([sample], 1, like))
            with muted(), observer.watching(may_stop=True):
                adapter.evaluate(loss, micro_batch, [outputs])
    except SideEffectError:
        pass
    except Exception as error:
        if is_out_of_memory(error):
            raise
        observer.was_stopped = True
        observer.side_effect = f"{name} needs the trainer's own micro-batches ({type(error).__name__}: {error})"
    finally:
        observer.restore()
    if observer.side_effect:
        return Objections(rerun=unknown_code(observer.side_effect))
    if observer.randomness:
        why = Incompatible(f"{observer.randomness} draws random numbers")
        return Objections(rebalance=why, trim_head=why)
    name = observer.first_own_function or name
    try:
        with muted():
            by_spread = [_vary(adapter, loss, name, [*samples, *samples], like, spread) for spread in SPREADS]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Objections(replay_loss=unknown_code(f"{name} cannot be called on other micro-batches ({error})"))
    return by_spread[0] | by_spread[1] | by_spread[2]


def _vary(
    adapter: BatchAdapter,
    loss: Loss,
    name: str,
    pairs: Sequence[tuple[Sample, Outputs]],
    like: MicroBatch,
    spread: float,
) -> Objections:
    """Return the shortcuts that change the loss's gradient, with random noise of size `spread` on the log-probs."""
    import torch

    generator = torch.Generator().manual_seed(0)

    def moved(values: Outputs) -> Outputs:
        key = LOG_PROBS if LOG_PROBS in values else next(iter(values))
        return values | {
            key: values[key] - spread * torch.randn(values[key].shape, generator=generator).to(values[key])
        }

    def differentiate(micro_batch: MicroBatch, outputs: Sequence[Outputs], count: int) -> losses.Evaluation:
        return losses.differentiate(adapter, loss, adapter.copy(micro_batch), outputs, count)

    outputs = [moved(values) for _, values in pairs]
    stock = adapter.collate(
        [_with_advantage(sample, value) for (sample, _), value in zip(pairs, ADVANTAGES, strict=True)], 1, like
    )
    expected, spans, objections = differentiate(stock, outputs, 1), adapter.response_spans(stock), Objections()
    if not losses.is_zero(expected.gradients[2:]):
        objections |= Objections(drop_zero_advantage=has_gradient_without_advantage(name))

    samples, repacked = adapter.split(stock, 1), dict[int, "Outputs"]()
    for indices in REPACKED:
        group = [samples[index] for index in indices]
        with adapter.stock_weights(group, len(REPACKED)):
            micro_batch = adapter.collate(group, len(REPACKED), like)
            gradients = differentiate(micro_batch, [outputs[index] for index in indices], len(REPACKED)).gradients
        repacked.update(zip(indices, gradients, strict=True))
    if not losses.are_close(expected.gradients, [repacked[index] for index in range(len(samples))]):
        objections |= Objections(repack=depends_on_micro_batch(name))

    other_prompts = [_with_other_prompt(values, span) for values, span in zip(outputs, spans, strict=True)]
    before, after = (
        losses.numbers_in(evaluation.result) for evaluation in (expected, differentiate(stock, other_prompts, 1))
    )
    metrics_move = any(first != second and not math.isnan(first) for first, second in zip(before, after, strict=True))
    if metrics_move or not losses.is_zero(list(map(losses.outside, spans, expected.gradients))):
        objections |= Objections(trim_head=reads_prompts(name))
    return objections


def _with_advantage(sample: Sample, value: float) -> Sample:
    if (advantages := sample.fields.get("advantages")) is None:
        return sample
    return replace(sample, fields=sample.fields | {"advantages": advantages.new_full(advantages.shape, value)})


def _with_other_prompt(outputs: Outputs, span: slice) -> Outputs:
    changed = {name: values - 1 if values.is_floating_point() else values for name, values in outputs.items()}
    for name, values in changed.items():
        values[span] = outputs[name][span]
    return changed
