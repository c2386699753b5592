"""The end of a step, for patches that must act on the same step on every rank."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager

from rlpatch.core import Call, LivePatch, Seam

Around = Callable[[Call], AbstractContextManager[None] | None]


class StepCount:
    """A process may hear of each step from several sources, such as its actor and its critic. The first counts."""

    def __init__(self) -> None:
        self.step = 0
        self._heard: Counter[Hashable] = Counter()

    def advances(self, source: Hashable) -> bool:
        self._heard[source] += 1
        before, self.step = self.step, max(self.step, self._heard[source])
        return self.step > before


def after(action: Callable[[Call], object]) -> Around:
    @contextlib.contextmanager
    def around(call: Call) -> Iterator[None]:
        yield
        action(call)

    return around


def at_every_step_end(action: Callable[[LivePatch, Hashable], None]) -> dict[Seam, Around]:
    """In workers, in the driver, and in any other loop."""

    def in_driver(call: Call) -> None:
        if call.facts:
            action(call.live, Seam.LOG_METRICS)

    return {
        Seam.END_STEP: after(lambda call: action(call.live, call.facts)),
        Seam.LOG_METRICS: after(in_driver),
        Seam.END_LOOP_STEP: after(lambda call: action(call.live, Seam.END_LOOP_STEP)),
    }
