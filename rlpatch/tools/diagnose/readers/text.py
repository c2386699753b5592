"""What the readers of console logs share."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Protocol

from rlpatch.tools.diagnose.readers.rows import Rows
from rlpatch.tools.diagnose.table import Steps

NUMBER = r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
# The line that ends a step, in any trainer's log, and the line that ends the training.
STEP = re.compile(r"step:(\d{1,15}) - |Finished: 'step'|iteration +(\d{1,15})/ *\d+ \| |time \(ms\) \| |global_step=\d")
FINISHED = re.compile("Final validation metrics|Training done!")
_TIMESTAMP = re.compile(r"(\d{4})-(\d\d)-(\d\d)[ T](\d\d):(\d\d):(\d\d)(?:[.,](\d{1,9}))?")
_TIMER = re.compile(r"\| ([\w-]{1,80}): (\d+\.\d\d)")  # with fewer decimals, the line was cut


class LogReader(Protocol):
    """A reader of one form of console log, which is fed the log in pieces."""

    rows: Rows

    def feed(self, text: str) -> None:
        """Read the next whole lines of the log, which have no colour codes."""

    def table(self) -> Steps:
        """Return the steps that were read. Call this once, at the end of the log."""


class GpuCount:
    """The product of two settings in the config, which a trainer prints before its first step."""

    def __init__(self, *keys: str) -> None:
        self._values = {re.compile(rf"{key}(?:'?: |=)(\d{{1,5}})\b"): 0 for key in keys}

    def feed(self, text: str) -> None:
        """Note the settings' values, if these lines print them."""
        for pattern in self._values:
            for value in pattern.findall(text):
                self._values[pattern] = int(value)

    def count(self) -> int | None:
        """Return the number of GPUs, or None unless all the settings were seen."""
        return math.prod(self._values.values()) or None


def marked_lines(text: str, markers: Sequence[str]) -> Iterator[str]:
    """Return the lines that hold any of the markers."""
    return (text[start:end] for start, end in marked_spans(text, markers))


def marked_spans(text: str, markers: Sequence[str]) -> list[tuple[int, int]]:
    """Return where the marked lines start and end. Most lines hold no marker, and `find` is far faster than `re`."""
    spans = set()
    for marker in markers:
        end = 0
        while (at := text.find(marker, end)) >= 0:
            end = text.index("\n", at)
            spans.add((text.rfind("\n", 0, at) + 1, end))
    return sorted(spans)


def timestamp(line: str) -> float | None:
    """Return the line's last timestamp in seconds. A job scheduler puts its own in front of the trainer's."""
    try:
        *whole, fraction = _TIMESTAMP.findall(line)[-1]
        year, month, day, hour, minute, second = map(int, whole)
        moment = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
    except (IndexError, ValueError):
        return None
    return moment.timestamp() + float(f"0.{fraction}0")


def timers_in(line: str) -> dict[str, float]:
    """Return the seconds in a line of `time (ms) | name: 1.00 | ...`, as Megatron-LM and DeepSpeed print it."""
    return {name: float(value) / 1e3 for name, value in _TIMER.findall(line, line.index("time (ms) |"))}
