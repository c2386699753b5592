"""flash-linear-attention's gated delta rule, and the short convolution before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlpatch.tools.rehearsal.cpu.kernels import refuse

CHUNK = 32


def by_sequence(work: Callable[..., Tensor], bounds: Tensor | None, *inputs: Tensor) -> Tensor:
    """Apply `work` to inputs of [batch, token, ...]. With `bounds`, apply it to each packed sequence on its own."""
    if bounds is None:
        return work(*inputs)
    lengths = [*bounds.diff().tolist(), inputs[0].shape[1] - int(bounds[-1])]
    sequences = zip(*(tensor.split(lengths, 1) for tensor in inputs), strict=True)
    return torch.cat([work(*parts) for parts in sequences if parts[0].shape[1]], 1)


def l2norm(x: Tensor, eps: float = 1e-6, dim: int = -1) -> Tensor:
    """Return `x` scaled to unit length along a dimension."""
    return (x.float() * torch.rsqrt(x.float().square().sum(dim, keepdim=True) + eps)).to(x.dtype)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Return a depthwise convolution over each token and those before it, and no final state."""
    refuse("causal_conv1d", activation=activation not in (None, "silu", "swish"), **others)

    def convolve(x: Tensor) -> Tensor:
        padded = functional.pad(x.mT, (weight.shape[-1] - 1, 0))
        return functional.conv1d(padded, weight[:, None], bias, groups=len(weight)).mT

    output = by_sequence(convolve, cu_seqlens, x)
    return functional.silu(output) if activation else output, None


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Return the output of gated linear attention, and no final state."""
    bounds, scale, normalizes = (options.pop(name, None) for name in ("cu_seqlens", "scale", "use_qk_l2norm_in_kernel"))
    refuse("chunk_gated_delta_rule", **{name: value for name, value in options.items() if name != "chunk_size"})
    if normalizes:
        q, k = l2norm(q), l2norm(k)
    inputs = (tensor.float() for tensor in (q * (scale or q.shape[-1] ** -0.5), k, v, g, beta))
    return by_sequence(_delta_rule, bounds, *inputs).to(v.dtype), None


def _delta_rule(*inputs: Tensor) -> Tensor:
    """Run the rule in chunks: each token decays the state by exp(g), then moves its value for k by beta towards v."""
    outputs, state = [], None
    for q, k, v, g, beta in zip(*(tensor.transpose(1, 2).split(CHUNK, 2) for tensor in inputs), strict=True):
        state = v.new_zeros((*k.shape[:2], k.shape[-1], v.shape[-1])) if state is None else state
        total, beta = g.cumsum(-1)[..., None], beta[..., None]
        decay = (total - total.mT).tril().exp().tril()
        earlier, wanted = (beta * (k @ k.mT) * decay).tril(-1), beta * (v - total.exp() * (k @ state))
        written = torch.linalg.solve_triangular(earlier, wanted, upper=False, unitriangular=True)
        outputs.append(total.exp() * (q @ state) + ((q @ k.mT) * decay) @ written)
        state = total[:, :, -1:].exp() * state + (k * (total[:, :, -1:] - total).exp()).mT @ written
    return torch.cat(outputs, 2).transpose(1, 2)
