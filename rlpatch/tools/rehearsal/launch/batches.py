"""Give the patched run the stock run's batches. Rollouts finish in a different order each time."""

import pickle
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan

Batch = TypeVar("Batch")
_seen: Counter[str] = Counter()


def as_in_stock(place: str, batch: Callable[[], Batch]) -> Batch:
    """Save and return `batch()` in the stock run. In the patched run, return what stock saved at the same call.

    Calls are matched by `place`, which names the call site, and by their order.
    """
    if plan.current().is_alone or plan.current().resumed_steps is not None:  # the latter takes stock's gradient anyway
        return batch()
    _seen[place] += 1
    file = plan.current().shared / f"batch-{place}-{_seen[place]}.pickle"
    journal.write("batch")
    if plan.current().patched and file.exists():
        saved: Batch = pickle.loads(file.read_bytes())
        return saved
    fresh = batch()
    file.write_bytes(pickle.dumps(fresh))
    return fresh
