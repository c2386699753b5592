"""What detectors report, and the wording that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlpatch.tools.diagnose.table import Steps

COLLECTIONS = "garbage collections (gc)"
# These kinds make the run's time useless, where the others make it longer.
SPOIL_THE_RUN = ("crash", "diverged", "no_gradient", "rollout_mismatch", "lost_progress")


@dataclass(frozen=True)
class Finding:
    """Something that a detector found, with its evidence, its cost and its fix."""

    kind: str
    fault: bool  # False for a note, which explains the run but is no reason to act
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
    listing: Sequence[str] = ()  # lines that are shown as they are, such as stacks


@dataclass(frozen=True)
class Doubt:
    """A question that the data cannot decide. A run that has one is never called healthy."""

    kind: str
    reason: str


def turn_on(steps: Steps, patch: str, otherwise: str) -> str:
    """Return advice on how to turn a patch on. If it was already on, `otherwise` is the advice."""
    outcome = steps.patches.get(patch)
    if steps.patched(patch):
        return f"`{patch}` was already on. {otherwise}"
    if outcome is None:
        return f"Run with rlpatch's `{patch}` patch, which is on by default: `rlpatch run -- COMMAND`."
    if outcome.state.value == "disabled":
        return f"Turn `{patch}` on: `RLPATCH_{patch.upper()}=1`."
    return f"`{patch}` fixes this, but was {outcome.state.value}: {outcome.reason}."


def duration(seconds: float) -> str:
    """Format a time in milliseconds or seconds."""
    if abs(seconds) < 0.1:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def span(seconds: float) -> str:
    """Format a time that may be long, in hours, minutes or seconds."""
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 300 else duration(seconds)


def size(count: float) -> str:
    """Format a number of bytes in MiB or GiB."""
    return f"{count / (1 << 30):,.1f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):,.1f} MiB"
