"""verl's fused head, which gives log-probs and entropy from the last hidden state."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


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
    """As in verl's kernel, `hidden` gets only this rank's part of its gradient."""
    logits = (hidden.flatten(0, -2) @ weight.T).float() / temperature
    top = logits.detach().amax(-1, keepdim=True)
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
    shifted, columns = logits - top, torch.arange(len(weight)) + (group.rank() * len(weight) if group else 0)
    sums = torch.stack([shifted.exp(), shifted.exp() * shifted, shifted * (columns == labels.reshape(-1, 1))]).sum(-1)
    total, weighted, picked = sums if group is None else _SumOverRanks.apply(sums, group)
    return picked - total.log(), total.log() - weighted / total
