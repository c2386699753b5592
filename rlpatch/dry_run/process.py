"""What one process does to keep a dry run from leaving any trace.

The command names a folder in the environment. A process that prints a report, wherever its output goes, also leaves it
there. After the last report it waits to be killed, so the launch script never comes to its next line.
"""

import atexit
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlpatch.dry_run import shadow_files
from rlpatch.dry_run.reports import Report, not_run, reports_in

FOLDER_VARIABLE = "_RLPATCH_DRY_RUN_FOLDER"
REPORTS_FILE = "reports"
LONGEST_WAIT_S = 120  # for the command to end this process
NO_LOGGERS = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "SKYRL_DUMP_INFRA_LOG_TO_STDOUT": "1"}


@dataclass
class DryRun:
    """Whether this process is part of a dry run, and what it has done about that."""

    is_on: bool = False
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    has_launched: bool = False  # this process started the job, and its exit lets the script go on
    read_logs: Callable[[], str] | None = None  # of a job that it submitted to a cluster, once that has ended
    scratch: Path | None = None  # once writes go there

    def start(self, if_it_ends_early: str) -> None:
        """Prepare any process of the job. The text is the reason to report if the job ends by itself."""
        self.is_on = True
        os.environ.update(NO_LOGGERS)
        if FOLDER_VARIABLE in os.environ:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                _watch_for_reports(stream)
            atexit.register(self._hold_the_script, if_it_ends_early)

    def redirect_writes(self) -> Path:
        """Send this process's writes to a scratch folder, and return it. Call this where the training loop runs."""
        if self.scratch is None:
            folder = os.environ.get(FOLDER_VARIABLE) or self.undo.enter_context(tempfile.TemporaryDirectory())
            self.scratch = Path(folder)
            self.undo.callback(shadow_files.redirect_writes(self.scratch / "files"))
        return self.scratch

    def _hold_the_script(self, reason: str) -> None:
        if self.has_launched:
            logged = reports_in(self.read_logs()) if self.read_logs else []
            _deliver([*logged, Report(not_run(reason))])


def _watch_for_reports(stream: Any) -> None:
    """Deliver any report that is written to this stream.

    The stream must stay the same object: Ray can pickle a logger only if it writes to `sys.stdout` itself.
    """
    real_write = stream.write

    def write(text: str) -> int:
        written: int = real_write(text)
        if isinstance(text, str) and (reports := reports_in(text)):
            stream.flush()
            _deliver(reports)
        return written

    stream.write = write


def _deliver(reports: list[Report]) -> None:
    """Leave the reports for the command. After the last one, wait for the command to end this process."""
    try:
        with os.fdopen(
            os.open(Path(os.environ[FOLDER_VARIABLE], REPORTS_FILE), os.O_WRONLY | os.O_APPEND), "w"
        ) as file:
            file.write("".join(report.as_line() + "\n" for report in reports))
    except OSError:  # the command is on another node, and reads the reports in the job's output
        return
    if any(report.is_last for report in reports):
        time.sleep(LONGEST_WAIT_S)
        os.killpg(0, signal.SIGKILL)  # the command itself was killed, and the script must still not go on
