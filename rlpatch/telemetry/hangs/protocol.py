"""What a process and the watchdog tell each other, along with a delivery and its reply."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum


class Stage(Enum):
    """Where the trainer's own timers say that the driver is."""

    OUTSIDE = "outside"  # start-up, the time between steps, and any process that is not a driver
    STEP = "step"
    PAUSE = "pause"  # a validation or a save, inside a step or not

    @staticmethod
    def foremost(stages: Collection[Stage]) -> Stage:
        """Return the stage that counts when these hold at once: a pause, even inside a step."""
        return next((stage for stage in (Stage.PAUSE, Stage.STEP) if stage in stages), Stage.OUTSIDE)


@dataclass(frozen=True)
class Whereabouts:
    """What one process is doing."""

    state: str  # working, waiting or idle; or for one that does not answer, silent or stopped
    phase: str = ""
    stack: tuple[str, ...] = ()  # innermost frame first


@dataclass(frozen=True)
class Answer:
    """A process's own whereabouts, and those that it has read from its neighbours' phase notes."""

    own: Whereabouts
    neighbours: dict[str, Whereabouts] = field(default_factory=dict)  # by process


@dataclass(frozen=True)
class NoteAddress:
    """Where another process on the same host finds a phase note."""

    pid: int
    descriptor: int


@dataclass(frozen=True)
class CheckIn:
    """What a process says of itself with every delivery."""

    process: str
    stage: Stage = Stage.OUTSIDE
    note: NoteAddress | None = None
    answer: Answer | None = None


@dataclass(frozen=True)
class Request:
    """The watchdog's reply: when to check in again, and whether to bring an answer."""

    after_s: float
    wants_answer: bool = False
    neighbours: dict[str, NoteAddress] = field(default_factory=dict)  # those that have not answered yet
