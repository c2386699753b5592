"""SkyRL's two forms: the timer lines that it always prints, and its console logger's dict."""

import re
from collections.abc import Iterator

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.readers.names import SECONDS, row_of, timer_column
from rlpatch.tools.diagnose.readers.rows import Rows
from rlpatch.tools.diagnose.readers.text import NUMBER, GpuCount, marked_lines
from rlpatch.tools.diagnose.table import Steps

_FINISHED = re.compile(rf"Finished: '([^']{{1,200}})', time cost: ({NUMBER})s")
_FIGURES = {"avg_response_length": "figure/response_length", "batch_num_seq": "figure/sequences"}
_FIGURES |= {"reward/avg_pass_at_": "figure/pass_at_n", "reward/avg_raw_reward": "learning/reward"}
_FIGURES |= {"reward/mean_positive_reward": "figure/positive_reward"}
_FIGURE = re.compile(rf"({'|'.join(_FIGURES)})\d*: ({NUMBER})")
_FIGURE_MARKS = ("avg_response_length: ", "batch_num_seq: ", "reward/avg_raw_reward: ", "reward/avg_pass_at_")
_STATUS = "'policy_loss': "  # in the policy's metrics, which follow each step on one line
_SECTIONS = ("'timing/", "'generate/", "'policy/", "'reward/", "'loss/", "'rlpatch/")
_STARTING = "Started: 'init_weight_sync_state'"
_HEADING = re.compile(r"\bStep (\d{1,15}): *(?:\{|\\n|$)")  # not a model's answer, `Step 2: add ...`
_ENTRY = re.compile(rf"'([^'\s]{{1,200}})': (?:'|[\w.]{{1,20}}\()?({NUMBER}|nan|-?inf)['),}}]")


class _Skyrl:
    format: str

    def __init__(self) -> None:
        self.rows = Rows()
        self._row: dict[str, float] = {}
        self._gpus = GpuCount("policy_num_gpus_per_node", "policy_num_nodes")

    def _lines(self, text: str, *markers: str) -> Iterator[str]:
        if not len(self.rows):
            self._gpus.feed(text)
        return marked_lines(text, (_STARTING, *markers))

    def table(self) -> Steps:
        """Return the steps that were read, with the policy's number of GPUs."""
        steps = self.rows.table(self.format)
        steps.gpus = self._gpus.count()
        return steps


class SkyrlTimers(_Skyrl):
    """Reads `Finished: 'policy_train', time cost: 866.49s`. The timer `step` ends each step, and steps are counted."""

    format = "skyrl-timers"
    _between_steps = _resampling = False

    def feed(self, text: str) -> None:
        """Add the timers and figures in these lines to the current step."""
        for line in self._lines(text, "Finished: '", "Started: 'step'", _STATUS, *_FIGURE_MARKS):
            if finished := _FINISHED.search(line):
                self._finish(finished[1], float(finished[2]))
            elif figures := _FIGURE.findall(line):
                self._row |= {_FIGURES[name]: float(value) for name, value in figures}
            elif _STATUS in line:
                row = self.rows.last if self._between_steps else self._row
                row.update(row_of({f"policy/{name}": value for name, value in _ENTRY.findall(line)}))
            elif _STARTING in line:
                self.rows.restart()
                self._row, self._between_steps, self._resampling = {}, False, False
            elif "Started: 'step'" in line:
                self._row, self._between_steps = self._row if self._resampling else {}, False
            elif "'reward/" not in line:  # that is the console logger's copy
                self.rows.unused_lines += 1

    def _finish(self, timer: str, seconds: float) -> None:
        column = SECONDS if timer == "step" else timer_column(timer)
        row = self.rows.last if self._between_steps and timer in phases.PAUSES else self._row
        if column:
            row[column] = row.get(column, 0) + seconds
        if timer not in phases.PAUSES and column:
            self._between_steps = False
        if timer == "step":
            # Dynamic sampling leaves the timer to generate again, within one step.
            self._resampling = "phase/generate" in row and not any(f"phase/{name}" in row for name in phases.TRAINING)
            if not self._resampling:
                self.rows.add(self.rows.next_number, row)
                self._row, self._between_steps = {}, True


class SkyrlConsole(_Skyrl):
    """Reads `Step 12:`, and the line for each metric after it, such as `'timing/step': '286.0500',`."""

    format = "skyrl-console"
    _number: int | None = None

    def feed(self, text: str) -> None:
        """Add the metrics in these lines to the step that was last named. A step counts once it has a time."""
        for line in self._lines(text, "Step ", *_SECTIONS):
            if _STARTING in line:
                self.rows.restart()
            elif (heading := _HEADING.search(line)) and int(heading[1]) != self._number:
                self.rows.unused_lines += SECONDS not in self._row and "figure/response_length" in self._row
                self._number, self._row = int(heading[1]), {}
            self._row.update(row_of(dict(_ENTRY.findall(line))))
            if self._number is not None and SECONDS in self._row:
                self.rows.add(self._number, self._row)
