"""Attention within each of several sequences, on torch's CPU kernel. `flash` and `cudnn` are its two interfaces.

Tensors are [token, head, channel], and the log-sum-exp of each query's scores is [head, token].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlpatch.tools.rehearsal.cpu import flops
from rlpatch.tools.rehearsal.cpu.kernels import NoSubstituteError, without_scratch_space

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
UNLIMITED = -1


def spans(bounds: Tensor, starts: Tensor | None = None) -> list[slice]:
    """Return each sequence's tokens, given their cumulative lengths. With `starts`, there may be gaps between them."""
    if bounds.dtype != torch.int32:
        raise TypeError(f"cu_seqlens must be int32, not {bounds.dtype}")
    firsts = (bounds if starts is None else starts)[:-1].tolist()
    return [slice(first, first + length) for first, length in zip(firsts, bounds.diff().tolist(), strict=True)]


def rows_of(batch: Tensor) -> list[slice]:
    """Return the tokens of each row, once a tensor of [row, token, ...] has been flattened."""
    return [slice(row * batch.shape[1], (row + 1) * batch.shape[1]) for row in range(len(batch))]


@dataclass(frozen=True)
class Pattern:
    """Which keys each query sees."""

    queries: list[slice]
    keys: list[slice]
    before: int  # how many keys before and after its own place, or UNLIMITED
    after: int
    aligns_ends: bool  # a sequence's last query is at its last key; otherwise the first is at the first
    scale: float | None

    def operations(self, query: Tensor, value: Tensor) -> float:
        """Return the arithmetic of a forward pass. A causal mask saves a triangle, and a window is not counted."""
        shapes = ((q.stop - q.start, k.stop - k.start) for q, k in zip(self.queries, self.keys, strict=True))
        pairs = sum(rows * columns - (self.after == 0) * min(rows, columns) ** 2 / 2 for rows, columns in shapes)
        return float(2 * pairs * query.shape[1] * (query.shape[2] + value.shape[2]))

    def sequences(self, dtype: torch.dtype) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
        """Yield each sequence's queries and keys, and the arguments that mask them in torch's kernels."""
        for queries, keys in zip(self.queries, self.keys, strict=True):
            rows, columns = queries.stop - queries.start, keys.stop - keys.start
            offset = columns - rows if self.aligns_ends else 0
            if not (rows and columns):
                continue
            if self.before == UNLIMITED and (self.after == UNLIMITED or self.after == offset == 0):
                yield queries, keys, {"is_causal": self.after == 0}
                continue
            ahead = torch.arange(columns) - torch.arange(rows)[:, None] - offset
            hidden = (ahead > self.after) & (self.after >= 0) | (-ahead > self.before) & (self.before >= 0)
            if hidden.all(-1).any():
                raise NoSubstituteError("the rehearsal's attention does not implement a query that sees no key")
            mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
            yield queries, keys, {"is_causal": False, "attn_mask": mask}


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors in fp32 as [1, head, token, channel], with the same number of channels, as torch needs."""
    width = max(tensor.shape[-1] for tensor in tensors)
    padded = (functional.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in tensors)
    return [tensor.float().transpose(0, 1)[None] for tensor in padded]


def _by_token(tensor: Tensor, like: Tensor, width: int) -> Tensor:
    result = like.new_empty((tensor.shape[2], tensor.shape[1], width))
    return result.copy_(tensor[0, :, :, :width].transpose(0, 1))


@without_scratch_space
def forward(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp. Both are zero for tokens that belong to no sequence."""
    (q, k, v), scale = _by_head(query, key, value), pattern.scale or query.shape[-1] ** -0.5
    output, log_sum = torch.zeros_like(q), q.new_zeros(q.shape[:-1])
    flops.count.total += pattern.operations(query, value)
    for rows, columns, mask in pattern.sequences(q.dtype):
        inputs = q[:, :, rows], k[:, :, columns], v[:, :, columns]
        output[:, :, rows], log_sum[:, :, rows] = FORWARD(*inputs, scale=scale, **mask)
    return _by_token(output, query, value.shape[-1]), log_sum[0].clone()


@without_scratch_space
def backward(gradient: Tensor, inputs: list[Tensor], output: Tensor, log_sum: Tensor, pattern: Pattern) -> list[Tensor]:
    """Return the gradients of the query, key and value. Under CP, the output and log-sum-exp are over all keys."""
    g, q, k, v, o = _by_head(gradient, *inputs, output)
    flops.count.total += flops.BACKWARD_ATTENTION * pattern.operations(inputs[0], inputs[2])
    gradients, scale = [torch.zeros_like(tensor) for tensor in (q, k, v)], pattern.scale or inputs[0].shape[-1] ** -0.5
    for rows, columns, mask in pattern.sequences(q.dtype):
        saved = q[:, :, rows], k[:, :, columns], v[:, :, columns], o[:, :, rows], log_sum[None, :, rows].float()
        parts = BACKWARD(g[:, :, rows], *saved, dropout_p=0.0, scale=scale, **mask)
        for whole, tokens, part in zip(gradients, (rows, columns, columns), parts, strict=True):
            whole[:, :, tokens] = part
    return [_by_token(whole, like, like.shape[-1]) for whole, like in zip(gradients, inputs, strict=True)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
        """Return the output, and keep what FlashAttention keeps."""
        ctx.pattern, (output, log_sum) = pattern, forward(query, key, value, pattern)
        ctx.save_for_backward(query, key, value, output, log_sum)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the query, key and value."""
        *inputs, output, log_sum = ctx.saved_tensors
        return *backward(gradient, inputs, output, log_sum, ctx.pattern), None


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    """Return the output, which autograd can differentiate."""
    if not dropout:
        return _Attention.apply(query, key, value, pattern)
    q, k, v = _by_head(query, key, value)
    output = torch.zeros_like(q)
    for rows, columns, mask in pattern.sequences(q.dtype):
        inputs, options = (q[:, :, rows], k[:, :, columns], v[:, :, columns]), {"enable_gqa": True, **mask}
        output[:, :, rows] = functional.scaled_dot_product_attention(
            *inputs, dropout_p=dropout, scale=pattern.scale, **options
        )
    return _by_token(output, query, value.shape[-1])
