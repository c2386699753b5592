"""Transformer Engine's norms, which compute in fp32 and keep only each token's statistics for backward."""

from typing import Any

import torch
from torch import Tensor

from rlpatch.tools.rehearsal.cpu.kernels import refuse, without_scratch_space
from rlpatch.tools.rehearsal.cpu.kernels.gemm import DTYPES


@without_scratch_space
def layernorm_fwd(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor | None,
    quantizer: object,
    dtype: Any,
    _spare_multiprocessors: int,
    is_zero_centered: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the output, each token's mean, and the reciprocal of its deviation. Without a bias this is RMSNorm."""
    refuse("a norm", out=out, quantizer=quantizer)
    mean = None if bias is None else hidden.mean(-1, keepdim=True, dtype=torch.float32)
    centered = hidden.float() if mean is None else hidden - mean
    scale = centered.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    output = (centered * scale).mul_(_gain(weight, is_zero_centered))
    return (output if bias is None else output.add_(bias)).to(DTYPES[dtype.name]), mean, scale


def rmsnorm_fwd(hidden: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return what `layernorm_fwd` does without a bias."""
    return layernorm_fwd(hidden, weight, None, *others)


@without_scratch_space
def layernorm_bwd(
    gradient: Tensor,
    hidden: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    weight: Tensor,
    _spare_multiprocessors: int,
    is_zero_centered: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of the input and the weight, and of the bias if there is a mean."""
    rows, gradient = hidden.flatten(0, -2), gradient.flatten(0, -2).float()
    normed = (rows if mean is None else rows - mean.view(-1, 1)) * scale.view(-1, 1)
    inner = gradient * _gain(weight, is_zero_centered)
    inner = (inner if mean is None else inner - inner.mean(-1, True)) - normed * (inner * normed).mean(-1, True)
    of_parameters = [gradient * normed] if mean is None else [gradient * normed, gradient]
    of_input = inner.mul_(scale.view(-1, 1)).to(hidden.dtype).view(hidden.shape).detach()
    return of_input, *(part.sum(0).to(weight.dtype) for part in of_parameters)


def rmsnorm_bwd(gradient: Tensor, hidden: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Return what `layernorm_bwd` does without a mean."""
    return layernorm_bwd(gradient, hidden, None, *others)


def _gain(weight: Tensor, is_zero_centered: bool) -> Tensor:
    return weight.float() + 1 if is_zero_centered else weight
