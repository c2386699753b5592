"""What a detector says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlpatch.tools.diagnose.table import Steps

COLLECTIONS = "garbage collections (gc)"


@dataclass(frozen=True)
class Finding:
    kind: str
    fault: bool  # otherwise it explains the run, and is no reason to act
    phase: str
    message: str
    fix: str
    evidence: Mapping[str, object] = field(default_factory=dict)
    lost_s: float | None = None  # over the whole run
    cause: str | None = None
    likely: bool = True  # the cause is inferred, not measured
    rank: int | None = None
    period: int | None = None
    steps_left: int | None = None
    at: Sequence[int] = ()  # the steps in which it happened
    share: float | None = None  # of the run, for a finding that is about one of its parts


@dataclass(frozen=True)
class Doubt:
    """A question that the data cannot decide. A run with one is never called healthy."""

    kind: str
    reason: str


def turn_on(steps: Steps, patch: str, otherwise: str) -> str:
    """How to get a patch, or what is left to try where it already ran."""
    outcome = steps.patches.get(patch)
    if steps.patched(patch):
        return f"`{patch}` was already on. {otherwise}"
    if outcome is None:
        return f"Run with rlpatch's `{patch}` patch, which is on by default: `rlpatch run -- COMMAND`."
    if outcome.state.value == "disabled":
        return f"Turn `{patch}` on: `RLPATCH_{patch.upper()}=1`."
    return f"`{patch}` fixes this, but was {outcome.state.value}: {outcome.reason}."


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e3:.3g} ms"
        if abs(seconds) < 0.1
        else f"{seconds:.3g} s"
        if seconds < 100
        else f"{seconds:,.0f} s"
    )


def size(count: float) -> str:
    return f"{count / (1 << 30):,.1f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):,.1f} MiB"
