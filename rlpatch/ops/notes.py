"""The ops that a lazy tensor can record: views, clones, casts to fp32, divisions and `cat`.

Each function here works out an op's result as a `Value`, without touching the logits. Its `args` are the op's
arguments, with a `Value` in place of each lazy tensor. It returns None if the op must really run.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlpatch.ops.division import Division
from rlpatch.ops.softmax import working_type

VIEWS = ("squeeze", "unsqueeze", "__getitem__")
DIVISIONS_IN_PLACE, DIVISIONS = ("div_", "__itruediv__", "__idiv__"), ("div", "__truediv__", "__div__")


@dataclass
class Memory:
    """The storage that a tensor shares with its views. Dividing one of them in place divides them all."""

    divisions: tuple[Division, ...] = ()  # of the model's rows; replaced, never changed


@dataclass(eq=False)
class Value:
    """A tensor that the trainer would have had, described by the rows of the model's logits that it holds."""

    rows: Tensor  # [..., 1]: which of the model's rows each row is, or -1 for a row of zeros
    memory: Memory
    dtype: torch.dtype
    logits_shape: torch.Size  # the model's logits as a matrix: rows and vocabulary
    real: Tensor | None = None  # once the recorded ops have been replayed

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the real tensor."""
        return (*self.rows.shape[:-1], self.logits_shape[1])

    def copied(self, rows: Tensor, dtype: torch.dtype | None = None) -> Value:
        """Return a value with these rows and a storage of its own, which starts with the divisions made so far."""
        return Value(rows, Memory(self.memory.divisions), dtype or self.dtype, self.logits_shape)


def view(name: str, function: Any, args: Any) -> Value | None:
    """Return the result of a squeeze, unsqueeze or basic indexing that keeps each row whole."""
    value, *rest = args
    if name not in VIEWS or not all(isinstance(index, int | slice | type(...)) for index in tree_leaves(rest)):
        return None
    try:
        rows, shape = function(value.rows, *rest), function(torch.empty(value.shape, device="meta"), *rest).shape
    except (IndexError, ValueError):  # the real tensor will say so
        return None
    whole_rows = rows.shape == (*shape[:-1], 1) and shape[-1:] == value.shape[-1:]
    return Value(rows, value.memory, value.dtype, value.logits_shape) if whole_rows else None


def change(name: str, args: Any) -> Value | None:
    """Return the result of an op that writes memory: a copy, a division or a concatenation."""
    return _copy(name, args) or _division(name, args) or _concatenation(name, args)


def _copy(name: str, args: Any) -> Value | None:
    if name not in ("clone", "float") or len(args) > 1 or args[0].dtype == torch.float64:
        return None
    value: Value = args[0]
    if name == "float" and value.dtype == torch.float32:
        return value
    return value.copied(value.rows, torch.float32 if name == "float" else None)


def _division(name: str, args: Any) -> Value | None:
    if name not in (*DIVISIONS, *DIVISIONS_IN_PLACE) or len(args) != 2 or not isinstance(args[0], Value):
        return None
    value, divisor = args
    if not _divides_rows(divisor, value):
        return None
    result: Value = value if name in DIVISIONS_IN_PLACE else value.copied(value.rows)
    if isinstance(divisor, Tensor) or divisor != 1:
        by = value.rows.new_ones(
            value.logits_shape[0] + 1, dtype=working_type(value.dtype)
        )  # one more, for rows of zeros
        is_inverted = by.is_cuda and not isinstance(divisor, Tensor)
        by[value.rows] = by[value.rows] / divisor if is_inverted else by[value.rows] * divisor
        result.memory.divisions += (Division(by[:-1], value.dtype, is_inverted),)
    return result


def _divides_rows(divisor: Any, value: Value) -> bool:
    """Return whether the divisor is constant along each row, needs no gradient, and keeps the dtype."""
    if not isinstance(divisor, Tensor):
        return isinstance(divisor, int | float) and divisor > 0
    sizes = zip(reversed(divisor.shape), reversed(value.rows.shape), strict=False)
    fits = divisor.dim() <= value.rows.dim() and all(size in (1, wanted) for size, wanted in sizes)
    is_constant = type(divisor) is Tensor and not divisor.requires_grad and divisor.device == value.rows.device
    return fits and is_constant and divisor.dtype in (value.dtype, *_narrower_dtypes(value.dtype))


def _narrower_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (torch.bfloat16, torch.float16) if dtype == torch.float32 else ()


def _concatenation(name: str, args: Any) -> Value | None:
    """Return the result of `cat` over slices of one tensor in their original order, so that no row comes twice."""
    if name != "cat" or len(args) > 1 or not all(isinstance(part, Value) and len(part.shape) > 1 for part in args[0]):
        return None
    first: Value = args[0][0]
    if any(part.memory is not first.memory or part.shape[1:] != first.shape[1:] for part in args[0]):
        return None
    rows = torch.cat([part.rows for part in args[0]])
    return first.copied(rows) if (rows.flatten().diff() > 0).all() else None
