"""Find the tokens that rows have in common at their start."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MARKS_PER_DOUBLING = 16
LEAST_COMMON = 0.1  # of a row, for it to be kept beside another
# A token's activations, against those of an unshared one. Attention still sees every row whole.
MEMORY_IF_COMPUTED, MEMORY_IF_SHARED = 1.1, 0.35
SAVED_WORK = 0.95  # of a shared token's, outside attention


def memory(tokens: int, shared: int) -> int:
    """In tokens, if `shared` of them are not computed."""
    return math.ceil(MEMORY_IF_COMPUTED * (tokens - shared) + MEMORY_IF_SHARED * shared)


@functools.cache
def _places() -> Any:
    """Prefix lengths that grow by about 4% each."""
    import numpy

    return numpy.unique(numpy.round(2 ** (numpy.arange(24 * MARKS_PER_DOUBLING) / MARKS_PER_DOUBLING)).astype(int))


@functools.cache
def _factors(count: int) -> Any:
    import numpy

    return numpy.random.PCG64(0).random_raw(count) | numpy.uint64(1)


def marks_of(tokens: Any) -> bytes:
    """Four bytes for each of a row's prefixes at set lengths. They only guide plans, so a collision does no harm."""
    import numpy

    places = _places()[: numpy.searchsorted(_places(), len(tokens), side="right")]
    factors = _factors(1 << len(tokens).bit_length())[: len(tokens)]
    sums = numpy.cumsum((tokens.astype(numpy.uint64) + numpy.uint64(1)) * factors)
    return bytes((sums[places - 1] >> numpy.uint64(32)).astype(">u4").tobytes())


@dataclass(frozen=True)
class Run:
    """Rows in the order of a tree of their prefixes."""

    rows: list[int]
    common: list[int]  # at least this many tokens, between each row and the next

    def halves(self) -> list["Run"]:
        """Cut where the least is lost, and of such places, nearest to the middle."""
        middle = (len(self.common) - 1) / 2
        cut = min(range(len(self.common)), key=lambda place: (self.common[place], abs(place - middle)))
        return [Run(self.rows[: cut + 1], self.common[:cut]), Run(self.rows[cut + 1 :], self.common[cut + 1 :])]


def runs(rows: Sequence[int], marks: Sequence[bytes], lengths: Sequence[int], most: Sequence[int]) -> list[Run]:
    """The families of rows that share enough. `most` limits what counts of each row's prefix."""
    import numpy

    found: list[Run] = []
    previous = 0
    for place in sorted(range(len(rows)), key=marks.__getitem__):
        pair = [numpy.frombuffer(marks[each], ">u4") for each in (previous, place)]
        width = min(map(len, pair))
        equal = int(numpy.argmin(numpy.append(pair[0][:width] == pair[1][:width], False)))
        common = min(int(_places()[equal - 1]), max(most[previous], most[place])) if found and equal else 0
        if common > LEAST_COMMON * min(lengths[previous], lengths[place]):
            found[-1].rows.append(rows[place])
            found[-1].common.append(common)
        else:
            found.append(Run([rows[place]], []))
        previous = place
    return found


def tree_of(rows: Sequence[Any], widths: Sequence[int]) -> tuple[Any, Any]:
    """For rows that lie end to end, each padded to its width: the places to compute, and each place's among those.

    Padding is never computed. It takes the result of its row's last token.
    """
    import numpy

    starts = numpy.cumsum([0, *widths])
    source = numpy.arange(starts[-1])
    previous = None
    for row in sorted(range(len(rows)), key=lambda row: rows[row].astype(">i8").tobytes()):
        start, length = starts[row], len(rows[row])
        if previous is not None:
            width = min(length, len(rows[previous]))
            common = int(numpy.argmin(numpy.append(rows[row][:width] == rows[previous][:width], False)))
            source[start : start + common] = source[starts[previous] : starts[previous] + common]
        source[start + length : starts[row + 1]] = source[start + length - 1]
        previous = row
    is_computed = source == numpy.arange(len(source))
    return numpy.flatnonzero(is_computed), (numpy.cumsum(is_computed) - 1)[source]
