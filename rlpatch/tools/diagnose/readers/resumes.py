"""The lines in which a trainer says from which step it goes on, and whether it chose that step itself."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rlpatch.tools.diagnose.readers.text import FINISHED, STEP, marked_spans

_MARKERS = (
    *("from scratch", "Checkpoint tracker file", "Checkpoint does not exist", "Found checkpoint", "Resuming from"),
    *("resume_mode", "Final validation metrics", "Training done!"),
)
_FOUND_NONE = re.compile(
    r"Checkpoint (tracker file )?does not exist: |No checkpoint found, starting (training )?from scratch"
    r"|(^|\) |\d:)Training from scratch\s*$"
)
_LOADED = re.compile(r"(Found checkpoint: |Resuming from ).{0,1000}global_step(?:_|: )(\d{1,15})")
_MODE = re.compile(r"resume_mode'?(?:=|: )'?(\w+)")
NEWEST_MODES, FRESH_MODES = ("auto", "latest"), ("disable", "none", "null")
LONGEST = 2000


@dataclass(frozen=True)
class Resume:
    """The step that a start of the job loaded, which is 0 if it loaded nothing."""

    step: int
    wanted_newest: bool  # False if the user chose the step, or if the run before had finished


class Resumes:
    """Finds each start's `Resume` in a console log of verl or SkyRL."""

    def __init__(self) -> None:
        self._mode = ""  # the last that was printed
        self._found: int | None = None  # by verl's search, which it then announces once more
        self._has_finished = False

    def split(self, text: str) -> Iterator[tuple[str, Resume | None]]:
        """Yield the text in parts of whole lines, each with the resume that its last line announces, if any."""
        yielded = searched = 0
        for start, end in marked_spans(text, _MARKERS):
            self._note_steps(text, searched, start)
            searched = end
            if resume := self._read(text[start:end]):
                yield text[yielded : end + 1], resume
                yielded = end + 1
        self._note_steps(text, searched, len(text))
        yield text[yielded:], None

    def _note_steps(self, text: str, start: int, end: int) -> None:
        """Forget how the last run ended and this one began, once this one has logged a step."""
        if (self._has_finished or self._found is not None) and STEP.search(text, start, end):
            self._has_finished, self._found = False, None

    def _read(self, line: str) -> Resume | None:
        if mode := _MODE.search(line):
            self._mode = mode[1].lower()
            return Resume(0, wanted_newest=False) if self._mode in FRESH_MODES else None
        line = line[:LONGEST]
        if FINISHED.search(line):
            self._has_finished = True
        elif _FOUND_NONE.search(line):
            return Resume(0, wanted_newest=not self._has_finished)
        elif loaded := _LOADED.search(line):
            step = int(loaded[2])
            if loaded[1].startswith("Found"):
                self._found = step
            was_sought = step == self._found or self._mode in NEWEST_MODES
            return Resume(step, wanted_newest=was_sought and not self._has_finished)
        return None
