"""The warnings in which a patched job names a hang, as `telemetry.hangs.text` words them."""

import re
from collections import deque
from dataclasses import replace

from rlpatch.telemetry.hangs.hang import Group, Hang
from rlpatch.telemetry.hangs.text import MOST_FRAMES, MOST_GROUPS, NAMED, OVER, STATES
from rlpatch.telemetry.run import MOST_HANGS
from rlpatch.tools.diagnose.readers.text import FINISHED, marked_lines

LONGEST = 2000  # characters of a line
_STARTS = "rlpatch: recording to "
_MARKERS = ("rlpatch: ", *FINISHED.pattern.split("|"))
_SECONDS = r"(\d{1,12}(?:\.\d)?) s"
_NAMED = re.compile(rf"rlpatch: warning: {NAMED} {_SECONDS}(?: after step (\d{{1,15}}))?(?:, where {_SECONDS})?")
_OVER = re.compile(rf"rlpatch: warning: {OVER} {_SECONDS}")
_STATE_OF = {words: state for state, words in STATES.items()}
_GROUP = re.compile(
    r"rlpatch:   (?P<role>\S+)(?: ranks? (?P<ranks>[-\d, .]+?))?(?: \((?P<count>\d{1,6})\))?: "
    rf"(?P<state>{'|'.join(map(re.escape, _STATE_OF))})(?: in (?P<phase>.+))? \[(?P<host>\S*) pid (?P<pid>\d{{1,10}})\]"
)
_FRAME = re.compile(r"rlpatch: {7}(\S+:\d+ in \S+)")
_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?")


class HangLines:
    """Collects the hangs that a console log names, with the groups and frames that it shows."""

    def __init__(self) -> None:
        self.hangs: deque[Hang] = deque(maxlen=MOST_HANGS)
        self._is_open = False  # the last hang belongs to the start of the job that is being read

    def feed(self, text: str) -> None:
        """Read the next whole lines."""
        if self._is_open or NAMED in text:
            for line in marked_lines(text, _MARKERS):
                self._read(line[-LONGEST:])  # it may follow a progress bar

    def _read(self, line: str) -> None:
        if named := _NAMED.search(line):
            seconds, step, usual_s = named.groups()
            self.hangs.append(
                Hang(float(seconds), int(step) if step else None, float(usual_s) if usual_s else None, ())
            )
            self._is_open = True
        elif self._is_open:
            self.hangs[-1] = _continued(self.hangs[-1], line)
            self._is_open = not (self.hangs[-1].is_over or self.hangs[-1].was_restarted)


def _continued(hang: Hang, line: str) -> Hang:
    """Return the hang with what a later line adds to it."""
    if over := _OVER.search(line):
        return replace(hang, is_over=True, lasted_s=float(over[1]))
    if _STARTS in line:
        return replace(hang, was_restarted=True)
    if FINISHED.search(line):  # Ray may drop the collector's last lines as the job ends
        return replace(hang, is_over=True)
    if (group := _GROUP.search(line)) and len(hang.groups) <= MOST_GROUPS:
        return replace(hang, groups=(*hang.groups, _group(group)))
    if (frame := _FRAME.search(line)) and hang.groups and len(hang.groups[-1].stack) < MOST_FRAMES:
        *earlier, last = hang.groups
        return replace(hang, groups=(*earlier, replace(last, stack=(*last.stack, frame[1]))))
    return hang


def _group(line: re.Match[str]) -> Group:
    ranges = _RANGE.findall(line["ranks"] or "")
    ranks = tuple(rank for first, last in ranges for rank in range(int(first), int(last or first) + 1))
    state, count = _STATE_OF[line["state"]], int(line["count"] or 1)
    return Group(line["role"], ranks, count, state, line["phase"] or "", line["host"], int(line["pid"]))
