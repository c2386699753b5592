"""Transformer Engine's kernels on lists of tensors: Adam's step, and the gradient's norm and clipping."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlpatch.tools.rehearsal.cpu.kernels import without_scratch_space

Lists = Sequence[Sequence[Tensor]]
HALF_A_STEP = 1 << 15  # of bf16, in the bits of an fp32 number


@without_scratch_space
@torch.no_grad()
def multi_tensor_adam(
    _chunk_size: int,
    _overflow: Tensor,
    tensors: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    is_adamw: int,
    corrects_bias: int,
    weight_decay: float,
) -> None:
    """Take one step. `tensors` lists the gradients, the weights, both moments, and any fp32 master weights."""
    first, second = (1 - beta ** float(step) if corrects_bias else 1 for beta in (beta1, beta2))
    for given, weight, kept_mean, kept_variance, *master in zip(*tensors, strict=True):
        exact = (master[0] if master else weight).float()
        gradient = given.float() if is_adamw else given + weight_decay * exact
        mean = kept_mean.float().lerp_(gradient, 1 - beta1)
        variance = kept_variance.float().mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if is_adamw:
            exact.mul_(1 - lr * weight_decay)
        exact.addcdiv_(mean, (variance / second).sqrt_().add_(eps), value=-lr / first)
        for kept, computed in ((weight, exact), (kept_mean, mean), (kept_variance, variance)):
            kept.copy_(computed)


@without_scratch_space
@torch.no_grad()
def multi_tensor_adam_param_remainder(chunk_size: int, overflow: Tensor, tensors: Lists, *settings: float) -> None:
    """Take one step, where each master is kept as its bf16 weight plus the 16 bits that rounding took off."""
    *others, remainders = tensors
    pairs = list(zip(tensors[1], remainders, strict=True))
    masters = [(weight.float().view(torch.int32) + remainder).view(torch.float32) for weight, remainder in pairs]
    multi_tensor_adam(chunk_size, overflow, [*others, masters], *settings)
    for (weight, remainder), master in zip(pairs, masters, strict=True):
        bits = master.view(torch.int32)
        rounded = (bits + HALF_A_STEP) >> 16 << 16
        weight.copy_(rounded.view(torch.float32))
        remainder.copy_(bits - rounded)


@without_scratch_space
def multi_tensor_l2norm(
    _chunk_size: int, _overflow: Tensor, tensors: Lists, per_tensor: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the norm of all the tensors together, and that of each if it is asked for."""
    norms = torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors[0]])
    return torch.linalg.vector_norm(norms, dim=0, keepdim=True), norms if per_tensor else norms[:0]


@without_scratch_space
@torch.no_grad()
def multi_tensor_scale(_chunk_size: int, overflow: Tensor, tensors: Lists, scale: float | Tensor) -> None:
    """Write each tensor of the first list, times `scale`, into the second. Set `overflow` if one is not finite."""
    for source, target in zip(*tensors, strict=True):
        if not source.isfinite().all():
            overflow.fill_(1)
        target.copy_(source.float() * (scale.squeeze() if isinstance(scale, Tensor) else scale))


multi_tensor_scale_tensor = multi_tensor_scale
