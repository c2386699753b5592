"""Take the results of a log-prob pass apart by sample, and put them together in other groups."""

from typing import Any


def row_tensors(result: Any) -> list[Any]:
    """Return the tensors in a micro-batch's result that have a row for each sample."""
    from torch.utils import _pytree

    return list(filter(_has_rows, _pytree.tree_leaves(result)))


def _has_rows(leaf: object) -> bool:
    return getattr(leaf, "ndim", 0) > 0


def rows_of(tensor: Any) -> list[Any]:
    """Return views of its rows. `unbind` would go through a nested tensor's Python dispatch for every one."""
    if tensor.is_nested and tensor._ragged_idx == 1 and tensor._lengths is None:
        return list(tensor.values().split(tensor.offsets().diff().tolist()))
    return list(tensor.unbind())


def split_result(result: Any, count: int) -> list[Any]:
    """Return each sample's rows of all those tensors."""
    columns = list(map(rows_of, row_tensors(result)))
    return [[column[row] for column in columns] for row in range(count)]


def join_results(like: Any, by_sample: list[list[Any]]) -> list[Any]:
    """Return a result for each list of samples. `like` is any micro-batch's, and a filler row gets zeros."""
    import torch
    from torch.utils import _pytree

    leaves, shape = _pytree.tree_flatten(like)
    places = [place for place, leaf in enumerate(leaves) if _has_rows(leaf)]

    def joined(rows: list[Any]) -> Any:
        own = list(leaves)
        for column, place in enumerate(places):
            leaf = leaves[place]
            parts = [row[column].to(leaf.device) if row else torch.zeros_like(rows_of(leaf)[0]) for row in rows]
            own[place] = (
                torch.nested.as_nested_tensor(parts, layout=torch.jagged) if leaf.is_nested else torch.stack(parts)
            )
        return _pytree.tree_unflatten(own, shape)

    return list(map(joined, by_sample))
