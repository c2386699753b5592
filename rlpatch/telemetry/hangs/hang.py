"""A hang as the record keeps it: the job's processes, in groups that were doing the same."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from rlpatch.telemetry.rows import Row, finite_number

NOT_REPORTING = ("silent", "stopped")
NOT_RANKS = ("driver", "launcher", "process")  # roles


@dataclass(frozen=True)
class Group:
    """Processes with the same role, state, phase and stack. `host` and `pid` are those of the first."""

    role: str
    ranks: tuple[int, ...]  # empty for a role without ranks; a console log may give only the first few
    count: int
    state: str
    phase: str
    host: str
    pid: int
    stack: tuple[str, ...] = ()  # innermost frame first

    @classmethod
    def of(cls, fields: Row) -> Group:
        """Read one of a `hang` entry's groups. It raises if that is malformed."""
        role, state, phase, host = (str(fields[key]) for key in ("role", "state", "phase", "host"))
        count, pid, *ranks = (int(finite_number(value)) for value in (fields["count"], fields["pid"], *fields["ranks"]))
        return cls(role, tuple(ranks), count, state, phase, host, pid, tuple(map(str, fields["stack"])))


@dataclass(frozen=True)
class Hang:
    """A step that ran far past its usual time."""

    seconds: float  # since the last step ended, or the job began
    after_step: int | None
    usual_s: float | None  # a step's, without validation and saves
    groups: tuple[Group, ...]  # the odd ones out first
    is_over: bool = False
    lasted_s: float | None = None  # if it is over, and the record or log says when
    was_restarted: bool = False  # a console log goes on with another start of the job

    @classmethod
    def of(cls, entry: Row) -> Hang:
        """Read a `hang` entry. It raises if that is malformed."""
        step, usual_s = (None if entry[key] is None else finite_number(entry[key]) for key in ("after_step", "usual_s"))
        seconds = finite_number(entry["ended"]) - finite_number(entry["began"])
        return cls(seconds, None if step is None else int(step), usual_s, tuple(map(Group.of, entry["groups"])))

    def as_entry(self, now: float) -> Row:
        """Return the record's entry for a hang that was named at this Unix time."""
        entry = {"kind": "hang", "began": now - self.seconds, "ended": now, "after_step": self.after_step}
        return entry | {"usual_s": self.usual_s, "groups": [asdict(group) for group in self.groups]}

    @property
    def suspect(self) -> Group | None:
        """Return the group that most likely holds up the rest, or None if no group of its role differs from it."""
        if not self.groups:
            return None
        first, *others = self.groups
        is_odd = first.state in NOT_REPORTING or any(other.role == first.role for other in others)
        return first if is_odd else None
