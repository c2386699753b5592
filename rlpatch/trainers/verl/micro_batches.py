"""verl's micro-batches: padded ones in the workers before 0.8, and nested ones in the engines."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlpatch.core.bindings import swapped
from rlpatch.planning.regrouping import Outline
from rlpatch.seams import Row
from rlpatch.trainers.results import image_patches, tensors_as_stock, tensors_by_row, with_images

ALGORITHMS = "verl.trainer.ppo.core_algos"
LOSS_MODULES = (ALGORITHMS, "verl.workers.actor.megatron_actor", "verl.workers.utils.losses")
IMAGES, IMAGE_INDEX, WIDTH = "multi_modal_inputs", "multi_modal_inputs_idx", "forced_max_seqlen"


def _rows_of(tensor: Any) -> list[Any]:
    """`unbind` goes through a nested tensor's Python dispatch for every row."""
    if tensor.is_nested and tensor.dim() == 2:
        return list(tensor.values().split(tensor.offsets().diff().tolist()))
    return list(tensor.unbind())


def _outlines(lengths: list[int], scored: list[int], masks: Any, micro_batch: Any, images: Any) -> list[Outline]:
    counted, dead = [0] * len(lengths), [False] * len(lengths)
    if masks is not None and "advantages" in micro_batch:
        masks, advantages = _rows_of(masks), _rows_of(micro_batch["advantages"])
        counted = [int(mask.count_nonzero()) for mask in masks]
        dead = [not (each * mask).any() for each, mask in zip(advantages, masks, strict=True)]
    patches = [0] * len(lengths) if images is None else list(map(image_patches, images))
    return list(map(Outline, lengths, scored, counted, dead, patches, counted))


@contextlib.contextmanager
def _reducing_by(reduce: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, LOSS_MODULES)):
            stack.enter_context(swapped(module, "agg_loss", reduce))
        yield


def _count_dead_rows_as_unclipped(metrics: dict[str, Any], share: float) -> None:
    for name, each in metrics.items():
        if "pg_clipfrac" in name and share < 1:
            values = each if isinstance(each, list) else each.values
            values[:] = [share * value for value in values]


