"""Count the arithmetic of matrix products and attention in this process, while the device's bytes are counted."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlpatch.tools.rehearsal import journal

BACKWARD_ATTENTION = 2.5  # times the forward pass: FlashAttention computes the scores again


@dataclass
class Count:
    """The floating-point operations so far."""

    total: float = 0.0


count = Count()


def _record_passes(schedules: Any) -> None:
    """Write each pass's operations to the journal. The wrapper is outside any of rlpatch's, so it counts those too."""
    choose = schedules.get_forward_backward_func

    @functools.wraps(choose)
    def choose_and_count(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        schedule = choose(*args, **kwargs)

        @functools.wraps(schedule)
        def run(*args: Any, **kwargs: Any) -> Any:
            before, results = count.total, schedule(*args, **kwargs)
            journal.write("pass", flops=count.total - before)
            return results

        return run

    schedules.get_forward_backward_func = choose_and_count


ADAPTERS: dict[str, Callable[[Any], object]] = {"megatron.core.pipeline_parallel.schedules": _record_passes}
