"""Find the tokens that samples have in common at their start."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

    Integers = NDArray[numpy.integer[Any]]

HASHES_PER_DOUBLING = 16
HASH_BYTES = 4
LEAST_COMMON = 0.1  # of a sample, for it to be kept beside another


class TokenMemory(NamedTuple):
    """The activation memory of a computed and of a shared token, relative to a token in stock.

    A shared token still takes some, since attention needs every sample's keys whole.
    """

    computed: float = 1.1
    shared: float = 0.35

    def of(self, tokens: int, shared: int) -> int:
        """Return the memory of that many tokens, in stock's tokens, if `shared` of them are not computed."""
        return math.ceil(self.computed * (tokens - shared) + self.shared * shared)


@functools.cache
def _prefix_lengths() -> Integers:
    """Return the lengths at which prefixes are hashed, each about 4% more than the last."""
    import numpy

    return numpy.unique(numpy.round(2 ** (numpy.arange(24 * HASHES_PER_DOUBLING) / HASHES_PER_DOUBLING)).astype(int))


@functools.cache
def _factors(count: int) -> Integers:
    import numpy

    return numpy.random.PCG64(0).random_raw(count) | numpy.uint64(1)


def prefix_hashes(token_ids: Integers) -> bytes:
    """Hash a sample's prefixes at set lengths. The hashes only guide plans, so a collision does no harm."""
    import numpy

    lengths = _prefix_lengths()[: numpy.searchsorted(_prefix_lengths(), len(token_ids), side="right")]
    factors = _factors(1 << len(token_ids).bit_length())[: len(token_ids)]
    sums = numpy.cumsum((token_ids.astype(numpy.uint64) + numpy.uint64(1)) * factors)
    return bytes((sums[lengths - 1] >> numpy.uint64(32)).astype(">u4").tobytes())


class Family(NamedTuple):
    """Samples that share prefixes, in the order of a tree of those prefixes."""

    samples: list[int]
    common: list[int]  # at least this many tokens, between each sample and the next

    def halves(self) -> list[Family]:
        """Split the family in two where neighbours have the least in common, as near to the middle as possible."""
        least, middle = min(self.common), (len(self.common) - 1) / 2
        places = (place for place, common in enumerate(self.common) if common == least)
        cut = min(places, key=lambda place: abs(place - middle)) + 1
        return [Family(self.samples[:cut], self.common[: cut - 1]), Family(self.samples[cut:], self.common[cut:])]


class _Hashed(Protocol):
    @property
    def length(self) -> int:
        """Return the sample's number of tokens."""

    @property
    def prefix_hashes(self) -> bytes:
        """Return what `prefix_hashes` gave for its tokens."""


def families(numbers: Sequence[int], samples: Sequence[_Hashed]) -> list[Family]:
    """Group the samples with these numbers by the prefixes that they share."""
    prefix_lengths = [0, *_prefix_lengths().tolist()]
    groups: list[Family] = []
    last_hashes, last_length = b"", 0
    for hashes, number in sorted((samples[number].prefix_hashes, number) for number in numbers):
        width, length = min(len(hashes), len(last_hashes)), samples[number].length
        different = int.from_bytes(hashes[:width], "big") ^ int.from_bytes(last_hashes[:width], "big")
        common = prefix_lengths[(8 * width - different.bit_length()) // (8 * HASH_BYTES)]
        if common > LEAST_COMMON * min(length, last_length):
            groups[-1].samples.append(number)
            groups[-1].common.append(common)
        else:
            groups.append(Family([number], []))
        last_hashes, last_length = hashes, length
    return groups


@dataclass(frozen=True)
class SharedTokens:
    """Which tokens of a packed micro-batch this rank computes. Each field is an array of positions."""

    computed: Integers  # the first of each set of equal tokens, in order
    spread: Integers  # for every token, its index among the computed ones
    with_logits: Integers  # those whose logits give the responses' log-probs
    starts: Integers  # of the samples, before CP splits them
    ends: Integers  # without their padding


def sharing_of(
    token_ids: Sequence[Integers], widths: Sequence[int], responses: Sequence[int], context: tuple[int, int] = (0, 1)
) -> SharedTokens:
    """Return which tokens to compute, given each sample's token ids, padded width and response length.

    `context` is this rank's CP rank and the CP size. Padding is not computed: it takes the result of its sample's last
    token.
    """
    import numpy

    starts = bounds_of(widths)
    source, previous = numpy.arange(starts[-1]), None
    is_padding, needs_logits = numpy.zeros((2, starts[-1]), bool)
    for sample in sorted(range(len(token_ids)), key=lambda sample: token_ids[sample].astype(">i8").tobytes()):
        start, end = starts[sample], starts[sample] + len(token_ids[sample])
        if previous is not None:
            common = _common(token_ids[sample], token_ids[previous])
            source[start : start + common] = source[starts[previous] : starts[previous] + common]
        source[end : starts[sample + 1]], is_padding[end : starts[sample + 1]] = source[end - 1], True
        needs_logits[max(end - 1 - responses[sample], start) : end - 1] = True
        previous = sample
    local = local_positions(starts, *context)
    real_first = numpy.argsort(is_padding[local], kind="stable")
    distinct, first = numpy.unique(source[local][real_first], return_index=True)
    computed = real_first[first]
    order = numpy.argsort(computed)
    spread = numpy.argsort(order)[numpy.searchsorted(distinct, source[local])]
    ends = numpy.array([start + len(ids) for start, ids in zip(starts, token_ids, strict=False)])
    return SharedTokens(computed[order], spread, numpy.flatnonzero(needs_logits[local]), starts[:-1], ends)


def segments_of(tokens: SharedTokens, queries: int) -> tuple[Integers, Integers, Integers]:
    """Return the keys' positions, and each segment's number of queries and of keys, for attention without CP.

    A sample that has no token of its own has no segment. If the computed tokens are padded to `queries`, that padding
    gets a segment of its own.
    """
    import numpy

    own = numpy.searchsorted(tokens.computed, tokens.ends) - numpy.searchsorted(tokens.computed, tokens.starts)
    padding = queries - len(tokens.computed)
    own, starts, ends = numpy.append(own, padding), numpy.append(tokens.starts, 0), numpy.append(tokens.ends, padding)
    starts, ends = starts[own > 0], ends[own > 0]
    return numpy.concatenate(list(map(numpy.arange, starts, ends))), own[own > 0], ends - starts


def bounds_of(lengths: Sequence[int] | Integers) -> Integers:
    """Return where each of these consecutive lengths begins, and where the last one ends."""
    import numpy

    return numpy.cumsum([0, *lengths])


def local_positions(starts: Integers, rank: int, ranks: int) -> Integers:
    """Return the positions that a CP rank holds, of packed samples that begin at `starts`.

    Megatron cuts each sample into twice as many parts as there are ranks, and gives each rank one from either end.
    """
    import numpy

    if ranks == 1:
        return numpy.arange(starts[-1])
    parts = (numpy.split(numpy.arange(start, end), 2 * ranks) for start, end in itertools.pairwise(starts))
    return numpy.concatenate([part for sample in parts for part in (sample[rank], sample[-1 - rank])])


def _common(first: Integers, second: Integers) -> int:
    """Return the length of the prefix that two samples have in common."""
    import numpy

    width = min(len(first), len(second))
    return int(numpy.argmin(numpy.append(first[:width] == second[:width], False)))