def _merged(metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """As one micro-batch's, in which each value may be inside a list."""
    from verl.utils.metric import reduce_metrics

    last = {name: value for each in metrics for name, value in each.items()}
    merged = reduce_metrics({name: [each[name] for each in metrics if name in each] for name in last})
    return {name: [float(value)] if isinstance(last[name], list) else float(value) for name, value in merged.items()}


@dataclass(frozen=True)
class Padded:
    """Each micro-batch's loss is its own mean, and Megatron takes the mean of those."""

    training: bool
    modes: tuple[str, ...]  # that the loss may be reduced by
    is_critic: bool = False

    def outline(self, micro_batch: Any) -> list[Outline]:
        attended = micro_batch["attention_mask"]
        scored = attended[:, -micro_batch["responses"].shape[1] :].sum(-1).tolist()
        masks = self._loss_mask(micro_batch) if self.training else None
        return _outlines(attended.sum(-1).tolist(), scored, masks, micro_batch, self._images(micro_batch))

    def tokens(self, micro_batch: Any) -> list[Any]:
        ids, attended = (micro_batch[key].cpu().numpy() for key in ("input_ids", "attention_mask"))
        rows = zip(ids, attended, self._images(micro_batch) or [None] * len(ids), strict=True)
        return [with_images(row[mask.astype(bool)], images) for row, mask, images in rows]

    def log_probs(self, output: Any, result: Any, micro_batch: Any) -> list[Any]:
        width, values = micro_batch["responses"].shape[1], output["log_probs"] if isinstance(output, dict) else output
        masks = micro_batch["attention_mask"][:, -width:].bool().cpu()
        return [row[mask] for row, mask in zip(values[:, -width - 1 : -1].cpu(), masks, strict=True)]

    def counted_tokens(self, micro_batch: Any) -> int:
        raise NotImplementedError("these workers do not count tokens for Megatron")

    def _loss_mask(self, micro_batch: Any) -> Any:
        if self.is_critic:
            return micro_batch["attention_mask"][:, -micro_batch["responses"].shape[1] :]
        return micro_batch["response_mask"]

    def _images(self, micro_batch: Any) -> list[Any] | None:
        if IMAGES not in micro_batch:
            return None
        return [micro_batch[IMAGES][index] for index in micro_batch[IMAGE_INDEX].tolist()]

    def split(self, micro_batch: Any, count: int) -> list[Row]:
        columns = {key: value.unbind() for key, value in micro_batch.items() if key not in (IMAGES, IMAGE_INDEX)}
        if images := self._images(micro_batch):
            columns[IMAGES] = images
        weights = {mode: self._weights(micro_batch, mode) for mode in self.modes if self.training}
        return [
            Row(
                {key: each[row] for key, each in columns.items()}, {m: each[row] / count for m, each in weights.items()}
            )
            for row in range(len(micro_batch))
        ]

    def _weights(self, micro_batch: Any, mode: str) -> list[float]:
        """Of each row's tokens, as the gradient of verl's own reduction. Releases differ over fully masked rows."""
        import torch

        mask = self._loss_mask(micro_batch).cpu().bool()
        with torch.enable_grad():
            losses = torch.zeros(mask.shape, dtype=torch.float64, requires_grad=True)
            (gradient,) = torch.autograd.grad(sys.modules[ALGORITHMS].agg_loss(losses, mask, mode), losses)
        return list(gradient.where(mask, 0).amax(-1).tolist())

    def join(self, rows: list[Row], count: int, is_whole: bool, like: Any) -> Any:
        import numpy
        import torch

        keys = [key for key in rows[0].fields if key != IMAGES]
        tensors = {key: torch.stack([row.fields[key].to(like[key].device) for row in rows]) for key in keys}
        joined = type(like)(tensors, batch_size=len(rows))
        if IMAGES in rows[0].fields:
            joined[IMAGES] = numpy.array([row.fields[IMAGES] for row in rows], dtype=object)
            joined[IMAGE_INDEX] = torch.arange(len(rows))
        return joined

    def weighing(self, rows: list[Row], count: int) -> contextlib.AbstractContextManager[None]:
        def reduce(loss_mat: Any, loss_mask: Any, loss_agg_mode: str, **_: object) -> Any:
            sums = loss_mat.where(loss_mask.bool(), 0).float().sum(-1)
            return sums @ sums.new_tensor([count * row.origin[loss_agg_mode] * row.stands_for for row in rows])

        return _reducing_by(reduce)

    def by_row(self, result: Any, rows: int) -> list[Any]:
        return [None] * rows if self.training else tensors_by_row(result, rows)

    def as_stock(self, results: list[Any], by_row: list[list[Any]], share: float) -> list[Any]:
        if not self.training:
            return tensors_as_stock(results[0], by_row)
        for result in results if not self.is_critic else ():
            _count_dead_rows_as_unclipped(result[0], share)
        if len(results) == len(by_row):
            return results
        # verl logs a mean over the micro-batches of all optimizer steps, so each step must bring as many as in stock.
        merged = _merged(results if self.is_critic else [result[0] for result in results])
        return [copy.deepcopy(merged) if self.is_critic else [copy.deepcopy(merged), *results[0][1:]] for _ in by_row]


@dataclass(frozen=True)
class Nested:
    """The loss divides by the whole mini-batch's counts, so rows need no weights."""

    training: bool
    context_ranks: int
    means_each_row: bool = False

    def outline(self, micro_batch: Any) -> list[Outline]:
        lengths = micro_batch["input_ids"].offsets().diff().tolist()
        responses = micro_batch.get("responses", None)
        if responses is None:
            scored = lengths
        elif responses.is_nested:
            scored = responses.offsets().diff().tolist()
        else:
            scored = micro_batch["attention_mask"][:, -responses.shape[1] :].sum(-1).tolist()
        masks = micro_batch.get("response_mask", None) if self.training else None
        images = micro_batch.get(IMAGES, None)
        rows = _outlines(lengths, scored, masks, micro_batch, None if images is None else images.tolist())
        return [replace(row, mass=1.0) for row in rows] if self.means_each_row else rows

    def tokens(self, micro_batch: Any) -> list[Any]:
        rows, images = _rows_of(micro_batch["input_ids"].cpu()), micro_batch.get(IMAGES, None)
        return list(
            map(with_images, (row.numpy() for row in rows), [None] * len(rows) if images is None else images.tolist())
        )

    def log_probs(self, output: Any, result: Any, micro_batch: Any) -> list[Any]:
        rows = (
            output["log_probs" if "log_probs" in output else min(output)] if isinstance(output, dict) else output
        ).unbind()
        return [row[-each.scored - 1 : -1].cpu() for row, each in zip(rows, self.outline(micro_batch), strict=True)]

    def counted_tokens(self, micro_batch: Any) -> int:
        attended = micro_batch.get("attention_mask", None)
        return int(micro_batch["input_ids"].offsets()[-1] if attended is None else attended.sum()) // self.context_ranks

    def split(self, micro_batch: Any, count: int) -> list[Row]:
        from tensordict import NonTensorData, NonTensorStack

        columns = {
            key: value.tolist() if isinstance(value, NonTensorStack) else _rows_of(value)
            for key, value in micro_batch.items()
            if not isinstance(value, NonTensorData)
        }
        origin = {WIDTH: micro_batch[WIDTH]} if WIDTH in micro_batch else {}
        return [Row({key: each[row] for key, each in columns.items()}, origin) for row in range(len(micro_batch))]

    def join(self, rows: list[Row], count: int, is_whole: bool, like: Any) -> Any:
        from tensordict import NonTensorData

        shared = {"num_micro_batch": count}
        if WIDTH in like:
            shared[WIDTH] = max(row.origin[WIDTH] for row in rows)
        columns = {}
        for key, own in like.items():
            if isinstance(own, NonTensorData):
                columns[key] = NonTensorData(shared.get(key, own.data))
            else:
                columns[key] = _column([row.fields[key] for row in rows], own)
        return type(like)(columns, batch_size=len(rows))

    def weighing(self, rows: list[Row], count: int) -> contextlib.AbstractContextManager[None]:
        own = sys.modules[ALGORITHMS].agg_loss

        def reduce(loss_mat: Any, *args: Any, **kwargs: Any) -> Any:
            return own(loss_mat * loss_mat.new_tensor([[row.stands_for] for row in rows]), *args, **kwargs)

        return contextlib.nullcontext() if all(row.stands_for == 1 for row in rows) else _reducing_by(reduce)

    def by_row(self, result: Any, rows: int) -> list[Any]:
        return [None] * rows if self.training else tensors_by_row(result["model_output"], rows)

    def as_stock(self, results: list[Any], by_row: list[list[Any]], share: float) -> list[Any]:
        if not self.training:
            outputs = tensors_as_stock(results[0]["model_output"], by_row)
            return [results[0] | {"model_output": each} for each in outputs]
        for result in results:
            result.pop("model_output", None)  # verl would put the rows in order, and then drop them
            _count_dead_rows_as_unclipped(result["metrics"], share)
        return results


def _column(parts: list[Any], like: Any) -> Any:
    import torch
    from tensordict import NonTensorData, NonTensorStack

    if isinstance(like, NonTensorStack):
        return NonTensorStack(*map(NonTensorData, parts))
    parts = [part.to(like.device) for part in parts]
    if not like.is_nested:
        return torch.stack(parts)
    ragged = like._ragged_idx
    offsets = torch.tensor([0, *(part.shape[ragged - 1] for part in parts)], device=like.device).cumsum(0)
    longest = max(part.shape[ragged - 1] for part in parts)
    values = torch.cat(parts, ragged - 1)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=ragged, max_seqlen=longest)
