"""Wall-clock timers, for code that may nest, overlap or run in many threads."""

from time import perf_counter


class Timer:
    """Counts the time during which at least one `with` block is open."""

    __slots__ = ("_began", "_open", "_taken", "_total", "ended")

    def __init__(self) -> None:
        self._open = 0
        self._began = self._total = self._taken = self.ended = 0.0

    def __enter__(self) -> None:
        self._open += 1
        if self._open == 1:
            self._began = perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # No lock: CPython switches threads only at calls, and each update here lies between two.
        self._open -= 1
        if not self._open:
            began = self._began
            self.ended = now = perf_counter()
            self._total += now - began

    @property
    def is_open(self) -> bool:
        """Return whether any block is open."""
        return self._open > 0

    def take(self) -> float:
        """Return the seconds counted since the last call."""
        total = self._total
        fresh, self._taken = total - self._taken, total
        return fresh
