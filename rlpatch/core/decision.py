"""What a patch makes of a job: the answer of its `decide`."""

from dataclasses import dataclass, replace
from typing import ClassVar

from rlpatch.core.outcome import Cause, Outcome, State


@dataclass(frozen=True)
class Decision:
    state: ClassVar[State]
    reason: str
    unless: str = ""  # a setting that would let the patch act
    doubt: str = ""  # what only the loaded model can settle
    cause: Cause | None = None

    def outcome(self, calls: int = 0) -> Outcome:
        return Outcome(self.state, self.reason, calls, self.cause, self.unless)


class Act(Decision):
    state = State.APPLIED


class NotNeeded(Decision):
    state = State.NOT_NEEDED


class CannotTell(Decision):
    state = State.PENDING


@dataclass(frozen=True)
class Incompatible(Decision):
    state = State.UNSUPPORTED
    cause: Cause = Cause.CHANGES_RESULTS

    def overridden_by(self, flag: str) -> "Incompatible":
        return replace(self, reason=f"{self.reason} ({flag} overrides this)", unless=self.unless or f"{flag}=True")
