"""Give older releases of the trainers the fixes that later ones have.

Each fix has a file, which names its public report. It looks for the fault itself, and not for a version, so it does
nothing in a release or a fork that has been fixed.
"""

from dataclasses import replace

from rlpatch.core import LivePatch, Outcome, Patch, State
from rlpatch.patches.backports import kl_estimators, master_weights, per_token_loss, router_graph
from rlpatch.patches.backports.state import Backports


def describe(live: LivePatch[Backports], applied: Outcome) -> Outcome:
    """Report the faults that this process has met."""
    if not live.state.done:
        return replace(applied, state=State.NOT_NEEDED, reason="this job has met none of the faults that it fixes")
    return replace(applied, reason="; ".join(sorted(live.state.done)))


PATCH = Patch(
    "backports",
    "An older trainer gets the fixes of later releases",
    wraps={**per_token_loss.WRAPS, **master_weights.WRAPS, **router_graph.WRAPS, **kl_estimators.WRAPS},
    around=per_token_loss.AROUND,
    state=Backports,
    describe=describe,
    is_collective=True,
    fallback={**master_weights.FALLBACK, **kl_estimators.WRAPS},
)
