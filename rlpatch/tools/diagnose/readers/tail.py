"""The lines around a log's last step, which tell what the job was doing when it ended, and for how long."""

import re
from collections import deque

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.crash import Ending, Error
from rlpatch.tools.diagnose.readers.text import STEP, timestamp

MOST_KEPT = 1 << 21  # characters, on each side of the last step
HEAD = 200  # characters of a line. A timestamp further on is part of its message
_SAVING = re.compile(r"local_global_step_folder: |Checkpoint save completed|Saved model to |: 'save_checkpoints'")
_PAUSING = re.compile(r"validat|\beval|test_gen_batch|checkpoint|saving|local_global_step_folder", re.IGNORECASE)
_STARTING = re.compile(r"Total training steps: |Started a local Ray|Connected to Ray cluster|'init_weight_sync_state'")
_TIMER = re.compile(r"(Started|Finished): '([^']{1,200})'")


class _Recent:
    """The end of a text that comes in pieces."""

    def __init__(self) -> None:
        self.pieces: deque[str] = deque()
        self._size = 0

    def add(self, text: str) -> None:
        """Add a piece, and drop the oldest ones that are no longer needed."""
        self.pieces.append(text)
        self._size += len(text)
        while self._size - len(self.pieces[0]) > MOST_KEPT:
            self._size -= len(self.pieces.popleft())


class Tail:
    """Keeps the end of a log. It is only read once the job is known to have died."""

    def __init__(self) -> None:
        self._up_to_step, self._since_step = _Recent(), _Recent()

    def add(self, text: str) -> None:
        """Keep these whole lines."""
        self._since_step.add(text)

    def end_step(self) -> None:
        """Note that the last line logged a step."""
        for piece in self._since_step.pieces:
            self._up_to_step.add(piece)
        self._since_step = _Recent()

    def ending(self, error: Error) -> Ending:
        """Return what lies between the last step and this error. That is nothing if the job started again there."""
        text, found, _ = "".join(self._since_step.pieces).partition(error.text)
        if not found or _STARTING.search(text):
            return Ending()
        *lines, prefix = text.split("\n")
        timer = _running_timer(text)
        is_paused = timer in phases.PAUSES if timer else bool(_PAUSING.search(text))
        # Engines and Ray go on writing while a job hangs, so only a save or a validation counts as progress.
        began, steps = (_latest(lines), 0) if is_paused else (None, 0)
        if began is None:
            began, steps = self._last_timestamp()
        ended = _latest([prefix + error.text]) or _latest(lines)
        seconds = None if began is None or ended is None else ended - began
        return Ending(bool(_SAVING.search(text)), is_paused, timer, seconds, steps)

    def _last_timestamp(self) -> tuple[float | None, int]:
        """Return the latest time up to the last step, and how many steps were logged after it.

        It is the latest and not the last, since a printed prompt can hold any date.
        """
        latest, steps = None, 0
        for line in "".join(self._up_to_step.pieces).split("\n"):
            moment = timestamp(line[:HEAD])
            if moment is not None and (latest is None or moment >= latest):
                latest, steps = moment, 0
            elif STEP.search(line, 0, 2 * HEAD):
                steps += 1
        return latest, steps


def _latest(lines: list[str]) -> float | None:
    return max(filter(None, (timestamp(line[:HEAD]) for line in lines)), default=None)


def _running_timer(text: str) -> str | None:
    """Return the outermost of SkyRL's timers inside a step that has started and not finished."""
    running: dict[str, None] = {}
    for event, name in _TIMER.findall(text):
        if event == "Finished":
            running.pop(name, None)
        elif name != "step":
            running[name] = None
    return next(iter(running), None)
