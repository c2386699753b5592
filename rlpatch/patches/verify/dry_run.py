"""`verify.stop`: the job starts no logger, writes none of its files, moves no weight, and ends with the verdict.

The command `rlpatch verify` names a folder in the environment. The first process that prints the verdict, wherever its
output goes, leaves it there and waits to be killed, so the launch script never comes to its next line.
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
from types import ModuleType
from typing import Any, NoReturn

from rlpatch.core.errors import RlpatchError
from rlpatch.core.imports import after_import
from rlpatch.core.messages import tell
from rlpatch.patches.verify import shadow_files
from rlpatch.patches.verify.verdict import ENDED, Verdict

FOLDER_VARIABLE = "_RLPATCH_VERIFY_FOLDER"
VERDICT_FILE = "verdict"
LONGEST_WAIT_S = 120  # for the command to end this process
NO_LOGGERS = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled"}


class JobEndedError(RlpatchError, RuntimeError):
    """`verify.stop` ends the job this way, since only an error reaches the launcher from every training loop."""


def end_job(verdict: Verdict) -> NoReturn:
    """Print the verdict, and raise it too, since a training loop may swallow either."""
    tell(verdict.as_line())
    raise JobEndedError(verdict.as_line())


@dataclass
class DryRun:
    """What one process does to keep a job from leaving any trace."""

    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    has_launched: bool = False  # this process started the job, and its exit lets the script go on
    read_logs: Callable[[], str] | None = None  # of a job that it submitted to a cluster, once that has ended
    redirects_writes: bool = False

    def start(self) -> None:
        """Prepare any process of the job."""
        os.environ.update(NO_LOGGERS)
        after_import("torch.optim.optimizer", self._forbid_steps)
        if FOLDER_VARIABLE in os.environ:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                _watch_for_verdict(stream)
            atexit.register(self._hold_the_script)

    def redirect_writes(self) -> None:
        """Send this process's writes to a scratch folder. Call it in the process that runs the training loop."""
        if not self.redirects_writes:
            self.redirects_writes = True
            scratch = os.environ.get(FOLDER_VARIABLE) or self.undo.enter_context(tempfile.TemporaryDirectory())
            self.undo.callback(shadow_files.redirect_writes(Path(scratch, "files")))

    def _forbid_steps(self, optimizers: ModuleType) -> None:
        def refuse(*_: object) -> None:
            end_job(Verdict("not_run", "the trainer came to an optimizer step by a way that verify does not know"))

        self.undo.callback(optimizers.register_optimizer_step_pre_hook(refuse).remove)

    def _hold_the_script(self) -> None:
        if self.has_launched:
            logged = Verdict.from_output(self.read_logs()) if self.read_logs else None
            _deliver(logged or Verdict("not_run", "the trainer ended before its first update"))


def _watch_for_verdict(stream: Any) -> None:
    """Deliver any verdict that is written to this stream.

    The stream must stay the same object: Ray can pickle a logger only if it writes to `sys.stdout` itself.
    """
    real_write = stream.write

    def write(text: str) -> int:
        written: int = real_write(text)
        if isinstance(text, str) and ENDED in text and (verdict := Verdict.from_output(text)):
            stream.flush()
            _deliver(verdict)
        return written

    stream.write = write


def _deliver(verdict: Verdict) -> None:
    """Leave the verdict for the command, and wait for that to end this process."""
    try:
        with os.fdopen(
            os.open(Path(os.environ[FOLDER_VARIABLE], VERDICT_FILE), os.O_WRONLY | os.O_APPEND), "w"
        ) as file:
            file.write(verdict.as_line() + "\n")
    except OSError:  # the command is on another node, and learns of the verdict from the job's output
        return
    time.sleep(LONGEST_WAIT_S)
    os.killpg(0, signal.SIGKILL)  # the command itself was killed, and the script must still not go on
