"""The two passes over a matrix of logits, in torch, a few rows at a time.

For each row, `z = (logits - top) * scale` and `e = exp(z)`. The Triton kernels have the same two functions.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

FLOOR = -1e4  # exp gives exactly 0 here, and 0 times this is not NaN, as it is for -inf
SHARE = 64  # a chunk is at most 1/64 of the rows, so two fp32 buffers are at most 1/16 of 16-bit logits
FEWEST_ELEMENTS = 1 << 15
MOST_ON_CPU, MOST_ON_DEVICE = 1 << 18, 1 << 25  # elements: what stays in the cache; what keeps a GPU busy


def statistics(logits: Tensor, scale: Tensor | None, out: Tensor) -> None:
    """Fill `out[3, rows]` with each row's top logit, sum of `e`, and sum of `e * z`."""
    top, total, weighted = out[..., None]
    for rows, z, e in _chunks(logits, out.dtype):
        torch.amax(z, -1, keepdim=True, out=top[rows]).clamp_(min=torch.finfo(z.dtype).min)
        torch.exp(_centre(z, top[rows], scale, rows).clamp_(min=FLOOR), out=e)
        torch.sum(e, -1, keepdim=True, out=total[rows])
        torch.sum(e.mul_(z), -1, keepdim=True, out=weighted[rows])


def gradient(logits: Tensor, scale: Tensor | None, terms: Tensor, labels: Tensor, sloped: bool, out: Tensor) -> None:
    """Write `e * (constant + slope * z)` to `out`, plus `bump` at the label. `out` may be `logits`.

    `terms[4, rows]` holds top, constant, slope and bump. Without `sloped`, the slope is zero.
    """
    top, constant, slope, bump = terms[..., None]
    for rows, z, e in _chunks(logits, terms.dtype):
        _centre(z, top[rows], scale, rows)
        if sloped:
            torch.exp(z.clamp_(min=FLOOR), out=e)
            z.mul_(slope[rows]).add_(constant[rows]).mul_(e)
        else:
            z.exp_().mul_(constant[rows])
        out[rows] = z.scatter_add_(-1, labels[rows, None], bump[rows])


def _centre(z: Tensor, top: Tensor, scale: Tensor | None, rows: slice) -> Tensor:
    return z.sub_(top) if scale is None else z.sub_(top).mul_(scale[rows, None])


def _chunks(logits: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A copy of some rows, and a spare buffer of the same size."""
    count, width = logits.shape
    most = MOST_ON_CPU if logits.device.type == "cpu" else MOST_ON_DEVICE
    size = max(min(max(count // SHARE, FEWEST_ELEMENTS // width), most // width, count), 1)
    copy, spare = logits.new_empty((2, size, width), dtype=dtype)
    for start in range(0, count, size):
        rows, held = slice(start, start + size), min(size, count - start)
        yield rows, copy[:held].copy_(logits[rows]), spare[:held]
