"""The end of a step, for patches that must act on the same step on every rank."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from rlpatch import seams
from rlpatch.core import Call, LivePatch, Seam
from rlpatch.core.call import StateT
from rlpatch.core.sites import Facts

Around = Callable[[Call[Facts, StateT]], AbstractContextManager[None] | None]


class StepCount:
    """Counts steps in a process that hears of each one from several sources, such as its actor and its critic."""

    def __init__(self) -> None:
        self.step = 0
        self._ends_by_source: Counter[Hashable] = Counter()

    def advances(self, source: Hashable) -> bool:
        """Count the end of a step at this source, and return whether it is the first source to end that step."""
        self._ends_by_source[source] += 1
        previous, self.step = self.step, max(self.step, self._ends_by_source[source])
        return self.step > previous


def after(action: Callable[[Call[Facts, StateT]], object]) -> Around[Facts, StateT]:
    """Return an `around` function that calls `action` once the wrapped function has returned without an error."""

    @contextlib.contextmanager
    def around(call: Call[Facts, StateT]) -> Iterator[None]:
        yield
        action(call)

    return around


def at_every_step_end(action: Callable[[LivePatch[StateT], Hashable], None]) -> dict[Seam[Any], Around[Any, StateT]]:
    """Return `around` functions that call `action(patch, source)` as a step ends in a worker, driver or other loop."""

    def after_logging(call: Call[Any, StateT]) -> None:
        if call.facts:  # not all logged metrics end a step
            action(call.live, seams.LOG_METRICS)

    return {
        seams.END_STEP: after(lambda call: action(call.live, call.facts)),
        seams.LOG_METRICS: after(after_logging),
        seams.END_LOOP_STEP: after(lambda call: action(call.live, seams.END_LOOP_STEP)),
    }
