"""Compute log-probs and entropy over a vocabulary that may be sharded across tensor-parallel ranks.

Each rank reduces its shard to four numbers a token, and one all-gather joins those.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlpatch.ops import backend, holders, plain
from rlpatch.ops.division import Division, divide_

if TYPE_CHECKING:
    from torch.autograd.function import FunctionCtx


class SoftmaxStats(NamedTuple):
    """The softmax statistics of a shard of the vocabulary: four numbers for each row, with `z = logits - top`."""

    top: Tensor  # the largest logit
    total: Tensor  # the sum of exp(z)
    weighted: Tensor  # the sum of exp(z) * z
    picked: Tensor  # the label's logit, or 0 where the label is in another shard

    def join(self, group: dist.ProcessGroup | None) -> SoftmaxStats:
        """Return the whole vocabulary's statistics. Several ranks make one all-gather here, and none in backward."""
        if group is None or dist.get_world_size(group) == 1:
            return self
        local, rank = torch.stack([part.detach() for part in self]), dist.get_rank(group)
        gathered = list(local.new_empty((dist.get_world_size(group), *local.shape)))
        dist.all_gather(gathered, local, group=group)
        tops, totals, weighted, picked = map(
            torch.stack, zip(*gathered[:rank], self, *gathered[rank + 1 :], strict=True)
        )
        top = tops.amax(0)
        shift = (tops - top).clamp(min=plain.FLOOR)
        scale = shift.exp()
        return SoftmaxStats(top, (totals * scale).sum(0), ((weighted + shift * totals) * scale).sum(0), picked.sum(0))

    def log_probs(self, labels: Tensor, vocabulary: Tensor | int) -> Tensor:
        """Return each label's log-prob, from joined statistics. A label outside the vocabulary gets 0."""
        is_inside = (labels >= 0) & (labels.long() < vocabulary)
        return torch.where(is_inside, self.picked - self.top - self.total.log(), 0)

    def entropy(self) -> Tensor:
        """Return each row's entropy, from joined statistics."""
        return self.total.log() - self.weighted / self.total


@dataclass(eq=False)
class _SavedForBackward:
    """What backward needs. It holds no output, which would make a cycle that keeps the logits alive."""

    divisions: Sequence[Division]
    summary: Tensor
    storage: int
    overwrite: bool | None
    columns: Tensor | None = None  # of the labels, clamped into range
    is_in_shard: Tensor | None = None


_awaiting_backward: weakref.WeakSet[_SavedForBackward] = weakref.WeakSet()


class Softmax:
    """One autograd node for the log-probs and the entropy of these logits, so that their gradients share a buffer.

    That buffer is the logits' own memory if `overwrite` is true, or if it is None and no other tensor holds them.
    """

    def __init__(self, logits: Tensor, divisions: Sequence[Division] = (), overwrite: bool | None = None) -> None:
        self._logits = logits
        with torch.no_grad():
            summary = logits.new_empty((3, logits.shape[:-1].numel()), dtype=working_type(logits.dtype))
            for rows, (block,) in _blocks(logits):
                backend.statistics(block, [division.for_rows(rows) for division in divisions], summary[:, rows])
        if overwrite and (holders.saves_through_hooks() or _base_of(logits).is_leaf):
            overwrite = None
        self._saved = _SavedForBackward(divisions, summary, logits.untyped_storage()._cdata, overwrite)
        self._total, self._weighted, self._zero = _SoftmaxNode.apply(logits, self._saved)
        if self._total.requires_grad:
            _awaiting_backward.add(self._saved)

    @property
    def has_labels(self) -> bool:
        """Return whether `stats` has already been given labels."""
        return self._saved.columns is not None

    def stats(self, columns: Tensor | None = None) -> SoftmaxStats:
        """Return the statistics, flattened. `columns` are the labels' positions in the shard, and may be given once."""
        saved, shape = self._saved, self._logits.shape
        if columns is None:
            return SoftmaxStats(saved.summary[0], self._total, self._weighted, self._zero.detach())
        with torch.no_grad():
            saved.columns = columns.clamp(0, shape[-1] - 1)
            saved.is_in_shard = saved.columns == columns
            picked = self._logits.gather(-1, saved.columns.view(*shape[:-1], 1)).reshape(-1, 1)
            picked = torch.where(saved.is_in_shard, divide_(picked.to(saved.summary.dtype), saved.divisions)[:, 0], 0)
        return SoftmaxStats(saved.summary[0], self._total, self._weighted, picked + self._zero)


