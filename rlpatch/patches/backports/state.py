"""What the backports keep in each process."""

from dataclasses import dataclass, field

from rlpatch.seams import Pass


@dataclass
class Backports:
    """The fixes that have acted, and what they remember between calls."""

    done: set[str] = field(default_factory=set)  # a phrase for each, which the status shows
    current_pass: Pass | None = None  # while one runs that is a whole optimizer step
    host_has_room: bool | None = None  # for the master weights; measured at their first offload
