"""verl's file logger: `{"step": 1, "data": {...}}` on each line. W&B's history, with `_step`, is read too."""

import json

from rlpatch.tools.diagnose.readers.names import row_of
from rlpatch.tools.diagnose.readers.rows import LARGEST, Rows
from rlpatch.tools.diagnose.readers.text import marked_lines
from rlpatch.tools.diagnose.table import Steps


class JsonLines:
    """Reads JSON objects that have a step number and its metrics."""

    def __init__(self) -> None:
        self.rows = Rows()
        self._decoder = json.JSONDecoder()

    def feed(self, text: str) -> None:
        """Add a row for each object in these lines, and count the lines that do not parse."""
        for line in marked_lines(text, ('step"',)):
            try:
                self._read(line)
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                self.rows.unused_lines += 1

    def _read(self, line: str) -> None:
        at = line.index("{")
        while at >= 0:  # a line may hold a list of steps
            entry, end = self._decoder.raw_decode(line, at)
            number, row = int(entry.get("step", entry.get("_step"))), row_of(entry.get("data", entry))
            if abs(number) < LARGEST and (row or "data" in entry):
                self.rows.add(number, row)
            at = line.find("{", end)

    def table(self) -> Steps:
        """Return the steps that were read."""
        return self.rows.table("verl-jsonl")
