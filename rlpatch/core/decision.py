"""The answers that a patch's `decide` can give about a job."""

from dataclasses import dataclass, replace
from typing import ClassVar

from rlpatch.core.outcome import Cause, Outcome, State


@dataclass(frozen=True)
class Decision:
    """Whether a patch will act on a job, and why."""

    state: ClassVar[State]
    reason: str
    unless: str = ""  # a setting that would let the patch act
    doubt: str = ""  # a caveat that only the loaded model can settle
    cause: Cause | None = None

    def outcome(self, calls: int = 0) -> Outcome:
        """Return this decision as the status of a patch that has been called this many times."""
        return Outcome(self.state, self.reason, calls, self.cause, self.unless)


class Act(Decision):
    """The patch will change how the job runs."""

    state = State.APPLIED


class NotNeeded(Decision):
    """The job has no use for the patch, or the trainer already does its work."""

    state = State.NOT_NEEDED


class CannotTell(Decision):
    """The answer depends on a setting whose value is not known."""

    state = State.PENDING


@dataclass(frozen=True)
class Incompatible(Decision):
    """The patch could help, but must leave the job alone. `cause` says what kind of obstacle there is."""

    state = State.UNSUPPORTED
    cause: Cause = Cause.CHANGES_RESULTS

    def overridden_by(self, flag: str) -> "Incompatible":
        """Return this decision with a note that the user can override it with the given flag."""
        return replace(self, reason=f"{self.reason} ({flag} overrides this)", unless=self.unless or f"{flag}=True")
