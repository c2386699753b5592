"""Find the tokens that rows have in common at their start."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MARKS_PER_DOUBLING = 16
LEAST_COMMON = 0.1  # of a row, for it to be kept beside another
# A token's activations, against those of an unshared one. Attention still sees every row whole.
MEMORY_IF_COMPUTED, MEMORY_IF_SHARED = 1.1, 0.35
MEMORY_IF_MIXED_WHOLE = 0.75  # in place of that, if attention's projections see the rows whole too
SAVED_WORK = 0.95  # of a shared token's, outside attention


def memory(tokens: int, shared: int, if_shared: float = MEMORY_IF_SHARED) -> int:
    """In tokens, if `shared` of them are not computed."""
    return math.ceil(MEMORY_IF_COMPUTED * (tokens - shared) + if_shared * shared)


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
        equal = _common(*(numpy.frombuffer(marks[each], ">u4") for each in (previous, place)))
        common = min(int(_places()[equal - 1]), max(most[previous], most[place])) if found and equal else 0
        if common > LEAST_COMMON * min(lengths[previous], lengths[place]):
            found[-1].rows.append(rows[place])
            found[-1].common.append(common)
        else:
            found.append(Run([rows[place]], []))
        previous = place
    return found


@dataclass(frozen=True)
class Sharing:
    """For one rank's part of a micro-batch, whose rows lie end to end. All are arrays of places."""

    computed: Any  # one of each set of equal tokens
    spread: Any  # for every place, where it is among those
    scored: Any  # whose logits are read


def sharing_of(
    rows: Sequence[Any], widths: Sequence[int], scored: Sequence[int], context: tuple[int, int] = (0, 1)
) -> Sharing:
    """Each row is padded to its width, and `context` is this rank's place among those that share each row.

    Padding is not computed. It takes the result of its row's last token.
    """
    import numpy

    starts = numpy.cumsum([0, *widths])
    source, previous = numpy.arange(starts[-1]), None
    is_padding, is_scored = numpy.zeros((2, starts[-1]), bool)
    for row in sorted(range(len(rows)), key=lambda row: rows[row].astype(">i8").tobytes()):
        start, end = starts[row], starts[row] + len(rows[row])
        if previous is not None:
            common = _common(rows[row], rows[previous])
            source[start : start + common] = source[starts[previous] : starts[previous] + common]
        source[end : starts[row + 1]], is_padding[end : starts[row + 1]] = source[end - 1], True
        is_scored[max(end - 1 - scored[row], start) : end - 1] = True
        previous = row
    own = _own_places(starts, *context)
    real_first = numpy.argsort(is_padding[own], kind="stable")
    kinds, first = numpy.unique(source[own][real_first], return_index=True)
    return Sharing(real_first[first], numpy.searchsorted(kinds, source[own]), numpy.flatnonzero(is_scored[own]))


def _own_places(starts: Any, rank: int, ranks: int) -> Any:
    """Megatron cuts each row into twice as many parts as there are ranks, and gives out one from each end."""
    import numpy

    if ranks == 1:
        return numpy.arange(starts[-1])
    parts = (numpy.split(numpy.arange(start, end), 2 * ranks) for start, end in itertools.pairwise(starts))
    return numpy.concatenate([each for row in parts for each in (row[rank], row[-1 - rank])])


def _common(one: Any, other: Any) -> int:
    import numpy

    width = min(len(one), len(other))
    return int(numpy.argmin(numpy.append(one[:width] == other[:width], False)))
