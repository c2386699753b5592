"""Log-probs and entropy in two steps: each rank sums up its share of the vocabulary, and one collective joins those."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlpatch.ops import backend, holders, plain
from rlpatch.ops.division import Division, divide_


class Share(NamedTuple):
    """Some of the vocabulary, as four numbers for each row. With `z = logits - top`:"""

    top: Tensor
    total: Tensor  # the sum of exp(z)
    weighted: Tensor  # the sum of exp(z) * z
    picked: Tensor  # the label's logit, or 0 where the label is in another share

    def join(self, group: Any) -> Share:
        """The whole vocabulary. With several ranks this is one collective, and none in backward."""
        if group is None or dist.get_world_size(group) == 1:
            return self
        mine, rank = torch.stack([part.detach() for part in self]), dist.get_rank(group)
        everyone = list(mine.new_empty((dist.get_world_size(group), *mine.shape)))
        dist.all_gather(everyone, mine, group=group)
        tops, totals, weighted, picked = map(
            torch.stack, zip(*everyone[:rank], self, *everyone[rank + 1 :], strict=True)
        )
        top = tops.amax(0)
        shift = (tops - top).clamp(min=plain.FLOOR)
        scale = shift.exp()
        return Share(top, (totals * scale).sum(0), ((weighted + shift * totals) * scale).sum(0), picked.sum(0))

    def log_probs(self, labels: Tensor, vocabulary: Tensor | int) -> Tensor:
        """A label outside the vocabulary gets 0."""
        is_inside = (labels >= 0) & (labels.long() < vocabulary)
        return torch.where(is_inside, self.picked - self.top - self.total.log(), 0)

    def entropy(self) -> Tensor:
        return self.total.log() - self.weighted / self.total


@dataclass(eq=False)
class _Kept:
    """What backward needs. It holds no output, which would make a cycle that keeps the logits alive."""

    divisions: Sequence[Division]
    summary: Tensor
    storage: int
    overwrite: bool | None
    columns: Tensor | None = None  # of the labels, clamped into range
    is_here: Tensor | None = None


_awaiting_backward: weakref.WeakSet[_Kept] = weakref.WeakSet()


class Softmax:
    """One autograd node for the log-probs and the entropy of these logits, so that their gradients share a buffer.

    That buffer is the logits' own memory if `overwrite` allows it. None allows it only if nobody else holds them.
    """

    def __init__(self, logits: Tensor, divisions: Sequence[Division] = (), overwrite: bool | None = None) -> None:
        self._logits = logits
        with torch.no_grad():
            summary = logits.new_empty((3, logits.shape[:-1].numel()), dtype=working_type(logits.dtype))
            for rows, (block,) in _blocks(logits):
                backend.statistics(block, [each.of(rows) for each in divisions], summary[:, rows])
        if overwrite and (holders.saves_through_hooks() or _owner(logits).is_leaf):
            overwrite = None
        self._kept = _Kept(divisions, summary, logits.untyped_storage()._cdata, overwrite)
        self._total, self._weighted, self._zero = _Node.apply(logits, self._kept)
        if self._total.requires_grad:
            _awaiting_backward.add(self._kept)

    @property
    def has_labels(self) -> bool:
        return self._kept.columns is not None

    def share(self, columns: Tensor | None = None) -> Share:
        """One row after another. `columns` are the labels' places in this share, and may be given only once."""
        kept, shape = self._kept, self._logits.shape
        if columns is None:
            return Share(kept.summary[0], self._total, self._weighted, self._zero.detach())
        with torch.no_grad():
            kept.columns = columns.clamp(0, shape[-1] - 1)
            kept.is_here = kept.columns == columns
            picked = self._logits.gather(-1, kept.columns.view(*shape[:-1], 1)).reshape(-1, 1)
            picked = torch.where(kept.is_here, divide_(picked.to(kept.summary.dtype), kept.divisions)[:, 0], 0)
        return Share(kept.summary[0], self._total, self._weighted, picked + self._zero)


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Node(torch.autograd.Function):
    """Its last output is zero, and its gradient stands for that of the label's logit, which may be picked later."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, kept: _Kept) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(logits.detach())  # a tensor of our own, so that anyone else's can be counted
        ctx.set_materialize_grads(False)
        ctx.kept = kept
        return kept.summary[1].clone(), kept.summary[2].clone(), torch.zeros_like(kept.summary[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        kept: _Kept = ctx.kept
        if kept:
            _awaiting_backward.discard(kept)
        if all(each is None for each in gradients):
            return None, None
        (logits,), (top, total, _), zero = ctx.saved_tensors, kept.summary, torch.zeros_like(kept.summary[0])
        by_total, slope, bump = (zero if each is None else each for each in gradients)
        terms = torch.stack([top, by_total + slope, slope, zero if kept.is_here is None else bump * kept.is_here])
        terms[1:3].masked_fill_(total == 0, 0)  # a row of only -inf must not spread NaN
        for each in kept.divisions:
            terms[1:] *= each.factor
        columns = zero.long() if kept.columns is None else kept.columns
        out = logits if _may_overwrite(logits, kept) else logits.new_empty(logits.shape)
        for rows, (block, target) in _blocks(logits, out):
            divisions = [each.of(rows) for each in kept.divisions]
            backend.gradient(block, divisions, terms[:, rows], columns[rows], gradients[1] is not None, target)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.kept = None  # the trainers keep each micro-batch's outputs, and so this node, until the pass ends
        return out, None


def _may_overwrite(logits: Tensor, kept: _Kept) -> bool:
    if kept.overwrite is False or _rows_overlap(logits):
        return False
    if kept.overwrite:  # slices of one tensor share its version, so only the last to go may change it
        return all(other.storage != kept.storage for other in _awaiting_backward)
    return holders.is_sole_holder(logits) and not torch._C._autograd._get_current_graph_task_keep_graph()


def _owner(logits: Tensor) -> Tensor:
    return logits if logits._base is None else logits._base


def _rows_overlap(logits: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _blocks(*tensors: Tensor, start: int = 0) -> Iterator[tuple[slice, list[Tensor]]]:
    """The tensors' rows as matrices, without copying: a sliced or transposed batch makes several."""
    shape = tensors[0].shape
    if not shape.numel():
        return
    try:
        matrices = [each.view(-1, shape[-1]) for each in tensors]
    except RuntimeError:
        for index in range(shape[0]):
            yield from _blocks(*(each[index] for each in tensors), start=start + index * shape[1:-1].numel())
    else:
        yield slice(start, start + len(matrices[0])), matrices
