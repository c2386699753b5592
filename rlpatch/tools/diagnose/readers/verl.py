"""verl's console: `step:4 - timing_s/gen:37.622 - perf/mfu/actor:np.float64(0.36) - ...`."""

import re

from rlpatch.tools.diagnose.readers.names import SECONDS, column_of
from rlpatch.tools.diagnose.readers.rows import Rows
from rlpatch.tools.diagnose.readers.text import NUMBER, GpuCount
from rlpatch.tools.diagnose.table import Steps

_STEP = re.compile(r"step:(?<![A-Za-z_/]step:)(\d{1,15}) - (?=[^\s:]{1,200}:)")
_VALUE = re.compile(rf"(?:[\w.]{{1,20}}\()?({NUMBER}|nan\b|-?inf\b)")
_PID = re.compile(r"pid=\d+")
# What a terminal wrapped onto later lines, and the separator once the spaces at a line's end are lost.
_PART = r"[\w/@:.+() -]"
_WRAPPED = re.compile(
    rf"(?:\n(?={_PART}{{0,200}}?(?:\d\)? - |/[\w@-]{{1,80}}:[\dn-])){_PART}+$)+(?:\n[\w/]*:?[\d.e)-]+$)?", re.MULTILINE
)
_SEPARATOR = re.compile(r"(?<=[\d)]) ?- ?(?=[A-Za-z])")
MOST_REMEMBERED = 4096  # layouts, and names
Layout = list[tuple[int, str, int, str, float]]  # a field's place, its `name:` and that text's length, column, factor


class VerlConsole:
    """Reads the line that verl's console logger prints for each step."""

    def __init__(self) -> None:
        self.rows = Rows()
        self._layouts: dict[int, Layout] = {}  # by number of fields: most lines are laid out like an earlier one
        self._inner: set[str] = set()  # metrics that were seen in the middle of a line
        self._endings: set[str] = set()  # metrics that were seen to end a whole line
        self._ending = self._prefix = self._pid = ""
        self._has_time = self._has_step_time = False
        self._gpus = GpuCount("n_gpus_per_node", "nnodes")

    def feed(self, text: str) -> None:
        """Add a row for each step in these lines, and rejoin the lines that a terminal wrapped."""
        if not len(self.rows):
            self._gpus.feed(text)
        starts = list(_STEP.finditer(text))
        for start, limit in zip(starts, [*(later.start() for later in starts[1:]), len(text)], strict=False):
            at = start.start()
            end = text.find("\n", at, limit)  # there is none where the next line was glued on
            self._note_process(text[max(at - 60, 0) : at].rpartition("\n")[2])
            line = text[start.end() : limit if end < 0 else end]
            if end >= 0 and (rest := _WRAPPED.match(text, end, limit)):
                line = _SEPARATOR.sub(" - ", line + rest[0].replace("\n", ""))
            self._read(int(start[1]), line)

    def _note_process(self, prefix: str) -> None:
        """Mark a restart if Ray's prefix shows that another process now logs the steps."""
        if prefix != self._prefix and (pid := _PID.search(prefix)):
            if self._pid and pid[0] != self._pid:
                self.rows.restart()
            self._prefix, self._pid = prefix, pid[0]

    def _read(self, number: int, line: str) -> None:
        fields = line.split(" - ")
        if self._may_be_cut(fields[-1].partition(":")[0]):
            fields[-1] = ""
        row = self._row(fields, self._layouts.get(len(fields)))
        if row is None:
            self._layouts[len(fields) % MOST_REMEMBERED] = layout = _layout_of(fields)
            if len(self._inner) + len(self._endings) < MOST_REMEMBERED:
                for place, name, *_ in layout:
                    names = self._inner if place < len(fields) - 1 else self._endings
                    names.add(name[:-1])
            row = self._row(fields, layout) or {}
        if SECONDS in row or (not self._has_step_time and "phase/update_actor" in row):
            self._has_step_time, self._has_time = self._has_step_time or SECONDS in row, True
            self.rows.add(number, row)
        elif "figure/rollout_idle" in row:  # the asynchronous trainer logs it on a line of its own
            self.rows.add(number, row)
        elif self._has_time:
            self.rows.unused_lines += bool(row) or not line.startswith("val")
        elif row or not line.startswith("val"):  # some runs log no time, or not all of it
            self.rows.add(number, row)

    def _may_be_cut(self, metric: str) -> bool:
        """Return whether a line that ends on this metric was likely cut, since other lines go on after it."""
        if metric == self._ending and metric in self._inner:  # twice running is no accident
            self._endings.add(metric)
        self._ending = metric
        return metric in self._inner and metric not in self._endings

    @staticmethod
    def _row(fields: list[str], layout: Layout | None) -> dict[str, float] | None:
        """Return the row of a line's fields, or None if they do not fit this layout."""
        if not layout:
            return None
        row = {}
        for place, name, length, column, factor in layout:
            field = fields[place]
            if field[:length] != name:
                return None
            try:
                row[column] = float(field[length:]) * factor
            except ValueError:
                if value := _VALUE.match(field, length):
                    row[column] = float(value[1]) * factor
        return row

    def table(self) -> Steps:
        """Return the steps that were read. The config gives the number of GPUs if the throughput did not."""
        steps = self.rows.table("verl-console")
        steps.gpus = steps.gpus or self._gpus.count()
        return steps


def _layout_of(fields: list[str]) -> Layout:
    names = (field.partition(":")[0] for field in fields)
    return [
        (place, f"{name}:", len(name) + 1, *column) for place, name in enumerate(names) if (column := column_of(name))
    ]
