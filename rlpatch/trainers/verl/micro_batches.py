"""Adapt verl's micro-batches to the batch pipeline: padded ones in the legacy workers, and nested ones in the engines.

Both classes implement `rlpatch.batching.interfaces.BatchAdapter`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch.batching.interfaces import (
    ENTROPY,
    LOG_PROBS,
    ForwardStep,
    Loss,
    LossResult,
    ModelOutput,
    Sample,
    SampleInfo,
)
from rlpatch.batching.objections import unknown_code
from rlpatch.core import Incompatible
from rlpatch.core.bindings import swapped
from rlpatch.trainers import results
from rlpatch.trainers.results import rows_of
from rlpatch.trainers.torch import on_device

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from tensordict import NonTensorStack, TensorDict
    from torch import Tensor

    from rlpatch.batching.interfaces import Outputs

ALGORITHMS = "verl.trainer.ppo.core_algos"
LOSS_MODULES = (ALGORITHMS, "verl.workers.actor.megatron_actor")
IMAGES, IMAGE_INDEX, WIDTH = "multi_modal_inputs", "multi_modal_inputs_idx", "forced_max_seqlen"
BARE = ""  # the key of an output that is a tensor by itself, as a critic's is


def _infos(lengths: list[int], responses: list[int], micro_batch: TensorDict, training: bool) -> list[SampleInfo]:
    """Return each sample's info. In training that says whether it is masked, and whether it is zero-advantage."""
    if not (training and "advantages" in micro_batch and "response_mask" in micro_batch):
        return list(map(SampleInfo, lengths, responses))
    masks, advantages = rows_of(micro_batch["response_mask"]), rows_of(micro_batch["advantages"])
    is_masked = [not mask.any() for mask in masks]
    is_zero = [not (values * mask).any() for values, mask in zip(advantages, masks, strict=True)]
    return list(map(SampleInfo, lengths, responses, is_masked, is_zero))


def _by_name(output: ModelOutput) -> dict[str, Tensor]:
    return output if isinstance(output, dict) else {BARE: output}


def _attended_response_lengths(micro_batch: TensorDict) -> list[int]:
    return list(micro_batch["attention_mask"][:, -micro_batch["responses"].shape[1] :].sum(-1).tolist())


