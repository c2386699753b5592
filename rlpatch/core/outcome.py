"""What became of a patch."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass


class State(str, enum.Enum):
    DISABLED = "disabled"  # the user turned it off
    PENDING = "pending"  # the target is not imported in this process
    APPLIED = "applied"
    NOT_NEEDED = "not_needed"  # upstream or the config already does it
    UNSUPPORTED = "unsupported"  # unknown shape, or unsafe with this config
    FAILED = "failed"  # our own bug

    def __str__(self) -> str:
        return self.value


TROUBLE = (State.FAILED, State.UNSUPPORTED)
_MOST_TELLING_FIRST = (*TROUBLE, State.APPLIED, State.NOT_NEEDED, State.PENDING, State.DISABLED)


@dataclass(frozen=True)
class Outcome:
    state: State
    reason: str
    calls: int = 0  # Applied but never called is a finding, not a success.

    def as_dict(self) -> dict[str, object]:
        return {"state": self.state.value, "reason": self.reason, "calls": self.calls}


def most_telling(outcomes: Iterable[Outcome]) -> Outcome:
    """The outcome to show for several sites or processes: trouble first, then the busiest."""
    return min(outcomes, key=lambda outcome: (_MOST_TELLING_FIRST.index(outcome.state), -outcome.calls))
