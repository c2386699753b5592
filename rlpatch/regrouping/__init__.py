"""The one place where a pass's rows change ranks or micro-batches after the trainer has split them.

As a pass begins, `balance`, `pack`, `skip` and `prefix` each add a `Wish`. At Megatron's schedule, the first of them
to come plans for all, and the trainer gets its results back as if nothing had moved.
"""

from rlpatch.regrouping.passes import mend_rows, regroup
from rlpatch.regrouping.wishes import Report, Request, Wish, current, wishing

__all__ = ["Report", "Request", "Wish", "current", "mend_rows", "regroup", "wishing"]
