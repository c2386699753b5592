"""Start the user's job as a dry run, collect its reports, and end it. `rlpatch.dry_run` is the job's side."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from rlpatch.core.errors import RlpatchError
from rlpatch.dry_run.process import FOLDER_VARIABLE, REPORTS_FILE
from rlpatch.dry_run.reports import Report, reports_in

TERMINATE_WAIT_S, CLEAN_UP_S, POLL_S, CENSUS_S = 30, 5, 0.05, 1.0
SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "busybox")


@dataclass(frozen=True)
class Ending:
    """What a job reported, and how it ended."""

    reports: list[Report]
    status: int
    timed_out: bool

    @property
    def last(self) -> Report | None:
        """Return the report with which the job ended, if it did."""
        return next((report for report in self.reports if report.is_last), None)


def run_dry(
    command: list[str],
    environment: dict[str, str],
    output: BinaryIO,
    timeout_s: float = math.inf,
    progress: Callable[[list[Report]], object] = lambda _: None,
) -> Ending:
    """Run the job until its last report, its own end or the timeout, and then kill all its processes.

    A process on this machine writes its reports to a file. One on another node prints them.
    """
    with tempfile.TemporaryDirectory(prefix="rlpatch-dry-run-") as folder:
        (file := Path(folder, REPORTS_FILE)).touch()
        variables = {"PYTHONUNBUFFERED": "1", **environment, FOLDER_VARIABLE: folder}
        try:
            job = subprocess.Popen(
                command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            raise RlpatchError(f"cannot run {command[0]}: {error.strerror}") from None
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        relay = threading.Thread(target=_relay_output, args=(job, file, output), daemon=True)
        relay.start()
        deadline, census_due, descendants = time.monotonic() + timeout_s, 0.0, set[psutil.Process]()
        try:
            while job.poll() is None and time.monotonic() < deadline:
                reports = reports_in(file.read_text())
                if any(report.is_last for report in reports):
                    break
                if time.monotonic() > census_due:  # Ray's processes outlive a driver that dies, and keep their GPUs
                    census_due = time.monotonic() + CENSUS_S
                    descendants.update(_descendants(job))
                    progress(reports)
                time.sleep(POLL_S)
            timed_out = time.monotonic() >= deadline
        finally:
            _kill_job(job, descendants.union(_descendants(job)))
            relay.join(CLEAN_UP_S)
        return Ending(reports_in(file.read_text()), job.returncode, timed_out)


def _relay_output(job: subprocess.Popen[bytes], file: Path, output: BinaryIO) -> None:
    """Copy the job's output until its last report appears in it, and write each report to `file`."""
    for line in job.stdout or ():
        if reports := reports_in(line.decode(errors="replace")):
            with file.open("a") as collected:
                collected.write("".join(report.as_line() + "\n" for report in reports))
            if any(report.is_last for report in reports):
                return
        else:
            output.write(line)
            output.flush()


def _descendants(job: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        if job.poll() is None:
            leader = psutil.Process(job.pid)
            return [leader, *leader.children(recursive=True)]
    return []


def _kill_job(job: subprocess.Popen[bytes], processes: set[psutil.Process]) -> None:
    """End the job's processes. Shells go first, by SIGKILL, so that no trap runs. The others get time to clean up."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if Path(process.exe()).name in SHELLS:
                process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(TERMINATE_WAIT_S)
    others = [process for process in processes if process.pid != job.pid]
    psutil.wait_procs(others, CLEAN_UP_S)
    for process in others:  # Ray's workers have process groups of their own
        with contextlib.suppress(psutil.Error):
            process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    job.wait()
