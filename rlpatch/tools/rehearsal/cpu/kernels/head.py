"""verl's fused head, which gives log-probs and entropy from the last hidden state."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

SPLITS = 16  # verl's backward pass holds 9,504 columns at a time, a sixteenth of Qwen's vocabulary


class _SumOverRanks(torch.autograd.Function):
    """Each rank goes on to compute the same loss, so its own share gets the gradient as it is."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := share.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float = 1.0, _: str = "none", group: Any = None
) -> tuple[Tensor, Tensor]:
    """As in verl's kernel, the logits are never whole, and `hidden` gets only this rank's part of its gradient."""
    hidden, columns = hidden.flatten(0, -2), torch.arange(len(weight)) + (group.rank() * len(weight) if group else 0)

    def logits(rows: Tensor) -> Tensor:
        return (hidden @ rows.T).float() / temperature

    def sums_of(rows: Tensor, own: Tensor) -> Tensor:
        shifted = logits(rows) - top
        return torch.stack([shifted.exp(), shifted.exp() * shifted, shifted * (own == labels.reshape(-1, 1))]).sum(-1)

    with torch.no_grad():
        top = torch.stack([logits(rows).amax(-1, keepdim=True) for rows in weight.chunk(SPLITS)]).amax(0)
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
    splits = zip(weight.chunk(SPLITS), columns.chunk(SPLITS), strict=True)
    parts = [checkpoint(sums_of, *split, use_reentrant=False, preserve_rng_state=False) for split in splits]
    sums = torch.stack(parts).sum(0)
    total, weighted, picked = sums if group is None else _SumOverRanks.apply(sums, group)
    return picked - total.log(), total.log() - weighted / total
