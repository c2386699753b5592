"""Forecast a pass's memory from the passes that were measured, and work out what the free memory can buy.

A micro-batch's memory is a sum of parts that each grow in proportion to one of its counts, or not at all. So if no
count is more than twice that of a measured micro-batch, it needs at most twice the memory. Every forecast here is such
a bound, from the reading that gives the lowest. No model of the layers is needed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

REMEMBERED = 32  # passes
UNEVEN_ROUTING = 1.3  # times a measured layer, where the other ranks' routers decide how many tokens this one gets
SIZES = [round(2 ** (step / 16)) for step in range(4 * 16, 22 * 16)]  # in tokens, each about 4% more than the last
SHARES_EVERY = 4  # of those sizes, the ranks vote on the layers that could be kept


class Load(NamedTuple):
    """The counts that a micro-batch's memory grows with. `with_logits` must stay last."""

    size: int  # its tokens, of which a shared one counts only in part
    computed: int  # the tokens that the layers run on
    in_flight: int = 0  # those of all micro-batches that a pipeline stage holds at the same time
    largest_peer: int = 0  # under expert parallelism: the largest size on any DP rank
    attention_area: int = 0  # where samples keep their padding: the tokens times the width
    image_patches: int = 0
    with_logits: int = 0


class Kept(NamedTuple):
    """The activations that were kept, and not recomputed, as one micro-batch's backward pass began."""

    in_flight: int = 0  # bytes, with those of later micro-batches
    largest_layer: int = 0


class _Reading(NamedTuple):
    """The most that a measured micro-batch needs, in bytes."""

    load: Load
    beside_kept: int  # beyond its kept layers, if it keeps any
    recomputing: int  # if it keeps none. It then holds one layer at a time


@dataclass
class Forecast:
    """What one kind of pass has been measured to allocate on this rank, beyond what was allocated as it began."""

    logits_bytes: float  # the most that one more token's logits may take
    layers_held: int = 1  # how many forward passes through a model chunk keep their activations at the same time
    highest: float = 0.0  # the most that any pass has used, or was expected to
    _peaks: deque[list[_Reading]] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    _layers: deque[tuple[Load, list[int]]] = field(default_factory=lambda: deque(maxlen=2 * REMEMBERED))
    _surprises: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED))

    @property
    def is_measured(self) -> bool:
        """Return whether any pass has been measured."""
        return bool(self._peaks)

    def add_pass(self, loads: Sequence[Load], peak: int, kept: Mapping[int, Kept], expected: float | None) -> None:
        """Learn from a pass's peak. `kept` is by the micro-batch's index, and `expected` is what was forecast."""
        readings = []
        for index, load in enumerate(loads):
            own = kept.get(index, Kept())
            readings.append(_Reading(load, peak - own.in_flight, peak - own.in_flight + own.largest_layer))
        telling = {
            max(readings),
            max(readings, key=lambda reading: reading.load.computed),
            min(readings, key=lambda reading: (reading.beside_kept, -reading.load.size)),
        }
        self._peaks.append([reading for reading in telling if reading.beside_kept > 0])
        self._surprises.append(peak / expected if expected else 1.0)
        self.highest = max(self.highest, peak, expected or 0)

    def add_layers(self, load: Load, layer_bytes: list[int]) -> None:
        """Learn what each layer of a model chunk holds for its backward pass, from the last layer to the first."""
        self._layers.append((load._replace(in_flight=0), layer_bytes))

    def room(self, available: float) -> float:
        """Return how much of the available memory the next pass may plan to use.

        It goes halfway from the highest pass so far, and one layer more, so that it does not stop short of the last.
        It holds back as much as any forecast has been exceeded by.
        """
        layer = max(self._layers[-1][1]) if self._layers else 0
        return min(available, (self.highest + available) / 2 + layer) / max([1.0, *self._surprises])

    def recomputing(self, loads: Sequence[Load]) -> NDArray[Any]:
        """Return the most that each micro-batch needs with stock's recomputation. That is infinite if unknown."""
        return self._bound(loads, "recomputing")

    def _bound(self, loads: Sequence[Load], figure: str) -> NDArray[Any]:
        import numpy

        readings = [reading for readings in self._peaks for reading in readings]
        if not readings:
            return numpy.full(len(loads), numpy.inf)
        measured, needed = [reading.load for reading in readings], [getattr(reading, figure) for reading in readings]
        times = _times(loads, measured)
        covered = numpy.where(numpy.isinf(times), 0, times) * [load.with_logits for load in measured]
        more_logits = (numpy.array([[load.with_logits] for load in loads]) - covered).clip(min=0)
        return numpy.asarray((times * needed + self.logits_bytes * more_logits).min(axis=1))

    def _keeping(self, loads: Sequence[Load]) -> NDArray[Any]:
        """Return, for each micro-batch, the most that keeping the last 0, 1, 2, ... layers of every chunk adds."""
        import numpy

        if not self._layers:
            return numpy.zeros((len(loads), 1))
        measured, layer_bytes = zip(*self._layers, strict=True)
        sums = numpy.cumsum(layer_bytes, axis=1).clip(min=1)
        times = _times([load._replace(in_flight=0) for load in loads], measured)
        best = (times * sums[:, -1]).argmin(axis=1)
        margins = numpy.array([UNEVEN_ROUTING if load.largest_peer else 1.0 for load in loads])
        added = (times[range(len(loads)), best] * margins)[:, None] * sums[best]
        return numpy.pad(added, ((0, 0), (1, 0)))

    def layers_to_keep(self, loads: Sequence[Load], chunks: int, room: float) -> tuple[list[int], float]:
        """Return how many layers each micro-batch of a pass may keep, and the peak that is then expected."""
        held = min(self.layers_held, chunks * len(loads))
        beside_kept = self._bound(loads, "beside_kept")
        if held > 1:  # any of them may be in flight beside the fullest
            beside_kept = beside_kept.clip(min=beside_kept.max())
        peaks = beside_kept[:, None] + held * self._keeping(loads)
        peaks[:, 0] = self.recomputing(loads)
        counts = (peaks[:, 1:] <= room).sum(axis=1)
        return counts.tolist(), float(peaks[range(len(loads)), counts].max())

    def capacity(self, fullest: Sequence[Load], room: float) -> tuple[int, list[float]]:
        """Return the largest size that fits, and for each size the share of the layers that could be kept too.

        `fullest` has the heaviest load that a micro-batch of each of `SIZES` can have.
        """
        fitting, added = int((self.recomputing(fullest) <= room).sum()), self._keeping(fullest)
        counts = (self._bound(fullest, "beside_kept")[:, None] + self.layers_held * added[:, 1:] <= room).sum(axis=1)
        return SIZES[fitting - 1] if fitting else 0, (counts / max(added.shape[1] - 1, 1)).round(2).tolist()


def _times(loads: Sequence[Load], measured: Sequence[Load]) -> NDArray[Any]:
    """Return how many times each measured load it takes to cover each load, in all but the logits. It is at least 1."""
    import numpy

    wanted, known = numpy.array(loads, float)[:, None, :-1], numpy.array(measured, float)[None, :, :-1]
    with numpy.errstate(divide="ignore", invalid="ignore"):
        return numpy.asarray(numpy.where(wanted > known, wanted / known, 1).max(axis=2))
