"""verl's fused head, which gives log-probs and entropy from the last hidden state."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlpatch.tools.rehearsal.cpu.kernels import refuse

SPLITS = 16  # verl's backward pass holds 9,504 columns at a time, a sixteenth of Qwen's vocabulary


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce for ranks that all go on to compute the same loss."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: dist.ProcessGroup) -> Tensor:
        """Return the sum of the ranks' tensors."""
        dist.all_reduce(total := partial.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Return the gradient unchanged, since every rank already has all of it."""
        return gradient, None


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the labels' log-probs and the entropy, given this rank's shard of the head's weight.

    As in verl's kernel, the logits are never whole, and `hidden` gets only this rank's part of its gradient.
    """
    refuse("linear_cross_entropy", reduction=reduction != "none")
    hidden, columns = hidden.flatten(0, -2), torch.arange(len(weight)) + (group.rank() * len(weight) if group else 0)

    def logits(weight_rows: Tensor) -> Tensor:
        return (hidden @ weight_rows.T).float() / temperature

    def sums_of(weight_rows: Tensor, token_ids: Tensor) -> Tensor:
        shifted = logits(weight_rows) - top
        return torch.stack(
            [shifted.exp(), shifted.exp() * shifted, shifted * (token_ids == labels.reshape(-1, 1))]
        ).sum(-1)

    with torch.no_grad():
        top = torch.stack([logits(weight_rows).amax(-1, keepdim=True) for weight_rows in weight.chunk(SPLITS)]).amax(0)
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
    splits = zip(weight.chunk(SPLITS), columns.chunk(SPLITS), strict=True)
    parts = [checkpoint(sums_of, *split, use_reentrant=False, preserve_rng_state=False) for split in splits]
    sums = torch.stack(parts).sum(0)
    total, weighted, picked = sums if group is None else _SumOverRanks.apply(sums, group)
    return picked - total.log(), total.log() - weighted / total
