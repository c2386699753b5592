"""Measure the device's peak over one pass, while everyone else goes on reading the peak of the whole run."""

from types import ModuleType
from typing import Any

Statistics = dict[str, Any]  # as `torch.cuda.memory_stats_as_nested_dict` gives them
WATCHED = ("allocated_bytes", "reserved_bytes")


class PeakWindow:
    """A second peak counter. torch keeps only one, which opening the window resets, so this carries the old peaks."""

    def __init__(self) -> None:
        self._carried: Statistics = {}
        self._is_ours = False
        self._highest = dict.fromkeys(WATCHED, 0)

    def open(self, cuda: ModuleType) -> None:
        """Start a new measurement."""
        self._carried = _peaks(cuda.memory_stats_as_nested_dict())
        self._is_ours = True
        try:
            cuda.reset_peak_memory_stats()
        finally:
            self._is_ours = False
        self._highest = dict.fromkeys(WATCHED, 0)

    def peak(self, cuda: ModuleType, figure: str = "allocated_bytes") -> int:
        """Return the most bytes that have been allocated, or reserved, since the window was opened."""
        cuda.memory_stats_as_nested_dict()  # passes through `restore`
        return self._highest[figure]

    def restore(self, statistics: Statistics) -> None:
        """Raise the peaks in torch's statistics, in place, to what they would be without the window."""
        if statistics:
            self._highest = {name: max(most, statistics[name]["all"]["peak"]) for name, most in self._highest.items()}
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
