"""Run one step of a launch, unedited, both stock and patched. Compare them, save nothing, and end the job.

The job's own output goes to standard error. Exits with 0 if the gradients are equal, with 1 if they differ, and
otherwise with 2.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from rlpatch.core.errors import RlpatchError
from rlpatch.patches.verify.dry_run import FOLDER_VARIABLE, VERDICT_FILE
from rlpatch.patches.verify.verdict import Verdict
from rlpatch.telemetry.rows import printable
from rlpatch.tools.cli import launch

STATUS = {"equal": 0, "differs": 1}
PATIENCE_S, CLEAN_UP_S, POLL_S = 30, 5, 0.05
SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "busybox")
FLAGS = ("verify=1", "verify.stop=1", "verify.every=0", "timing=0")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rlpatch verify [--json] [--disable P] [--set P.KEY=V] -- COMMAND..."
    parser.add_argument("--json", action="store_true", help="print JSON")
    launch.describe_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    settings = launch.settings_of(argparse.Namespace(set=[*arguments.set, *FLAGS], disable=arguments.disable, dir=None))
    if not settings.enabled("verify"):
        raise RlpatchError(f"verify is {settings.why_disabled()}, so the job would train and save as usual")
    command, environment = launch.prepared(launch.without_dashes(arguments.command), settings, "verify")
    with tempfile.TemporaryDirectory(prefix="rlpatch-verify-") as folder:
        verdict = _run_job(command, {"PYTHONUNBUFFERED": "1", **environment, FOLDER_VARIABLE: folder}, Path(folder))
    off = f". The patches at fault: {', '.join(verdict.patches)}" if verdict.patches else ""
    text = f"{verdict.verdict.replace('_', ' ').capitalize()}: {verdict.reason}{off}."
    print(json.dumps(vars(verdict), indent=2) if arguments.json else printable(text))
    return STATUS.get(verdict.verdict, 2)


def _run_job(command: list[str], environment: dict[str, str], folder: Path) -> Verdict:
    """The verdict comes in a file from a process on this machine, or in the output from one on another."""
    file = folder / VERDICT_FILE
    file.touch()
    try:
        job = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        raise RlpatchError(f"cannot run {command[0]}: {error.strerror}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    relay = threading.Thread(target=_relay_output, args=(job, file), daemon=True)
    relay.start()
    try:
        while not Verdict.from_output(file.read_text()) and job.poll() is None:
            time.sleep(POLL_S)
    finally:
        _end(job, relay)
    unfinished = Verdict("not_run", f"the command ended with status {job.returncode} before its first update")
    return Verdict.from_output(file.read_text()) or unfinished


def _relay_output(job: subprocess.Popen[bytes], file: Path) -> None:
    for line in job.stdout or ():
        if verdict := Verdict.from_output(line.decode(errors="replace")):
            with file.open("a") as verdicts:
                verdicts.write(verdict.as_line() + "\n")
            return
        sys.stderr.buffer.write(line)
        sys.stderr.flush()


def _end(job: subprocess.Popen[bytes], relay: threading.Thread) -> None:
    """Shells go first, and by a signal that runs none of their traps. The others may then clean up."""
    processes = []
    with contextlib.suppress(psutil.Error):
        processes = [leader := psutil.Process(job.pid), *leader.children(recursive=True)] if job.poll() is None else []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if Path(process.exe()).name in SHELLS:
                process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(PATIENCE_S)
    psutil.wait_procs(processes[1:], CLEAN_UP_S)
    for process in processes[1:]:  # Ray's workers have process groups of their own
        with contextlib.suppress(psutil.Error):
            process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    relay.join(CLEAN_UP_S)
