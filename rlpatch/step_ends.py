"""The end of a step, for patches that must act on the same step on every rank."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from rlpatch import seams
from rlpatch.core import Call, LivePatch, Seam
from rlpatch.core.call import Own
from rlpatch.core.sites import Facts

Around = Callable[[Call[Facts, Own]], AbstractContextManager[None] | None]


class StepCount:
    """A process may hear of each step from several sources, such as its actor and its critic. The first counts."""

    def __init__(self) -> None:
        self.step = 0
        self._heard: Counter[Hashable] = Counter()

    def advances(self, source: Hashable) -> bool:
        self._heard[source] += 1
        before, self.step = self.step, max(self.step, self._heard[source])
        return self.step > before


def after(action: Callable[[Call[Facts, Own]], object]) -> Around[Facts, Own]:
    @contextlib.contextmanager
    def around(call: Call[Facts, Own]) -> Iterator[None]:
        yield
        action(call)

    return around


def at_every_step_end(action: Callable[[LivePatch[Own], Hashable], None]) -> dict[Seam[Any], Around[Any, Own]]:
    """In workers, in the driver, and in any other loop."""
    return {
        seams.END_STEP: after(lambda call: action(call.live, call.facts)),
        seams.LOG_METRICS: after(lambda call: action(call.live, seams.LOG_METRICS) if call.facts else None),
        seams.END_LOOP_STEP: after(lambda call: action(call.live, seams.END_LOOP_STEP)),
    }
