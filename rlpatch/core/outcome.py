"""What became of a patch."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


class State(str, enum.Enum):
    DISABLED = "disabled"  # the user turned it off
    PENDING = "pending"  # the target is not imported in this process
    APPLIED = "applied"
    NOT_NEEDED = "not_needed"  # upstream or the config already does it
    UNSUPPORTED = "unsupported"  # unknown shape, or unsafe with this config
    FAILED = "failed"  # our own bug

    def __str__(self) -> str:
        return self.value


class Cause(str, enum.Enum):
    """Why a patch is unsupported."""

    CHANGES_RESULTS = "changes_results"
    UNKNOWN_CODE = "unknown_code"
    SETTINGS = "settings"  # the trainer leaves it no way in


TROUBLE = (State.FAILED, State.UNSUPPORTED)
_MOST_TELLING_FIRST = (*TROUBLE, State.APPLIED, State.NOT_NEEDED, State.PENDING, State.DISABLED)


@dataclass(frozen=True)
class Outcome:
    state: State
    reason: str
    calls: int = 0  # Applied but never called is a finding, not a success.
    cause: Cause | None = None
    unless: str = ""  # a setting that would let it act
    overrides: str = ""  # settings that would keep what it has tuned

    def as_dict(self, whole: bool = False) -> dict[str, object]:
        details = {"cause": self.cause and self.cause.value, "unless": self.unless, "overrides": self.overrides}
        given = {name: value for name, value in details.items() if value or whole}
        return {"state": self.state.value, "reason": self.reason, "calls": self.calls, **given}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Outcome":
        cause = next((each for each in Cause if each == fields.get("cause")), None)  # a later release may have more
        unless, overrides = (str(fields.get(name, "")) for name in ("unless", "overrides"))
        return cls(State(fields["state"]), str(fields["reason"]), int(fields["calls"]), cause, unless, overrides)


def most_telling(outcomes: Iterable[Outcome]) -> Outcome:
    """The outcome to show for several sites or processes: trouble first, then the busiest."""
    return min(outcomes, key=lambda outcome: (_MOST_TELLING_FIRST.index(outcome.state), -outcome.calls))


def label_of(state: str, cause: str | None) -> str:
    """For people. JSON gives the two apart."""
    causes: dict[str | None, str] = {
        Cause.CHANGES_RESULTS: "it would change your results",
        Cause.UNKNOWN_CODE: "upstream's code is unknown",
        Cause.SETTINGS: "the job's settings rule it out",
    }
    return f"{state} ({causes[cause]})" if cause in causes else str(state)
