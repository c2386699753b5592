"""cuBLAS's matrix products, as Transformer Engine and Apex offer them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlpatch.tools.rehearsal.cpu import flops
from rlpatch.tools.rehearsal.cpu.kernels import refuse, without_scratch_space

ROUNDS_BY_SHAPE_VARIABLE = "_RLPATCH_ROUNDS_BY_SHAPE"
MOST_SPLITS = 4
DTYPES = {"kFloat32": torch.float32, "kBFloat16": torch.bfloat16, "kFloat16": torch.float16}


def _product(a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool) -> Tensor:
    """Return cuBLAS's product in fp32. It reads matrices by columns, so in torch's terms `b` is on the left."""
    left, right = b.flatten(0, -2).float(), a.flatten(0, -2).float()
    left, right = left.T if transpose_b else left, right.T if transpose_a else right
    flops.count.total += 2 * left.numel() * right.shape[1]
    if not os.environ.get(ROUNDS_BY_SHAPE_VARIABLE):
        return left @ right
    # cuBLAS chooses by the shape how to split the sum, and may round each part. So a token's result depends on how many
    # others there are, but the same shape always gives the same bits.
    splits = 1 + len(left) % MOST_SPLITS
    parts = zip(left.tensor_split(splits, 1), right.tensor_split(splits), strict=True)
    return torch.stack([(columns @ rows).to(a.dtype).float() for columns, rows in parts]).sum(0)


def _store(result: Tensor, out: Tensor, *, accumulate: bool) -> Tensor:
    result = result.view(out.shape)
    return out.copy_(result + out if accumulate else result)


@without_scratch_space
def generic_gemm(
    a: Tensor,
    transpose_a: bool,
    b: Tensor,
    transpose_b: bool,
    out: Tensor | None,
    quantizer: object,
    out_dtype: Any,
    bias: Tensor | None,
    _bias_dtype: object,
    gelu: bool,
    gelu_input: Tensor | None,
    is_gradient: bool,
    _workspace: Tensor,
    _workspace_size: int,
    accumulate: bool,
    _use_split_accumulator: bool,  # for FP8
    *,
    alpha: float = 1.0,
    beta: float | None = None,
    **overlap: object,
) -> tuple[Tensor, Tensor | None, None, None]:
    """Return the product, and in a weight's backward pass the gradient of its bias."""
    scales_out = beta is not None and beta != float(accumulate)
    refuse("generic_gemm", quantizer=quantizer, gelu=gelu, gelu_input=gelu_input, beta=scales_out, **overlap)
    result, bias_gradient = _product(a, transpose_a, b, transpose_b), None
    if alpha != 1:
        result *= alpha
    if bias is not None and is_gradient:
        bias_gradient = b.flatten(0, -2).sum(0, dtype=torch.float32).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is not None:
        return _store(result, out, accumulate=accumulate), bias_gradient, None, None
    # Autograd takes a view that a custom function returns for one that must not be written.
    shape = result.shape if transpose_b else (*b.shape[:-1], result.shape[-1])
    result = result.to(a.dtype if out_dtype is None else DTYPES[out_dtype.name]).view(shape).detach()
    return result, bias_gradient, None, None


@without_scratch_space
def te_general_grouped_gemm(
    a: Sequence[Tensor],
    transpose_a: bool,
    b: Sequence[Tensor],
    transpose_b: bool,
    out: Sequence[Tensor],
    _out_dtype: object,
    tokens: Sequence[int] | None,
    biases: Sequence[Tensor],
    _bias_dtype: object,
    is_single_output: bool,
    gelu_inputs: Sequence[Tensor],
    is_gradient: bool,
    _workspaces: Sequence[Tensor],
    _workspace_size: int,
    accumulate: bool,
    _use_split_accumulator: bool,
    _multiprocessors: int,
) -> Sequence[Tensor]:
    """Write each expert's product, and return the biases. In backward those are overwritten with their gradients."""
    refuse("te_general_grouped_gemm", gelu=any(tensor.numel() for tensor in gelu_inputs))
    outputs = out[0].flatten(0, -2).split([len(part) for part in b]) if is_single_output else out
    for a_part, b_part, output, bias in zip(a, b, outputs, biases, strict=True):
        result = _product(a_part, transpose_a, b_part, transpose_b)
        if bias.numel() and is_gradient:
            bias.copy_(b_part.sum(0, dtype=torch.float32))
        elif bias.numel():
            result += bias
        _store(result, output, accumulate=accumulate)
    return biases


@without_scratch_space
def wgrad_gemm_accum_fp32(inputs: Tensor, output_gradient: Tensor, main_grad: Tensor) -> None:
    """Add a weight's gradient to `main_grad`. Megatron's own linear layers use this, such as the head."""
    _store(_product(inputs, False, output_gradient, True), main_grad, accumulate=True)


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