@dataclass(frozen=True)
class _Common:
    """What the padded and the nested format have in common."""

    training: bool
    computes_entropy: bool

    def copy(self, micro_batch: TensorDict) -> TensorDict:
        """Return a shallow copy of the micro-batch, with its tensors on the device."""
        copy = micro_batch.copy()
        for key, value in micro_batch.items():
            if isinstance(value, sys.modules["torch"].Tensor):
                copy[key] = on_device(value)
        return copy

    def replay_blocker(self, loss: Loss, output: ModelOutput, micro_batch: TensorDict) -> Incompatible | None:
        """Return an objection unless the loss takes its micro-batch as `data`, and every output is per token."""
        if not (isinstance(loss, functools.partial) and "data" in loss.keywords):
            return unknown_code("the forward step returns its loss in a form that rlpatch does not know")
        for name, value in _by_name(output).items():
            if not (isinstance(value, sys.modules["torch"].Tensor) and self._has_tokens(value, micro_batch)):
                return unknown_code(f"the model's output {name!r} is not a value for each token")
        return None

    def _has_tokens(self, output: Tensor, micro_batch: TensorDict) -> bool:
        raise NotImplementedError

    def outputs(self, loss: Loss, output: ModelOutput, micro_batch: TensorDict) -> list[Outputs]:
        """Split each of the model's outputs by sample. verl's forward step has computed the log-probs already."""
        columns = {name: rows_of(value) for name, value in _by_name(output).items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def evaluate(self, loss: Loss, micro_batch: TensorDict, outputs: list[Outputs]) -> tuple[Any, ...]:
        """Call the loss on the samples' outputs, joined again. It gets the entropy only if it would in stock."""
        names = [name for name in outputs[0] if name != ENTROPY or self.computes_entropy]
        joined = {name: self._joined([sample[name] for sample in outputs], micro_batch) for name in names}
        return loss(joined.get(BARE, joined), data=micro_batch)

    def _joined(self, rows: list[Tensor], micro_batch: TensorDict) -> Tensor:
        raise NotImplementedError

    def _response_lengths(self, micro_batch: TensorDict) -> list[int]:
        raise NotImplementedError

    def old_log_probs(self, micro_batch: TensorDict) -> list[Tensor]:
        """Return a view of each sample's `old_log_probs` without padding, or nothing if the micro-batch has none."""
        if "old_log_probs" not in micro_batch:
            return []
        rows = zip(rows_of(micro_batch["old_log_probs"]), self._response_lengths(micro_batch), strict=True)
        return [row[:length] for row, length in rows]

    def split_result(self, result: LossResult, count: int) -> list[list[Tensor]]:
        """Return each sample's rows of the tensors in a forward-only result."""
        return results.split_result(result, count)

    def join_results(self, like: LossResult, by_sample: list[list[list[Tensor] | None]]) -> list[LossResult]:
        """Rebuild the results of stock's micro-batches from their samples' rows."""
        return results.join_results(like, by_sample)


@dataclass(frozen=True)
class Padded(_Common):
    """The legacy workers' format. Each micro-batch's loss is its own mean, and Megatron takes the mean of those."""

    modes: tuple[str, ...]  # the values of `loss_agg_mode` that the loss may use
    is_critic: bool = False

    def describe(self, micro_batch: TensorDict) -> list[SampleInfo]:
        """Return each sample's info, with its lengths counted from the attention mask."""
        lengths = micro_batch["attention_mask"].sum(-1).tolist()
        return _infos(lengths, self._response_lengths(micro_batch), micro_batch, self.training)

    def _response_lengths(self, micro_batch: TensorDict) -> list[int]:
        return _attended_response_lengths(micro_batch)

    def token_ids(self, micro_batch: TensorDict) -> list[NDArray[Any]]:
        """Return each sample's `input_ids` under its attention mask."""
        ids, attended = (micro_batch[key].cpu().numpy() for key in ("input_ids", "attention_mask"))
        return [row[mask.astype(bool)] for row, mask in zip(ids, attended, strict=True)]

    def images(self, micro_batch: TensorDict) -> list[Mapping[str, Tensor] | None]:
        """Return each sample's inputs to the vision tower, which verl keeps for the whole mini-batch, by index."""
        if IMAGES not in micro_batch:
            return []
        return [micro_batch[IMAGES][index] for index in micro_batch[IMAGE_INDEX].tolist()]

    def split(self, micro_batch: TensorDict, count: int) -> list[Sample]:
        """Return the samples. In training, each has the loss weight that this micro-batch gives it in each mode."""
        columns = {key: value.unbind() for key, value in micro_batch.items() if key not in (IMAGES, IMAGE_INDEX)}
        if images := self.images(micro_batch):
            columns[IMAGES] = images
        weights = {mode: self._weights(micro_batch, mode) for mode in self.modes if self.training}
        return [
            Sample(
                {key: column[index] for key, column in columns.items()},
                {mode: column[index] / count for mode, column in weights.items()},
            )
            for index in range(len(micro_batch))
        ]

    def _weights(self, micro_batch: TensorDict, mode: str) -> list[float]:
        """Return the weight of each sample's tokens, as the gradient of verl's own `agg_loss`.

        It is measured, since releases differ over masked samples.
        """
        import torch

        width = micro_batch["responses"].shape[1]
        mask = micro_batch["attention_mask"][:, -width:] if self.is_critic else micro_batch["response_mask"]
        mask = mask.cpu().bool()
        with torch.enable_grad():
            losses = torch.zeros(mask.shape, dtype=torch.float64, requires_grad=True)
            (gradient,) = torch.autograd.grad(sys.modules[ALGORITHMS].agg_loss(losses, mask, mode), losses)
        return list(gradient.where(mask, 0).amax(-1).tolist())

    def collate(self, samples: list[Sample], count: int, like: TensorDict, *, is_whole: bool = False) -> TensorDict:
        """Stack the samples into a micro-batch. All are as wide as the whole batch, so they need no more padding."""
        import numpy
        import torch

        keys = [key for key in samples[0].fields if key != IMAGES]
        tensors = {key: torch.stack([sample.fields[key].to(like[key].device) for sample in samples]) for key in keys}
        joined = type(like)(tensors, batch_size=len(samples))
        if IMAGES in samples[0].fields:
            joined[IMAGES] = numpy.array([sample.fields[IMAGES] for sample in samples], dtype=object)
            joined[IMAGE_INDEX] = torch.arange(len(samples))
        return joined

    @contextlib.contextmanager
    def stock_weights(self, samples: list[Sample], count: int) -> Iterator[None]:
        """Return a context in which `agg_loss` is a sum, weighted as `split` recorded for these samples."""

        def reduce(loss_mat: Tensor, loss_mask: Tensor, loss_agg_mode: str, **_: object) -> Tensor:
            sums = loss_mat.where(loss_mask.bool(), 0).float().sum(-1)
            return sums @ sums.new_tensor([count * sample.origin[loss_agg_mode] for sample in samples])

        with contextlib.ExitStack() as stack:
            for module in filter(None, map(sys.modules.get, LOSS_MODULES)):
                stack.enter_context(swapped(module, "agg_loss", reduce))
            yield

    def num_counted_tokens(self, micro_batch: TensorDict) -> int:
        """Raise NotImplementedError, since the legacy workers' loss gives Megatron no token count."""
        raise NotImplementedError("these workers do not count tokens for Megatron")

    def _has_tokens(self, output: Tensor, micro_batch: TensorDict) -> bool:
        return bool(output.shape[:2] == micro_batch["input_ids"].shape)

    def _joined(self, rows: list[Tensor], micro_batch: TensorDict) -> Tensor:
        import torch

        return torch.stack(rows)

    def response_spans(self, micro_batch: TensorDict) -> list[slice]:
        """Return the positions that predict each response. All responses start in the same column."""
        start = micro_batch["input_ids"].shape[1] - micro_batch["responses"].shape[1] - 1
        return [slice(start, start + length) for length in self._response_lengths(micro_batch)]

    def output_lengths(self, micro_batch: TensorDict) -> list[int]:
        """Return the padded width, once for each sample."""
        return [micro_batch["input_ids"].shape[1]] * len(micro_batch)

    def with_entropy(self, forward_step: ForwardStep) -> ForwardStep:
        """Return a forward step that also computes the entropy.

        The forward step and the loss share `calculate_entropy` as a closure variable, so it is set only during the
        step.
        """
        step: Any = forward_step
        cell = step.__closure__[step.__code__.co_freevars.index("calculate_entropy")]

        def step_with_entropy(*args: Any, **kwargs: Any) -> Any:
            stock_value, cell.cell_contents = cell.cell_contents, True
            try:
                return forward_step(*args, **kwargs)
            finally:
                cell.cell_contents = stock_value

        return step_with_entropy

    def response_log_probs(self, result: LossResult, micro_batch: TensorDict) -> list[Tensor]:
        """Return each response's log-probs from a forward-only result, which may hold the prompts' too."""
        if self.training or not (tensors := results.sample_tensors(result)):
            return []
        lengths = self._response_lengths(micro_batch)
        if tensors[0].shape[1] == micro_batch["responses"].shape[1]:
            return [row[:length] for row, length in zip(tensors[0], lengths, strict=True)]
        return [row[span] for row, span in zip(tensors[0], self.response_spans(micro_batch), strict=True)]


@dataclass(frozen=True)
class Nested(_Common):
    """The engines' format. The loss divides by the whole mini-batch's counts, so samples need no weights."""

    context_ranks: int

    def describe(self, micro_batch: TensorDict) -> list[SampleInfo]:
        """Return each sample's info, with its lengths read from the nested tensors' offsets."""
        return _infos(self.output_lengths(micro_batch), self._response_lengths(micro_batch), micro_batch, self.training)

    def output_lengths(self, micro_batch: TensorDict) -> list[int]:
        """Return each sample's number of tokens, since nested outputs have no padding."""
        return list(micro_batch["input_ids"].offsets().diff().tolist())

    def _response_lengths(self, micro_batch: TensorDict) -> list[int]:
        responses = micro_batch.get("responses", None)
        if responses is None:
            return [length - 1 for length in self.output_lengths(micro_batch)]
        if responses.is_nested:
            return list(responses.offsets().diff().tolist())
        return _attended_response_lengths(micro_batch)

    def token_ids(self, micro_batch: TensorDict) -> list[NDArray[Any]]:
        """Return each sample's `input_ids`, on the host."""
        return [row.cpu().numpy() for row in rows_of(micro_batch["input_ids"])]

    def images(self, micro_batch: TensorDict) -> list[Mapping[str, Tensor] | None]:
        """Return each sample's `multi_modal_inputs`, or nothing for a batch of text."""
        images = micro_batch.get(IMAGES, None)
        return [] if images is None else list(images.tolist())

    def split(self, micro_batch: TensorDict, count: int) -> list[Sample]:
        """Return the samples, without the values that the whole micro-batch has in common."""
        from tensordict import NonTensorData, NonTensorStack

        columns = {
            key: value.tolist() if isinstance(value, NonTensorStack) else rows_of(value)
            for key, value in micro_batch.items()
            if not isinstance(value, NonTensorData)
        }
        origin = {WIDTH: micro_batch[WIDTH]} if WIDTH in micro_batch else {}
        return [
            Sample({key: column[index] for key, column in columns.items()}, origin) for index in range(len(micro_batch))
        ]

    def collate(self, samples: list[Sample], count: int, like: TensorDict, *, is_whole: bool = False) -> TensorDict:
        """Join the samples into a micro-batch, with the common values of `like` and the new count."""
        from tensordict import NonTensorData

        shared = {"num_micro_batch": count}
        if WIDTH in like:
            shared[WIDTH] = max(sample.origin[WIDTH] for sample in samples)
        columns = {}
        for key, column in like.items():
            if isinstance(column, NonTensorData):
                columns[key] = NonTensorData(shared.get(key, column.data))
            else:
                columns[key] = _column([sample.fields[key] for sample in samples], column)
        return type(like)(columns, batch_size=len(samples))

    def stock_weights(self, samples: list[Sample], count: int) -> contextlib.AbstractContextManager[None]:
        """Return a context that does nothing, since a sample's weight does not depend on its micro-batch."""
        return contextlib.nullcontext()

    def num_counted_tokens(self, micro_batch: TensorDict) -> int:
        """Return the micro-batch's tokens on one CP rank, as the engine counts them for Megatron."""
        attended = micro_batch.get("attention_mask", None)
        return int(micro_batch["input_ids"].offsets()[-1] if attended is None else attended.sum()) // self.context_ranks

    def _has_tokens(self, output: Tensor, micro_batch: TensorDict) -> bool:
        return bool(output.is_nested and output.offsets().diff().tolist() == self.output_lengths(micro_batch))

    def _joined(self, rows: list[Tensor], micro_batch: TensorDict) -> Tensor:
        return _jagged(rows, ragged=1)

    def response_spans(self, micro_batch: TensorDict) -> list[slice]:
        """Return the positions that predict each response, which end one before the sample does."""
        pairs = zip(self.output_lengths(micro_batch), self._response_lengths(micro_batch), strict=True)
        return [slice(length - 1 - response, length - 1) for length, response in pairs]

    def with_entropy(self, forward_step: ForwardStep) -> ForwardStep:
        """Return a forward step that sets `calculate_entropy` in a copy of its micro-batch."""
        from tensordict import NonTensorData

        def step_with_entropy(iterator: Iterator[TensorDict], *args: Any, **kwargs: Any) -> Any:
            micro_batch = next(iterator).copy()
            micro_batch["calculate_entropy"] = NonTensorData(True)
            return forward_step(iter([micro_batch]), *args, **kwargs)

        return step_with_entropy

    def response_log_probs(self, result: LossResult, micro_batch: TensorDict) -> list[Tensor]:
        """Return each response's log-probs, or a critic's values, from a result that has the model's output."""
        if not (outputs := result.get("model_output")):
            return []
        rows = rows_of(outputs[LOG_PROBS if LOG_PROBS in outputs else min(outputs)])
        return [row[span] for row, span in zip(rows, self.response_spans(micro_batch), strict=True)]


def _column(parts: list[Any], like: Tensor | NonTensorStack) -> Tensor | NonTensorStack:
    import torch
    from tensordict import NonTensorData, NonTensorStack

    if isinstance(like, NonTensorStack):
        return NonTensorStack(*map(NonTensorData, parts))
    parts = [part.to(like.device) for part in parts]
    return _jagged(parts, like._ragged_idx) if like.is_nested else torch.stack(parts)


def _jagged(parts: list[Tensor], ragged: int) -> Tensor:
    import torch

    lengths = [part.shape[ragged - 1] for part in parts]
    offsets = torch.tensor([0, *lengths], device=parts[0].device).cumsum(0)
    values = torch.cat(parts, ragged - 1)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=ragged, max_seqlen=max(lengths))
