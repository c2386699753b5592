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
    """What the stock run had when it came to this place as often."""
    _seen[place] += 1
    file = plan.current().shared / f"batch-{place}-{_seen[place]}.pickle"
    journal.write("batch")
    if plan.current().patched and file.exists():
        kept: Batch = pickle.loads(file.read_bytes())
        return kept
    own = batch()
    file.write_bytes(pickle.dumps(own))
    return own
