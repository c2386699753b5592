"""A division of the logits that is done a few rows at a time, with the rounding that it would have had at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Division:
    by: Tensor  # for each row, in fp32 or wider
    dtype: torch.dtype  # of the quotient
    is_inverted: bool = False  # `by` is the reciprocal, which is how CUDA divides by a plain number

    def of(self, rows: slice) -> Division:
        return replace(self, by=self.by[rows])

    @property
    def factor(self) -> Tensor:
        return self.by if self.is_inverted else self.by.reciprocal()


def divide_(values: Tensor, divisions: Sequence[Division]) -> Tensor:
    """`values` is `[rows, any]`, in the type of the divisors."""
    for each in divisions:
        (values.mul_ if each.is_inverted else values.div_)(each.by[:, None])
        if each.dtype != values.dtype:
            values.copy_(values.to(each.dtype))
    return values
