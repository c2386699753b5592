"""The two passes of `plain`, as Triton kernels: one program for each row, which reads it once."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 4096, 8
FLOOR = tl.constexpr(-1e4)
LOWEST = tl.constexpr(-3.4028234e38)


@triton.jit
def statistics_kernel(  # type: ignore[no-untyped-def]
    logits, scales, out, row_stride, out_stride, width, block: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)  # 14,135 rows of 151,936 pass 2**31
    logits += row * row_stride
    scale = tl.load(scales + row)
    top = tl.full((), LOWEST, tl.float32)
    total = tl.zeros((), tl.float32)
    weighted = tl.zeros((), tl.float32)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(x, 0))
        shift = tl.maximum((top - higher) * scale, FLOOR)
        z = tl.maximum((x - higher) * scale, FLOOR, propagate_nan=tl.PropagateNan.ALL)
        e = tl.exp(z)
        weighted = (weighted + shift * total) * tl.exp(shift) + tl.sum(e * z, 0)
        total = total * tl.exp(shift) + tl.sum(e, 0)
        top = higher
    tl.store(out + row, top)
    tl.store(out + out_stride + row, total)
    tl.store(out + out_stride + out_stride + row, weighted)


@triton.jit
def gradient_kernel(  # type: ignore[no-untyped-def]
    logits, scales, terms, labels, out, row_stride, out_stride, term_stride, width, block: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    out += row * out_stride
    scale = tl.load(scales + row)
    label = tl.load(labels + row)
    top = tl.load(terms + row)
    constant = tl.load(terms + term_stride + row)
    slope = tl.load(terms + 2 * term_stride + row)
    bump = tl.load(terms + 3 * term_stride + row)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        z = tl.maximum((x - top) * scale, FLOOR, propagate_nan=tl.PropagateNan.ALL)
        result = tl.exp(z) * (constant + slope * z) + tl.where(columns == label, bump, 0.0)
        tl.store(out + columns, result.to(out.dtype.element_ty), mask=columns < width)


def statistics(logits: Tensor, scale: Tensor | None, out: Tensor) -> None:
    _launch(statistics_kernel, logits, scale, out, logits.stride(0), out.stride(0))


def gradient(logits: Tensor, scale: Tensor | None, terms: Tensor, labels: Tensor, sloped: bool, out: Tensor) -> None:
    _launch(gradient_kernel, logits, scale, terms, labels, out, logits.stride(0), out.stride(0), terms.stride(0))
    torch.autograd.graph.increment_version(out)  # so that autograd notices a later use of overwritten logits


def _launch(kernel: Any, logits: Tensor, scale: Tensor | None, *arguments: object) -> None:
    count, width = logits.shape
    scales = logits.new_ones(count, dtype=torch.float32) if scale is None else scale.contiguous()
    with torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext():
        kernel[(count,)](logits, scales, *arguments, width, block=BLOCK, num_warps=WARPS)
