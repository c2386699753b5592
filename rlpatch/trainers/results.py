"""Take the results of a log-prob pass apart by row, and put them together in other groups."""

import zlib
from collections.abc import Mapping
from typing import Any


def _has_rows(leaf: object) -> bool:
    return getattr(leaf, "ndim", 0) > 0


def tensors_by_row(result: Any, rows: int) -> list[Any]:
    from torch.utils import _pytree

    columns = [leaf.unbind() for leaf in _pytree.tree_leaves(result) if _has_rows(leaf)]
    return [[column[row] for column in columns] for row in range(rows)]


def tensors_as_stock(like: Any, by_row: list[list[Any]]) -> list[Any]:
    """`like` is any micro-batch's result. A row that was left out gets zeros."""
    import torch
    from torch.utils import _pytree

    leaves, shape = _pytree.tree_flatten(like)
    places = [place for place, leaf in enumerate(leaves) if _has_rows(leaf)]

    def joined(rows: list[Any]) -> Any:
        own = list(leaves)
        for column, place in enumerate(places):
            leaf = leaves[place]
            parts = [row[column].to(leaf.device) if row else torch.zeros_like(leaf.unbind()[0]) for row in rows]
            own[place] = (
                torch.nested.as_nested_tensor(parts, layout=torch.jagged) if leaf.is_nested else torch.stack(parts)
            )
        return _pytree.tree_unflatten(own, shape)

    return list(map(joined, by_row))


def image_patches(inputs: Mapping[str, Any] | None) -> int:
    """Of one row. Later pipeline stages may get the grids without the pixels."""
    given = {key: value for key, value in (inputs or {}).items() if value is not None}
    grids = [int(value.prod(-1).sum()) for key, value in given.items() if key.endswith("grid_thw")]
    return sum(grids or [len(value) for key, value in given.items() if key.startswith("pixel_values")])


def with_images(ids: Any, inputs: Mapping[str, Any] | None) -> Any:
    """Ids that equal another row's only if its images do too."""
    import torch

    digest = 0
    for _, value in sorted((inputs or {}).items()):
        if isinstance(value, torch.Tensor) and value.numel():
            digest = zlib.crc32(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, digest)
    return ids.astype("int64") + (digest << 24) if digest else ids
