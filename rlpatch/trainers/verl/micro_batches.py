"""verl's micro-batches: padded ones in the workers before 0.8, and nested ones in the engines.

Both classes are a `rlpatch.batching.interfaces.BatchAdapter`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch.batching.constraints import unknown_code
from rlpatch.batching.interfaces import ENTROPY, LOG_PROBS, ForwardStep, Loss, MicroBatch, Sample, SampleInfo
from rlpatch.core import Incompatible
from rlpatch.core.bindings import swapped
from rlpatch.trainers import results
from rlpatch.trainers.results import rows_of
from rlpatch.trainers.torch import on_device

if TYPE_CHECKING:
    from torch import Tensor

    from rlpatch.batching.interfaces import Outputs

ALGORITHMS = "verl.trainer.ppo.core_algos"
LOSS_MODULES = (ALGORITHMS, "verl.workers.actor.megatron_actor")
IMAGES, IMAGE_INDEX, WIDTH = "multi_modal_inputs", "multi_modal_inputs_idx", "forced_max_seqlen"
BARE = ""  # the key of an output that is a tensor by itself, as a critic's is


def _infos(lengths: list[int], responses: list[int], micro_batch: MicroBatch, training: bool) -> list[SampleInfo]:
    if not (training and "advantages" in micro_batch and "response_mask" in micro_batch):
        return list(map(SampleInfo, lengths, responses))
    masks, advantages = rows_of(micro_batch["response_mask"]), rows_of(micro_batch["advantages"])
    is_masked = [not mask.any() for mask in masks]
    is_zero = [not (own * mask).any() for own, mask in zip(advantages, masks, strict=True)]
    return list(map(SampleInfo, lengths, responses, is_masked, is_zero))


def _attended_response_lengths(micro_batch: MicroBatch) -> list[int]:
    return list(micro_batch["attention_mask"][:, -micro_batch["responses"].shape[1] :].sum(-1).tolist())


@dataclass(frozen=True)
class _Common:
    training: bool
    computes_entropy: bool

    def copy(self, micro_batch: MicroBatch) -> MicroBatch:
        copy = micro_batch.copy()
        for key, value in micro_batch.items():
            if isinstance(value, sys.modules["torch"].Tensor):
                copy[key] = on_device(value)
        return copy

    def replay_blocker(self, loss: Loss, output: Any, micro_batch: MicroBatch) -> Incompatible | None:
        if not (isinstance(loss, functools.partial) and "data" in loss.keywords):
            return unknown_code("the forward step returns its loss in a form that rlpatch does not know")
        for name, value in (output if isinstance(output, dict) else {BARE: output}).items():
            if not (isinstance(value, sys.modules["torch"].Tensor) and self._has_tokens(value, micro_batch)):
                return unknown_code(f"the model's output {name!r} is not a value for each token")
        return None

    def _has_tokens(self, output: Tensor, micro_batch: MicroBatch) -> bool:
        raise NotImplementedError

    def outputs(self, loss: Loss, output: Any, micro_batch: MicroBatch) -> list[Outputs]:
        columns = {
            name: rows_of(value) for name, value in (output if isinstance(output, dict) else {BARE: output}).items()
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def evaluate(self, loss: Loss, micro_batch: MicroBatch, outputs: list[Outputs]) -> tuple[Any, ...]:
        names = [name for name in outputs[0] if name != ENTROPY or self.computes_entropy]
        joined = {name: self._joined([own[name] for own in outputs], micro_batch) for name in names}
        return loss(joined.get(BARE, joined), data=micro_batch)

    def _joined(self, rows: list[Tensor], micro_batch: MicroBatch) -> Tensor:
        raise NotImplementedError

    def _response_lengths(self, micro_batch: MicroBatch) -> list[int]:
        raise NotImplementedError

    def old_log_probs(self, micro_batch: MicroBatch) -> list[Tensor]:
        if "old_log_probs" not in micro_batch:
            return []
        rows = zip(rows_of(micro_batch["old_log_probs"]), self._response_lengths(micro_batch), strict=True)
        return [row[:length] for row, length in rows]

    def split_result(self, result: Any, count: int) -> list[Any]:
        return results.split_result(result, count)

    def join_results(self, like: Any, by_sample: list[list[Any]]) -> list[Any]:
        return results.join_results(like, by_sample)


@dataclass(frozen=True)
class Padded(_Common):
    """Each micro-batch's loss is its own mean, and Megatron takes the mean of those."""

    modes: tuple[str, ...]  # that the loss may be reduced by
    is_critic: bool = False

    def describe(self, micro_batch: MicroBatch) -> list[SampleInfo]:
        lengths = micro_batch["attention_mask"].sum(-1).tolist()
        return _infos(lengths, self._response_lengths(micro_batch), micro_batch, self.training)

    def _response_lengths(self, micro_batch: MicroBatch) -> list[int]:
        return _attended_response_lengths(micro_batch)

    def token_ids(self, micro_batch: MicroBatch) -> list[Any]:
        ids, attended = (micro_batch[key].cpu().numpy() for key in ("input_ids", "attention_mask"))
        return [row[mask.astype(bool)] for row, mask in zip(ids, attended, strict=True)]

    def images(self, micro_batch: MicroBatch) -> list[Any]:
        if IMAGES not in micro_batch:
            return []
        return [micro_batch[IMAGES][index] for index in micro_batch[IMAGE_INDEX].tolist()]

    def split(self, micro_batch: MicroBatch, count: int) -> list[Sample]:
        columns = {key: value.unbind() for key, value in micro_batch.items() if key not in (IMAGES, IMAGE_INDEX)}
        if images := self.images(micro_batch):
            columns[IMAGES] = images
        weights = {mode: self._weights(micro_batch, mode) for mode in self.modes if self.training}
        return [
            Sample(
                {key: own[row] for key, own in columns.items()},
                {mode: own[row] / count for mode, own in weights.items()},
            )
            for row in range(len(micro_batch))
        ]

    def _weights(self, micro_batch: MicroBatch, mode: str) -> list[float]:
        """Of each sample's tokens, as the gradient of verl's own reduction. Releases differ over masked samples."""
        import torch

        width = micro_batch["responses"].shape[1]
        mask = (
            (micro_batch["attention_mask"][:, -width:] if self.is_critic else micro_batch["response_mask"]).cpu().bool()
        )
        with torch.enable_grad():
            losses = torch.zeros(mask.shape, dtype=torch.float64, requires_grad=True)
            (gradient,) = torch.autograd.grad(sys.modules[ALGORITHMS].agg_loss(losses, mask, mode), losses)
        return list(gradient.where(mask, 0).amax(-1).tolist())

    def collate(self, samples: list[Sample], count: int, like: MicroBatch, *, is_whole: bool = False) -> MicroBatch:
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
        def reduce(loss_mat: Tensor, loss_mask: Tensor, loss_agg_mode: str, **_: object) -> Tensor:
            sums = loss_mat.where(loss_mask.bool(), 0).float().sum(-1)
            return sums @ sums.new_tensor([count * sample.origin[loss_agg_mode] for sample in samples])

        with contextlib.ExitStack() as stack:
            for module in filter(None, map(sys.modules.get, LOSS_MODULES)):
                stack.enter_context(swapped(module, "agg_loss", reduce))
            yield

    def num_counted_tokens(self, micro_batch: MicroBatch) -> int:
        raise NotImplementedError("these workers do not count tokens for Megatron")

    def _has_tokens(self, output: Tensor, micro_batch: MicroBatch) -> bool:
        return bool(output.shape[:2] == micro_batch["input_ids"].shape)

    def _joined(self, rows: list[Tensor], micro_batch: MicroBatch) -> Tensor:
        import torch

        return torch.stack(rows)

    def response_spans(self, micro_batch: MicroBatch) -> list[slice]:
        start = micro_batch["input_ids"].shape[1] - micro_batch["responses"].shape[1] - 1
        return [slice(start, start + length) for length in self._response_lengths(micro_batch)]

    def output_lengths(self, micro_batch: MicroBatch) -> list[int]:
        return [micro_batch["input_ids"].shape[1]] * len(micro_batch)

    def with_entropy(self, forward_step: ForwardStep) -> ForwardStep:
        """The forward step and the loss share that setting, as a variable of the method that made them."""
        step: Any = forward_step
        cell = step.__closure__[step.__code__.co_freevars.index("calculate_entropy")]

        def step_with_entropy(*args: Any, **kwargs: Any) -> Any:
            stocks, cell.cell_contents = cell.cell_contents, True
            try:
                return forward_step(*args, **kwargs)
            finally:
                cell.cell_contents = stocks

        return step_with_entropy

    def response_log_probs(self, result: Any, micro_batch: MicroBatch) -> list[Tensor]:
        if self.training or not (found := results.row_tensors(result)):
            return []
        lengths = self._response_lengths(micro_batch)
        if found[0].shape[1] == micro_batch["responses"].shape[1]:
            return [row[:length] for row, length in zip(found[0], lengths, strict=True)]
        return [row[span] for row, span in zip(found[0], self.response_spans(micro_batch), strict=True)]


