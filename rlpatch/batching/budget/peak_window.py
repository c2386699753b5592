"""Measure the device's peak over one pass, while everyone else goes on reading the peak of the whole run."""

from types import ModuleType
from typing import Any

Statistics = dict[str, Any]  # as `torch.cuda.memory_stats_as_nested_dict` gives them


class PeakWindow:
    """A second peak counter. torch keeps only one, which opening the window resets, so this carries the old peaks."""

    def __init__(self) -> None:
        self._carried: Statistics = {}
        self._is_ours = False
        self._highest = 0

    def open(self, cuda: ModuleType) -> int:
        """Start a new measurement, and return the bytes that are allocated now."""
        self._carried = _peaks(cuda.memory_stats_as_nested_dict())
        self._is_ours = True
        try:
            cuda.reset_peak_memory_stats()
        finally:
            self._is_ours = False
        self._highest = 0
        return self.peak(cuda)

    def peak(self, cuda: ModuleType) -> int:
        """Return the most bytes that have been allocated since the window was opened."""
        cuda.memory_stats_as_nested_dict()  # passes through `restore`
        return self._highest

    def restore(self, statistics: Statistics) -> None:
        """Raise the peaks in torch's statistics, in place, to what they would be without the window."""
        if statistics:
            self._highest = max(self._highest, statistics["allocated_bytes"]["all"]["peak"])
            _raise_peaks(statistics, self._carried)

    def before_reset(self, cuda: ModuleType) -> None:
        """Drop the carried peaks when other code resets torch's, but keep the window's own."""
        if not self._is_ours:
            self.peak(cuda)
            self._carried = {}


def _peaks(statistics: Statistics) -> Statistics:
    inner = {key: _peaks(value) for key, value in statistics.items() if isinstance(value, dict)}
    return inner | ({"peak": statistics["peak"]} if "peak" in statistics else {})


def _raise_peaks(statistics: Statistics, carried: Statistics) -> None:
    for key in carried.keys() & statistics.keys():
        if key == "peak":
            statistics[key] = max(statistics[key], carried[key])
        else:
            _raise_peaks(statistics[key], carried[key])
