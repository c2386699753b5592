"""Divide the logits a few rows at a time, with the rounding that dividing the whole tensor would give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Division:
    """A division of each row of the logits by a number, such as the temperature."""

    by: Tensor  # for each row, in fp32 or wider
    dtype: torch.dtype  # of the quotient
    is_inverted: bool = False  # `by` is the reciprocal, which is how CUDA divides by a plain number

    def for_rows(self, rows: slice) -> Division:
        """Return the part of the division that applies to these rows."""
        return replace(self, by=self.by[rows])

    @property
    def factor(self) -> Tensor:
        """Return what each row, and so each row's gradient, is multiplied by."""
        return self.by if self.is_inverted else self.by.reciprocal()


def divide_(values: Tensor, divisions: Sequence[Division]) -> Tensor:
    """Apply the divisions in place to `[rows, columns]` values of the divisors' dtype, rounding after each."""
    for division in divisions:
        (values.mul_ if division.is_inverted else values.div_)(division.by[:, None])
        if division.dtype != values.dtype:
            values.copy_(values.to(division.dtype))
    return values
