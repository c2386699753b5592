"""Take the results of a log-prob pass apart by sample, and put them together in other groups."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from rlpatch.batching.interfaces import LossResult


def sample_tensors(result: LossResult) -> list[Tensor]:
    """Return the tensors in a micro-batch's result whose first dimension is the samples."""
    from torch.utils import _pytree

    return list(filter(_has_rows, _pytree.tree_leaves(result)))


def _has_rows(leaf: object) -> bool:
    return getattr(leaf, "ndim", 0) > 0


def rows_of(tensor: Tensor) -> list[Tensor]:
    """Return a view of each row of a padded or nested tensor."""
    if tensor.is_nested and tensor._ragged_idx == 1 and tensor._lengths is None:
        # `unbind` would go through the nested tensor's Python dispatch for every row.
        return list(tensor.values().split(tensor.offsets().diff().tolist()))
    return list(tensor.unbind())


def split_result(result: LossResult, count: int) -> list[list[Tensor]]:
    """Return each of the `count` samples' rows of the tensors in a micro-batch's result."""
    columns = list(map(rows_of, sample_tensors(result)))
    return [[column[row] for column in columns] for row in range(count)]


def join_results(like: LossResult, by_sample: list[list[list[Tensor] | None]]) -> list[LossResult]:
    """Return a result for each list of samples. `like` is any micro-batch's, and a filler gets zeros."""
    import torch
    from torch.utils import _pytree

    leaves, structure = _pytree.tree_flatten(like)
    positions = [position for position, leaf in enumerate(leaves) if _has_rows(leaf)]

    def joined(samples: list[list[Tensor] | None]) -> LossResult:
        new_leaves = list(leaves)
        for column, position in enumerate(positions):
            leaf = leaves[position]
            parts = [
                sample[column].to(leaf.device) if sample else torch.zeros_like(rows_of(leaf)[0]) for sample in samples
            ]
            new_leaves[position] = (
                torch.nested.as_nested_tensor(parts, layout=torch.jagged) if leaf.is_nested else torch.stack(parts)
            )
        return _pytree.tree_unflatten(new_leaves, structure)

    return list(map(joined, by_sample))
