"""Transformer Engine's kernels for packed sequences. Most serve CP, where a rank has two parts of each sequence.

`bounds` are the sequences' cumulative lengths. Under CP, a log-sum-exp is [head, token].
"""

import torch
from torch import Tensor

from rlpatch.tools.rehearsal.cpu.kernels import refuse
from rlpatch.tools.rehearsal.cpu.kernels.attention import spans


def _parts(bounds: Tensor, count: int, *chosen: int) -> Tensor:
    """Return the tokens in the chosen parts of each sequence, which is cut into `count`."""
    sequences = (
        torch.arange(span.start, span.stop).view(count, (span.stop - span.start) // count) for span in spans(bounds)
    )
    return torch.cat([parts[list(chosen)].flatten() for parts in sequences])


def thd_get_partitioned_indices(bounds: Tensor, total: int, ranks: int, rank: int) -> Tensor:
    """Return one CP rank's tokens. Of twice as many parts as ranks, each rank takes one from either end."""
    if total % (2 * ranks):
        raise RuntimeError(f"{total} tokens cannot be cut into {2 * ranks} parts")
    return _parts(bounds, 2 * ranks, rank, 2 * ranks - 1 - rank).int()


def _half(tensor: Tensor, dimension: int, bounds: Tensor, half: int, length: int) -> Tensor:
    """Return the first or second half of every sequence, followed by zeros up to `length`."""
    chosen = tensor.index_select(dimension, _parts(bounds, 2, half))
    missing = (*chosen.shape[:dimension], length - chosen.shape[dimension], *chosen.shape[dimension + 1 :])
    return torch.cat([chosen, chosen.new_zeros(missing)], dimension)


def thd_read_half_tensor(tensor: Tensor, bounds: Tensor, half: int) -> Tensor:
    """Return half of every sequence. The tensor may have keys and values stacked before its tokens."""
    return _half(tensor, tensor.dim() - 3, bounds, half, tensor.shape[-3] // 2)


def thd_read_second_half_lse(log_sum: Tensor, bounds: Tensor, is_packed: bool, length: int) -> Tensor:
    """Return the log-sum-exp of every sequence's second half."""
    refuse("thd_read_second_half_lse", padded=not is_packed)
    return _half(log_sum, 1, bounds, 1, length)


def thd_second_half_lse_correction(log_sum: Tensor, of_step: Tensor, bounds: Tensor, is_packed: bool) -> None:
    """Add one step of the ring to the log-sum-exp of every sequence's second half."""
    refuse("thd_second_half_lse_correction", padded=not is_packed)
    tokens = _parts(bounds, 2, 1)
    log_sum[:, tokens] = torch.logaddexp(log_sum[:, tokens], of_step[:, : len(tokens)].to(log_sum.dtype))


def thd_out_correction(
    output: Tensor,
    step_output: Tensor,
    log_sum: Tensor,
    step_log_sum: Tensor,
    bounds: Tensor,
    only_second_half: bool,
    is_packed: bool,
) -> None:
    """Add one step's output, weighted by that step's share of each query's attention."""
    refuse("thd_out_correction", padded=not is_packed)
    tokens = _parts(bounds, 2, 1) if only_second_half else _parts(bounds, 1, 0)
    share = (step_log_sum[:, : len(tokens)] - log_sum[:, tokens]).exp().T[..., None]
    output[tokens] += (step_output[: len(tokens)] * share).to(output.dtype)


def thd_grad_correction(gradient: Tensor, of_step: Tensor, bounds: Tensor, *operations: str) -> None:
    """Bring one step's gradient into the two halves of every sequence, each by "add", "copy", "zero" or "none"."""
    has_both = all(operation in ("add", "copy") for operation in operations)
    for half, operation in enumerate(operations):
        tokens = _parts(bounds, 2, half)
        if operation == "zero":
            gradient[..., tokens, :, :] = 0
        elif operation != "none":
            part = of_step[..., tokens if has_both else slice(len(tokens)), :, :]
            gradient[..., tokens, :, :] = {"add": gradient[..., tokens, :, :] + part, "copy": part}[operation]


def convert_thd_to_bshd(tensor: Tensor, bounds: Tensor, rows: int, longest: int) -> Tensor:
    """Return the sequences as the rows of a batch, padded with zeros."""
    batch = tensor.new_zeros((rows, longest, *tensor.shape[1:]))
    for row, span in zip(batch, spans(bounds), strict=True):
        row[: span.stop - span.start] = tensor[span]
    return batch


def convert_bshd_to_thd(batch: Tensor, bounds: Tensor, total: int) -> Tensor:
    """Undo `convert_thd_to_bshd`."""
    tensor = batch.new_zeros((total, *batch.shape[2:]))
    for row, span in zip(batch, spans(bounds), strict=True):
        tensor[span] = row[: span.stop - span.start]
    return tensor
