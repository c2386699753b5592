"""One autograd node for both the log-probs and the entropy, so that their gradients share one buffer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlpatch.ops import backend, plain


@dataclass
class _Shared:
    """What backward needs. It holds no output, which would make a cycle that keeps the logits alive."""

    passes: Any
    scale: Tensor | None
    may_overwrite: Callable[[], bool]
    top: Tensor
    total: Tensor
    mean: Tensor  # of z
    labels: Tensor | None = None  # this rank's columns, clamped into range
    is_here: Tensor | None = None


class Softmax:
    """The softmax of each row of `logits / temperature`. Results are flat, with one value for each row.

    The labels may come later than the entropy is read. With a group there are two collectives, and none in backward.
    """

    def __init__(
        self, logits: Tensor, temperature: Tensor | None, group: Any, may_overwrite: Callable[[], bool]
    ) -> None:
        self._logits, self._group = logits, group if group is not None and dist.get_world_size(group) > 1 else None
        dtype = torch.promote_types(logits.dtype, torch.float32)
        scale = None if temperature is None else temperature.double().reciprocal().to(dtype)
        passes = backend.for_logits(logits, self._group)
        with torch.no_grad():
            summary = logits.new_empty((3, logits.shape[:-1].numel()), dtype=dtype)
            for rows, (block,) in _blocks(logits):
                passes.statistics(block, _part(scale, rows), summary[:, rows])
            top, total, weighted = self._over_whole_vocabulary(summary, scale)
        self._shared = _Shared(passes, scale, may_overwrite, top, total, weighted / total)
        self._of_top, self.entropy = _Node.apply(logits, self._shared)

    @property
    def has_labels(self) -> bool:
        return self._shared.labels is not None

    def log_probs(self, labels: Tensor) -> Tensor:
        """Call this at most once. A label outside the vocabulary gets 0."""
        shared, shape, labels = self._shared, self._logits.shape, labels.long()
        with torch.no_grad():
            columns = labels - self._first_column
            shared.labels = columns.clamp(0, shape[-1] - 1)
            shared.is_here = shared.labels == columns
            picked = self._logits.gather(-1, shared.labels.view(*shape[:-1], 1)).reshape(-1)
            below_top = torch.where(shared.is_here, picked - shared.top, 0)
            if self._group is not None:
                dist.all_reduce(below_top, group=self._group)
            if shared.scale is not None:
                below_top *= shared.scale
        return torch.where((labels >= 0) & (labels < self.vocabulary), self._of_top + below_top, 0)

    def _over_whole_vocabulary(self, summary: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        width = summary.new_full((1,), self._logits.shape[-1])
        if self._group is None:
            self._first_column, self.vocabulary = 0, width[0].long()
            return summary[0], summary[1], summary[2]
        mine = torch.cat([width, summary.flatten()])
        everyone = mine.new_empty((dist.get_world_size(self._group), len(mine)))
        dist.all_gather(list(everyone), mine, group=self._group)
        widths = everyone[:, 0].long()
        self._first_column, self.vocabulary = widths[: dist.get_rank(self._group)].sum(), widths.sum()
        tops, totals, weighted = everyone[:, 1:].unflatten(1, summary.shape).unbind(1)
        top = tops.amax(0)
        shift = ((tops - top) * (1 if scale is None else scale)).clamp(min=plain.FLOOR)
        return top, (totals * shift.exp()).sum(0), ((weighted + shift * totals) * shift.exp()).sum(0)


class _Node(torch.autograd.Function):
    """Its first output is the top token's log-prob, whose gradient stands for that of the label's."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, shared: _Shared) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits)
        ctx.set_materialize_grads(False)
        ctx.shared, ctx.is_scratch = shared, _is_scratch(logits)
        return -shared.total.log(), shared.total.log() - shared.mean

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_log_prob: Tensor | None, by_entropy: Tensor | None) -> tuple[Tensor, None]:
        shared: _Shared = ctx.shared
        logits, zero = ctx.saved_tensors[0].detach(), torch.zeros_like(shared.top)
        scale = 1 if shared.scale is None else shared.scale
        bump = zero if by_log_prob is None else by_log_prob * scale
        slope = zero if by_entropy is None else -by_entropy * scale
        constant = -bump - slope * shared.mean
        here = zero if shared.is_here is None else bump * shared.is_here
        terms = torch.stack([shared.top, constant / shared.total, slope / shared.total, here])
        terms[1:].masked_fill_(shared.total == 0, 0)  # a row of only -inf must not spread NaN
        labels = zero.long() if shared.labels is None else shared.labels
        out = logits if ctx.is_scratch and shared.may_overwrite() else logits.new_empty(logits.shape)
        for rows, (block, target) in _blocks(logits, out):
            own = (_part(shared.scale, rows), terms[:, rows], labels[rows])
            shared.passes.gradient(block, *own, by_entropy is not None, target)
        return out, None


def _is_scratch(logits: Tensor) -> bool:
    """A leaf is someone's parameter or input, and rows that share memory cannot each hold a gradient."""
    owner, reach = logits if logits._base is None else logits._base, 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return not owner.is_leaf


def _part(scale: Tensor | None, rows: slice) -> Tensor | None:
    return None if scale is None else scale[rows]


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
