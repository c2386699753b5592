"""mamba_ssm's convolution and state-space scan, and the norm after them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlpatch.tools.rehearsal.cpu.kernels import refuse
from rlpatch.tools.rehearsal.cpu.kernels.recurrent import by_sequence, causal_conv1d

# They choose the scan's tiles and precision, repeat a shape, or matter only with a norm inside it.
HINTS = ("chunk_size", "state_dtype", "headdim", "norm_before_gate")


class RMSNorm(torch.nn.Module):
    """Root-mean-square normalization within groups of channels."""

    def __init__(
        self, width: int, eps: float, group_size: int, dtype: torch.dtype, device: object = None, **others: object
    ) -> None:
        super().__init__()
        refuse("Mamba's norm", **others)
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(width, dtype=dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the normalized hidden states."""
        groups = hidden.unflatten(-1, (-1, self.group_size))
        return functional.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight


def mamba_split_conv1d_scan_combined(
    projected: Tensor, weight: Tensor, bias: Tensor, step_bias: Tensor, rate: Tensor, **options: Any
) -> Tensor:
    """Return the gated output of Mamba 2's convolution and scan.

    `projected` is [batch, token, gate + x + B + C + step]. With `seq_idx`, its one row holds several sequences.
    """
    heads, groups, skip, index = len(rate), options.pop("ngroups"), options.pop("D"), options.pop("seq_idx", None)
    activation = options.pop("activation", "silu")
    refuse("Mamba's scan", **{name: value for name, value in options.items() if name not in HINTS})
    width = projected.shape[-1] - len(weight) - heads

    def scan(sequences: Tensor) -> Tensor:
        gate, mixed, step = sequences.split([width, len(weight), heads], -1)
        mixed = causal_conv1d(mixed, weight, bias, activation=activation)[0].float()
        x = mixed[..., :width].unflatten(-1, (heads, -1))
        writes, reads = (half.unflatten(-1, (groups, -1)) for half in mixed[..., width:].chunk(2, -1))
        step = functional.softplus(step.float() + step_bias).mT
        total = (step * rate[:, None]).cumsum(-1)[..., None]
        matches = torch.einsum("btgn,bsgn->bgts", reads, writes).repeat_interleave(heads // groups, 1)
        mixing = (total - total.mT).tril().exp().tril() * matches * step[:, :, None]
        output = torch.einsum("bhts,bshp->bthp", mixing, x) + x * skip.view(heads, -1)
        return (output.flatten(-2) * functional.silu(gate)).to(sequences.dtype)

    bounds = None if index is None else functional.pad(index[0].bincount().cumsum(0), (1, 0))
    return by_sequence(scan, bounds, projected)
