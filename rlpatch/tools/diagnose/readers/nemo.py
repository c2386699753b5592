"""NeMo's progress bar, `global_step=9.000, ..., train_step_timing in s=2.290]`, and the lines that replace it."""

import re

from rlpatch.tools.diagnose.readers.names import SECONDS
from rlpatch.tools.diagnose.readers.rows import LARGEST, Rows
from rlpatch.tools.diagnose.readers.text import NUMBER, marked_lines
from rlpatch.tools.diagnose.table import Steps

_TIMING = re.compile(rf"train_step_timing(?: in s)?(?:=({NUMBER})[,\]]|: ({NUMBER}))")
_STEP = re.compile(rf"global_step(?:=|: )({NUMBER})")
_COUNTER = re.compile(r"\| *(\d{1,15})/\d+ \[")
_BATCH = re.compile(rf"global_batch_size(?:=|: )({NUMBER})")


class Nemo:
    """Reads the step times in NeMo's progress bar or log lines."""

    def __init__(self) -> None:
        self.rows = Rows()

    def feed(self, text: str) -> None:
        """Add a row for each step time in these lines. A step that is shown again keeps its last time."""
        for line in marked_lines(text, ("train_step_timing",)):
            start = 0
            for timing in _TIMING.finditer(line):  # bars are glued together where carriage returns were lost
                self._read(line[start : timing.end()], float(timing[1] or timing[2]))
                start = timing.end()
            self.rows.unused_lines += not start

    def _read(self, bar: str, seconds: float) -> None:
        step, counter = _STEP.search(bar), _COUNTER.search(bar)
        if counter and (not step or "e" in step[1]):  # tqdm rounds a large step to three digits
            number = int(counter[1]) - 1
        elif step and abs(float(step[1])) < LARGEST:
            number = int(float(step[1]))
        else:
            self.rows.unused_lines += 1
            return
        batch = _BATCH.search(bar)
        self.rows.add(number, {SECONDS: seconds} | ({"figure/sequences": float(batch[1])} if batch else {}))

    def table(self) -> Steps:
        """Return the steps that were read."""
        steps = self.rows.table("nemo")
        steps.fixed_work = True
        return steps
