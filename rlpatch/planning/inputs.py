"""Validate the arguments of `rlpatch.planning.balance` and `rlpatch.planning.pack`."""

import math
import operator
from collections.abc import Iterable
from typing import Any


def sizes(values: Iterable[Any], name: str) -> list[Any]:
    """Return a list, an array or a tensor as a list of numbers. Raise ValueError if one is negative or not finite."""
    numbers = list(values.tolist() if hasattr(values, "tolist") else values)
    if not numbers:
        raise ValueError(f"{name} is empty: there is nothing to plan")
    for index, number in enumerate(numbers):
        if not isinstance(number, int | float) and hasattr(number, "item"):
            numbers[index] = number = number.item()
        if not (isinstance(number, int | float) and 0 <= number < math.inf):
            raise ValueError(f"{name}[{index}] is {number!r}, but must be a finite number that is not negative")
    return numbers


def positive(value: Any, name: str) -> int:
    """Return the value as an int. Raise ValueError, with the argument's name, unless it is an integer of at least 1."""
    try:
        whole = operator.index(value)
    except TypeError:
        whole = 0
    if whole < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}")
    return whole
