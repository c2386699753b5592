"""Find the tokens that samples have in common at their start."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

HASHES_PER_DOUBLING = 16
HASH_BYTES = 4
LEAST_COMMON = 0.1  # of a sample, for it to be kept beside another
SAVED_WORK = 0.95  # of a shared token's, outside attention


class TokenMemory(NamedTuple):
    """A token's activations when prefixes are shared, against stock's. Attention still sees every sample whole."""

    computed: float = 1.1
    shared: float = 0.35

    def of(self, tokens: int, shared: int) -> int:
        """Return the memory of that many tokens, in stock's tokens, if `shared` of them are not computed."""
        return math.ceil(self.computed * (tokens - shared) + self.shared * shared)


@functools.cache
def _places() -> Any:
    """Prefix lengths that grow by about 4% each."""
    import numpy

    return numpy.unique(numpy.round(2 ** (numpy.arange(24 * HASHES_PER_DOUBLING) / HASHES_PER_DOUBLING)).astype(int))


@functools.cache
def _factors(count: int) -> Any:
    import numpy

    return numpy.random.PCG64(0).random_raw(count) | numpy.uint64(1)


def prefix_hashes(token_ids: Any) -> bytes:
    """Hash a sample's prefixes at set lengths. The hashes only guide plans, so a collision does no harm."""
    import numpy

    places = _places()[: numpy.searchsorted(_places(), len(token_ids), side="right")]
    factors = _factors(1 << len(token_ids).bit_length())[: len(token_ids)]
    sums = numpy.cumsum((token_ids.astype(numpy.uint64) + numpy.uint64(1)) * factors)
    return bytes((sums[places - 1] >> numpy.uint64(32)).astype(">u4").tobytes())


class Family(NamedTuple):
    """Samples in the order of a tree of their prefixes."""

    samples: list[int]
    common: list[int]  # at least this many tokens, between each sample and the next

    def halves(self) -> list[Family]:
        """Cut where the least is lost, and of such places, nearest to the middle."""
        least, middle = min(self.common), (len(self.common) - 1) / 2
        places = (place for place, common in enumerate(self.common) if common == least)
        cut = min(places, key=lambda place: abs(place - middle)) + 1
        return [Family(self.samples[:cut], self.common[: cut - 1]), Family(self.samples[cut:], self.common[cut:])]


class _Hashed(Protocol):
    @property
    def length(self) -> int: ...

    @property
    def prefix_hashes(self) -> bytes: ...


def families(numbers: Sequence[int], samples: Sequence[_Hashed]) -> list[Family]:
    """Group the samples with these numbers by the prefixes that they share."""
    prefix_lengths = [0, *_places().tolist()]
    found: list[Family] = []
    last_hashes, last_length = b"", 0
    for hashes, number in sorted((samples[number].prefix_hashes, number) for number in numbers):
        width, length = min(len(hashes), len(last_hashes)), samples[number].length
        different = int.from_bytes(hashes[:width], "big") ^ int.from_bytes(last_hashes[:width], "big")
        common = prefix_lengths[(8 * width - different.bit_length()) // (8 * HASH_BYTES)]
        if common > LEAST_COMMON * min(length, last_length):
            found[-1].samples.append(number)
            found[-1].common.append(common)
        else:
            found.append(Family([number], []))
        last_hashes, last_length = hashes, length
    return found


@dataclass(frozen=True)
class Sharing:
    """For one rank's part of a micro-batch, whose rows lie end to end. All are arrays of places."""

    computed: Any  # one of each set of equal tokens
    spread: Any  # for every place, where it is among those
    with_logits: Any  # those whose logits give the responses' log-probs


def sharing_of(
    rows: Sequence[Any], widths: Sequence[int], responses: Sequence[int], context: tuple[int, int] = (0, 1)
) -> Sharing:
    """Each row is padded to its width, and `context` is this rank's place among those that share each row.

    Padding is not computed. It takes the result of its row's last token.
    """
    import numpy

    starts = numpy.cumsum([0, *widths])
    source, previous = numpy.arange(starts[-1]), None
    is_padding, needs_logits = numpy.zeros((2, starts[-1]), bool)
    for row in sorted(range(len(rows)), key=lambda row: rows[row].astype(">i8").tobytes()):
        start, end = starts[row], starts[row] + len(rows[row])
        if previous is not None:
            common = _common(rows[row], rows[previous])
            source[start : start + common] = source[starts[previous] : starts[previous] + common]
        source[end : starts[row + 1]], is_padding[end : starts[row + 1]] = source[end - 1], True
        needs_logits[max(end - 1 - responses[row], start) : end - 1] = True
        previous = row
    own = own_places(starts, *context)
    real_first = numpy.argsort(is_padding[own], kind="stable")
    kinds, first = numpy.unique(source[own][real_first], return_index=True)
    return Sharing(real_first[first], numpy.searchsorted(kinds, source[own]), numpy.flatnonzero(needs_logits[own]))


def own_places(starts: Any, rank: int, ranks: int) -> Any:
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
