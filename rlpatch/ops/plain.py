"""The two passes over a matrix of logits, in torch, a few rows at a time.

For each row, `z` is the divided logits minus their maximum, `top`, and `e = exp(z)`. `triton_kernels` has the same two
functions.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlpatch.ops.division import Division, divide_

FLOOR = -1e4  # exp gives exactly 0 here, and 0 times this is not NaN, as it is for -inf
FEWEST_CHUNKS = 64  # a chunk is at most 1/64 of the rows, so two fp32 buffers are at most 1/16 of 16-bit logits
FEWEST_ELEMENTS = 1 << 15
MOST_ON_CPU, MOST_ON_DEVICE = 1 << 18, 1 << 25  # elements: what stays in the cache; what keeps a GPU busy


def statistics(logits: Tensor, divisions: Sequence[Division], out: Tensor) -> None:
    """Fill `out[3, rows]` with each row's `top`, sum of `e`, and sum of `e * z`."""
    top, total, weighted = out[..., None]
    for rows, z, e in _chunks(logits, divisions, out.dtype):
        torch.amax(z, -1, keepdim=True, out=top[rows]).clamp_(min=torch.finfo(z.dtype).min)
        torch.exp(z.sub_(top[rows]).clamp_(min=FLOOR), out=e)
        torch.sum(e, -1, keepdim=True, out=total[rows])
        torch.sum(e.mul_(z), -1, keepdim=True, out=weighted[rows])


def gradient(
    logits: Tensor, divisions: Sequence[Division], terms: Tensor, labels: Tensor, has_slope: bool, out: Tensor
) -> None:
    """Write `e * (constant + slope * z)` to `out`, plus `bump` at the label. `out` may be `logits`.

    `terms[4, rows]` holds top, constant, slope and bump. Without `has_slope`, the slope is zero.
    """
    top, constant, slope, bump = terms[..., None]
    for rows, z, e in _chunks(logits, divisions, terms.dtype):
        z.sub_(top[rows])
        if has_slope:
            torch.exp(z.clamp_(min=FLOOR), out=e)
            z.mul_(slope[rows]).add_(constant[rows]).mul_(e)
        else:
            z.exp_().mul_(constant[rows])
        out[rows] = z.scatter_add_(-1, labels[rows, None], bump[rows])


def _chunks(
    logits: Tensor, divisions: Sequence[Division], dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk's rows, a divided copy of its logits, and a spare buffer of the same size."""
    count, width = logits.shape
    most = MOST_ON_CPU if logits.device.type == "cpu" else MOST_ON_DEVICE
    size = max(min(max(count // FEWEST_CHUNKS, FEWEST_ELEMENTS // width), most // width, count), 1)
    copy, spare = logits.new_empty((2, size, width), dtype=dtype)
    for start in range(0, count, size):
        rows, length = slice(start, start + size), min(size, count - start)
        yield (
            rows,
            divide_(copy[:length].copy_(logits[rows]), [division.for_rows(rows) for division in divisions]),
            spare[:length],
        )
