"""The status of a patch: its state, and the reason for it."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


class State(str, enum.Enum):
    """What has become of a patch in one process."""

    DISABLED = "disabled"  # the user turned it off
    PENDING = "pending"  # the target is not imported in this process
    APPLIED = "applied"
    NOT_NEEDED = "not_needed"  # the trainer or the config already does it
    UNSUPPORTED = "unsupported"  # unknown code, or unsafe with this config
    FAILED = "failed"  # a bug in rlpatch

    def __str__(self) -> str:
        return self.value


class Cause(str, enum.Enum):
    """Why a patch is unsupported."""

    CHANGES_RESULTS = "changes_results"
    UNKNOWN_CODE = "unknown_code"
    SETTINGS = "settings"  # the job's settings rule it out


TROUBLE = (State.FAILED, State.UNSUPPORTED)
_STATES_BY_PRIORITY = (*TROUBLE, State.APPLIED, State.NOT_NEEDED, State.PENDING, State.DISABLED)


@dataclass(frozen=True)
class Outcome:
    """One patch's status, as `rlpatch.status()` returns it and the run record stores it."""

    state: State
    reason: str
    calls: int = 0  # a patch that is applied but never called has done nothing
    cause: Cause | None = None
    unless: str = ""  # a setting that would let it act
    overrides: str = ""  # settings that would keep what it has tuned

    def as_dict(self, *, whole: bool = False) -> dict[str, object]:
        """Return the outcome as JSON data. Empty optional fields are left out, unless `whole` is set."""
        details = {"cause": self.cause and self.cause.value, "unless": self.unless, "overrides": self.overrides}
        included = {name: value for name, value in details.items() if value or whole}
        return {"state": self.state.value, "reason": self.reason, "calls": self.calls, **included}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Outcome":
        """Return the outcome that `as_dict` wrote."""
        cause = next((known for known in Cause if known == fields.get("cause")), None)  # a later release may have more
        unless, overrides = (str(fields.get(name, "")) for name in ("unless", "overrides"))
        return cls(State(fields["state"]), str(fields["reason"]), int(fields["calls"]), cause, unless, overrides)


def most_telling(outcomes: Iterable[Outcome]) -> Outcome:
    """Return the outcome to show for several functions or processes: a problem first, then the most called."""
    return min(outcomes, key=lambda outcome: (_STATES_BY_PRIORITY.index(outcome.state), -outcome.calls))


def label_of(state: str, cause: str | None) -> str:
    """Return a state and its cause as one phrase for people to read."""
    causes: dict[str | None, str] = {
        Cause.CHANGES_RESULTS: "it would change your results",
        Cause.UNKNOWN_CODE: "upstream's code is unknown",
        Cause.SETTINGS: "the job's settings rule it out",
    }
    return f"{state} ({causes[cause]})" if cause in causes else str(state)