def working_type(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that the arithmetic is done in: fp32, or fp64 for fp64 logits."""
    return torch.promote_types(dtype, torch.float32)


class _SoftmaxNode(torch.autograd.Function):
    """Connects the statistics to the logits in the autograd graph.

    Its last output is zero, and is later added to the label's logit. So the labels' gradient arrives at this node too,
    even if the labels are given after it has run.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, logits: Tensor, saved: _SavedForBackward) -> tuple[Tensor, Tensor, Tensor]:
        """Save the logits, and return `total`, `weighted` and the zero."""
        ctx.save_for_backward(logits.detach())  # a tensor of our own, so that anyone else's can be counted
        ctx.set_materialize_grads(False)
        ctx.saved = saved
        return saved.summary[1].clone(), saved.summary[2].clone(), torch.zeros_like(saved.summary[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: FunctionCtx, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        """Compute the logits' gradient in one pass, over the logits themselves where that is safe."""
        saved: _SavedForBackward = ctx.saved
        if saved:
            _awaiting_backward.discard(saved)
        if all(gradient is None for gradient in gradients):
            return None, None
        (logits,), (top, total, _), zero = ctx.saved_tensors, saved.summary, torch.zeros_like(saved.summary[0])
        by_total, slope, bump = (zero if gradient is None else gradient for gradient in gradients)
        terms = torch.stack(
            [top, by_total + slope, slope, zero if saved.is_in_shard is None else bump * saved.is_in_shard]
        )
        terms[1:3].masked_fill_(total == 0, 0)  # a row of only -inf must not spread NaN
        for division in saved.divisions:
            terms[1:] *= division.factor
        columns = zero.long() if saved.columns is None else saved.columns
        out = logits if _may_overwrite(logits, saved) else logits.new_empty(logits.shape)
        for rows, (block, target) in _blocks(logits, out):
            divisions = [division.for_rows(rows) for division in saved.divisions]
            backend.gradient(block, divisions, terms[:, rows], columns[rows], gradients[1] is not None, target)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.saved = None  # the trainers keep each micro-batch's outputs, and so this node, until the pass ends
        return out, None


def _may_overwrite(logits: Tensor, saved: _SavedForBackward) -> bool:
    """Return whether backward may write the gradient over the logits."""
    if saved.overwrite is False or _rows_overlap(logits):
        return False
    if saved.overwrite:  # slices of one tensor share its version, so only the last to go may change it
        return all(other.storage != saved.storage for other in _awaiting_backward)
    return holders.is_sole_holder(logits) and not torch._C._autograd._get_current_graph_task_keep_graph()


def _base_of(logits: Tensor) -> Tensor:
    return logits if logits._base is None else logits._base


def _rows_overlap(logits: Tensor) -> bool:
    """Return whether two elements may share an address, as in an expanded tensor."""
    reach = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _blocks(*tensors: Tensor, start: int = 0) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yield ranges of rows, with each tensor's matrix view of them. A sliced or transposed batch takes several."""
    shape = tensors[0].shape
    if not shape.numel():
        return
    try:
        matrices = [tensor.view(-1, shape[-1]) for tensor in tensors]
    except RuntimeError:
        for index in range(shape[0]):
            yield from _blocks(*(tensor[index] for tensor in tensors), start=start + index * shape[1:-1].numel())
    else:
        yield slice(start, start + len(matrices[0])), matrices
