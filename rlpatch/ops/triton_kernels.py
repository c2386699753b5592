"""The two passes of `plain`, as Triton kernels: one program for each row, which reads it once."""

import contextlib
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlpatch.ops.division import Division

BLOCK, WARPS = 4096, 8
FLOOR = tl.constexpr(-1e4)
LOWEST = tl.constexpr(-3.4028234e38)
UNDIVIDED, DIVIDED, MULTIPLIED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _read(logits, columns, width, by, division: tl.constexpr, rounds: tl.constexpr):  # type: ignore[no-untyped-def]
    """Load a block of a row in fp32, divided and rounded as torch would. Columns past the end are -inf."""
    x = tl.load(logits + columns, mask=columns < width, other=0.0).to(tl.float32)
    if division == DIVIDED:
        x = tl.div_rn(x, by)  # `/` is approximate
    if division == MULTIPLIED:
        x = x * by
    if rounds:
        if logits.dtype.element_ty == tl.bfloat16:  # to the nearest even by hand, since Triton's interpreter truncates
            bits = x.to(tl.uint32, bitcast=True)
            x = tl.where(x == x, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True), x)
        else:
            x = x.to(logits.dtype.element_ty).to(tl.float32)
    return tl.where(columns < width, x, float("-inf"))


# Triton compiles again whenever a number or an address stops dividing by 16, and these follow the count of rows.
@triton.jit(do_not_specialize=["divisors", "out", "out_stride"])
def statistics_kernel(  # type: ignore[no-untyped-def]
    logits,
    divisors,
    out,
    row_stride,
    out_stride,
    width,
    division: tl.constexpr,
    rounds: tl.constexpr,
    block: tl.constexpr,
):
    """Reduce one row with an online softmax, which rescales the sums whenever the maximum rises."""
    row = tl.program_id(0).to(tl.int64)  # 14,135 rows of 151,936 pass 2**31
    logits += row * row_stride
    by = tl.load(divisors + row)
    top = tl.full((), LOWEST, tl.float32)
    total = tl.zeros((), tl.float32)
    weighted = tl.zeros((), tl.float32)
    for start in range(0, width, block):
        x = _read(logits, start + tl.arange(0, block), width, by, division, rounds)
        higher = tl.maximum(top, tl.max(x, 0))
        shift = tl.maximum(top - higher, FLOOR)
        z = tl.maximum(x - higher, FLOOR, propagate_nan=tl.PropagateNan.ALL)
        e = tl.exp(z)
        weighted = (weighted + shift * total) * tl.exp(shift) + tl.sum(e * z, 0)
        total = total * tl.exp(shift) + tl.sum(e, 0)
        top = higher
    tl.store(out + row, top)
    tl.store(out + out_stride + row, total)
    tl.store(out + out_stride + out_stride + row, weighted)


@triton.jit(do_not_specialize=["divisors", "terms", "labels", "term_stride"])
def gradient_kernel(  # type: ignore[no-untyped-def]
    logits,
    divisors,
    terms,
    labels,
    out,
    row_stride,
    out_stride,
    term_stride,
    width,
    division: tl.constexpr,
    rounds: tl.constexpr,
    block: tl.constexpr,
):
    """Write one row's gradient. Each block is read before it is written, so `out` may be `logits`."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    out += row * out_stride
    by = tl.load(divisors + row)
    label = tl.load(labels + row)
    top = tl.load(terms + row)
    constant = tl.load(terms + term_stride + row)
    slope = tl.load(terms + 2 * term_stride + row)
    bump = tl.load(terms + 3 * term_stride + row)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = _read(logits, columns, width, by, division, rounds)
        z = tl.maximum(x - top, FLOOR, propagate_nan=tl.PropagateNan.ALL)
        result = tl.exp(z) * (constant + slope * z) + tl.where(columns == label, bump, 0.0)
        tl.store(out + columns, result.to(out.dtype.element_ty), mask=columns < width)


def statistics(logits: Tensor, divisions: Sequence[Division], out: Tensor) -> None:
    """Do what `plain.statistics` does, in one kernel launch."""
    _launch(statistics_kernel, logits, divisions, out, logits.stride(0), out.stride(0))


def gradient(
    logits: Tensor, divisions: Sequence[Division], terms: Tensor, labels: Tensor, has_slope: bool, out: Tensor
) -> None:
    """Do what `plain.gradient` does, in one kernel launch. The slope is always applied."""
    _launch(gradient_kernel, logits, divisions, terms, labels, out, logits.stride(0), out.stride(0), terms.stride(0))
    torch.autograd.graph.increment_version(out)  # so that autograd notices a later use of overwritten logits


def _launch(kernel: triton.JITFunction, logits: Tensor, divisions: Sequence[Division], *arguments: object) -> None:
    """Launch one program for each row. The kernels take at most one division."""
    count, width = logits.shape
    if divisions:
        (division,) = divisions
        by, mode, rounds = (
            division.by.contiguous(),
            MULTIPLIED if division.is_inverted else DIVIDED,
            division.dtype != torch.float32,
        )
    else:
        by, mode, rounds = logits.new_ones(count, dtype=torch.float32), UNDIVIDED, False
    with torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext():
        # Fusing a multiplication with the subtraction after it would skip a rounding that torch makes.
        options = {"block": BLOCK, "num_warps": WARPS, "enable_fp_fusion": False}
        kernel[(count,)](logits, by, *arguments, width, division=mode.value, rounds=rounds, **options)