@dataclass(frozen=True)
class Nested(_Common):
    """The loss divides by the whole mini-batch's counts, so samples need no weights."""

    context_ranks: int

    def describe(self, micro_batch: MicroBatch) -> list[SampleInfo]:
        return _infos(self.output_lengths(micro_batch), self._response_lengths(micro_batch), micro_batch, self.training)

    def output_lengths(self, micro_batch: MicroBatch) -> list[int]:
        return list(micro_batch["input_ids"].offsets().diff().tolist())

    def _response_lengths(self, micro_batch: MicroBatch) -> list[int]:
        responses = micro_batch.get("responses", None)
        if responses is None:
            return [length - 1 for length in self.output_lengths(micro_batch)]
        return (
            list(responses.offsets().diff().tolist())
            if responses.is_nested
            else _attended_response_lengths(micro_batch)
        )

    def token_ids(self, micro_batch: MicroBatch) -> list[Any]:
        return [row.cpu().numpy() for row in rows_of(micro_batch["input_ids"])]

    def images(self, micro_batch: MicroBatch) -> list[Any]:
        images = micro_batch.get(IMAGES, None)
        return [] if images is None else list(images.tolist())

    def split(self, micro_batch: MicroBatch, count: int) -> list[Sample]:
        from tensordict import NonTensorData, NonTensorStack

        columns = {
            key: value.tolist() if isinstance(value, NonTensorStack) else rows_of(value)
            for key, value in micro_batch.items()
            if not isinstance(value, NonTensorData)
        }
        origin = {WIDTH: micro_batch[WIDTH]} if WIDTH in micro_batch else {}
        return [Sample({key: own[row] for key, own in columns.items()}, origin) for row in range(len(micro_batch))]

    def collate(self, samples: list[Sample], count: int, like: MicroBatch, *, is_whole: bool = False) -> MicroBatch:
        from tensordict import NonTensorData

        shared = {"num_micro_batch": count}
        if WIDTH in like:
            shared[WIDTH] = max(sample.origin[WIDTH] for sample in samples)
        columns = {}
        for key, own in like.items():
            if isinstance(own, NonTensorData):
                columns[key] = NonTensorData(shared.get(key, own.data))
            else:
                columns[key] = _column([sample.fields[key] for sample in samples], own)
        return type(like)(columns, batch_size=len(samples))

    def stock_weights(self, samples: list[Sample], count: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def num_counted_tokens(self, micro_batch: MicroBatch) -> int:
        attended = micro_batch.get("attention_mask", None)
        return int(micro_batch["input_ids"].offsets()[-1] if attended is None else attended.sum()) // self.context_ranks

    def _has_tokens(self, output: Any, micro_batch: MicroBatch) -> bool:
        return bool(output.is_nested and output.offsets().diff().tolist() == self.output_lengths(micro_batch))

    def _joined(self, rows: list[Tensor], micro_batch: MicroBatch) -> Tensor:
        return _jagged(rows, ragged=1)

    def response_spans(self, micro_batch: MicroBatch) -> list[slice]:
        pairs = zip(self.output_lengths(micro_batch), self._response_lengths(micro_batch), strict=True)
        return [slice(length - 1 - response, length - 1) for length, response in pairs]

    def with_entropy(self, forward_step: ForwardStep) -> ForwardStep:
        from tensordict import NonTensorData

        def step_with_entropy(iterator: Iterator[MicroBatch], *args: Any, **kwargs: Any) -> Any:
            micro_batch = next(iterator).copy()
            micro_batch["calculate_entropy"] = NonTensorData(True)
            return forward_step(iter([micro_batch]), *args, **kwargs)

        return step_with_entropy

    def response_log_probs(self, result: Any, micro_batch: MicroBatch) -> list[Tensor]:
        if not (outputs := result.get("model_output")):
            return []
        rows = rows_of(outputs[LOG_PROBS if LOG_PROBS in outputs else min(outputs)])
        return [row[span] for row, span in zip(rows, self.response_spans(micro_batch), strict=True)]


def _column(parts: list[Any], like: Any) -> Any:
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
