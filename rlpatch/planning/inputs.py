"""Checks shared by the planners."""

import math
import operator
from collections.abc import Iterable
from typing import Any


def sizes(values: Iterable[Any], what: str) -> list[Any]:
    """Plain numbers from a list, an array or a tensor."""
    numbers = list(values.tolist() if hasattr(values, "tolist") else values)
    if not numbers:
        raise ValueError(f"{what} is empty: there is nothing to plan")
    for row, number in enumerate(numbers):
        if not isinstance(number, int | float) and hasattr(number, "item"):
            numbers[row] = number = number.item()
        if not (isinstance(number, int | float) and 0 <= number < math.inf):
            raise ValueError(f"{what}[{row}] is {number!r}, but must be a finite number that is not negative")
    return numbers


def positive(value: Any, what: str) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        whole = 0
    if whole < 1:
        raise ValueError(f"{what} must be a whole number, at least 1, not {value!r}")
    return whole
