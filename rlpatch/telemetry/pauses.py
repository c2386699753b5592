"""Time Python's garbage collections, and report each full or slow one as an event."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Mapping

from rlpatch.telemetry.timers import Timer

SLOW_S = 0.01
FULL_GENERATION = 2


class Collections:
    """Watches the garbage collector through `gc.callbacks`.

    `report(name, label, began, figures)` runs inside the collection, so it must take no lock.
    """

    def __init__(self, report: Callable[[str, str, float, Mapping[str, float]], None]) -> None:
        self.timer = Timer()
        self._report = report
        self._cause: str | None = None
        self._began, self._was_due = 0.0, False

    def watch(self) -> None:
        """Start timing collections, unless that has already begun."""
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)

    def stop_watching(self) -> None:
        """Remove the callback, if it is installed."""
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    @contextlib.contextmanager
    def caused_by(self, cause: str) -> Iterator[None]:
        """Label the collections inside the block with this cause, in place of `automatic` or `explicit`."""
        self._cause = cause
        try:
            yield
        finally:
            self._cause = None

    def _on_collection(self, stage: str, info: Mapping[str, int]) -> None:
        if stage == "start":
            self._began = time.time()
            self._was_due = gc.isenabled() and gc.get_count()[0] >= 0.9 * gc.get_threshold()[0] > 0
            self.timer.__enter__()
        elif self._began:  # not one that was under way when the watch began
            self.timer.__exit__(None, None, None)
            if info["generation"] == FULL_GENERATION or time.time() - self._began >= SLOW_S:
                cause = self._cause or ("automatic" if self._was_due else "explicit")
                self._report("gc", cause, self._began, {key: info[key] for key in ("generation", "collected")})
