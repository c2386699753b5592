"""Run one batch of a launch with and without the patches, and compare the gradients and the time.

For example: rlpatch verify -- bash train.sh. The job ends there, and saves nothing. Its own output goes to standard
error. Exits with 0 if the gradients are equal, with 1 if they differ, and otherwise with 2.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from rlpatch.core.errors import RlpatchError
from rlpatch.patches.verify.dry_run import FOLDER_VARIABLE, VERDICT_FILE
from rlpatch.patches.verify.verdict import Verdict
from rlpatch.telemetry.rows import printable
from rlpatch.tools.cli import launch

EXIT_STATUS = {"equal": 0, "differs": 1}
TERMINATE_WAIT_S, CLEAN_UP_S, POLL_S = 30, 5, 0.05
LONGEST_QUOTED_COMMAND = 80  # characters
SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "busybox")
DRY_RUN_FLAGS = ("verify=1", "verify.stop=1", "verify.every=0", "timing=0")


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `rlpatch verify` to its parser."""
    parser.usage = "rlpatch verify [--json] [--disable PATCH] [--set FLAG=VALUE] -- COMMAND..."
    parser.add_argument("--json", action="store_true", help="print JSON")
    launch.describe_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    """Run the job up to its first verdict, print that, and return the exit status for it."""
    settings = launch.settings_of(
        argparse.Namespace(set=[*arguments.set, *DRY_RUN_FLAGS], disable=arguments.disable, dir=None)
    )
    if not settings.enabled("verify"):
        raise RlpatchError(f"verify is {settings.why_disabled()}, so the job would train and save as usual")
    command, environment = launch.prepare(launch.without_dashes(arguments.command), settings, "verify")
    with tempfile.TemporaryDirectory(prefix="rlpatch-verify-") as folder:
        verdict = _run_job(command, {"PYTHONUNBUFFERED": "1", **environment, FOLDER_VARIABLE: folder}, Path(folder))
    if arguments.json:
        print(json.dumps(vars(verdict), indent=2))
    else:
        for line in _explain(verdict, arguments):
            print(printable(line))
    return EXIT_STATUS.get(verdict.verdict, 2)


def _explain(verdict: Verdict, arguments: argparse.Namespace) -> list[str]:
    """Return the answer, what to do next, and then the figures behind the answer."""
    if verdict.verdict == "equal":
        lines = [
            f"Equal: the gradients are the same with and without the patches.{_speed(verdict)}",
            f"To train with them: {_command_line('run', arguments)}",
        ]
    elif verdict.verdict == "differs":
        lines = [
            f"Differs: the patches change the gradients. At fault: {', '.join(verdict.patches) or 'unknown'}.",
        ]
        if verdict.patches:
            lines.append(f"Check again without that: {_command_line('verify', arguments, verdict.patches)}")
        else:
            lines.append("Train without rlpatch, or with RLPATCH=observe, which only times the job.")
    elif verdict.verdict == "cannot_tell":
        lines = [
            "Cannot tell: the gradients agree, but rounding moves them so much that it would hide a fault.",
            "`rlpatch rehearse` compares the same launch on a CPU, where rounding is far smaller.",
        ]
    else:
        return [
            f"Not run: {verdict.reason}.",
            "Nothing was compared. If the job failed, its error is above, and `rlpatch check` may find the cause. "
            "`rlpatch rehearse` compares the same launch on a CPU.",
        ]
    lines.append(f"Detail: {verdict.reason}.")
    if verdict.gap is not None:
        lines.append("Each distance is a fraction of the unpatched gradient's norm.")
    return lines


def _speed(verdict: Verdict) -> str:
    """Return a sentence on how the patched time compares with the stock trainer's, if both were measured."""
    if not (verdict.stock_s and verdict.patched_s):
        return ""
    if verdict.patched_s <= verdict.stock_s:
        comparison = f"ran {verdict.stock_s / verdict.patched_s:.2f} times as fast"
    else:
        comparison = f"took {verdict.patched_s / verdict.stock_s:.2f} times as long"
    return f" With them, one optimizer step's forward and backward passes {comparison}."


def _command_line(subcommand: str, arguments: argparse.Namespace, disable: Sequence[str] = ()) -> str:
    """Return the user's own command line under another subcommand, with these patches disabled too."""
    words = ["rlpatch", subcommand]
    for patch in (*arguments.disable, *disable):
        words += ["--disable", patch]
    for setting in arguments.set:
        words += ["--set", setting]
    command = shlex.join(launch.without_dashes(arguments.command))
    return f"{shlex.join(words)} -- {command if len(command) <= LONGEST_QUOTED_COMMAND else 'COMMAND'}"


def _run_job(command: list[str], environment: dict[str, str], folder: Path) -> Verdict:
    """Run the job until it gives a verdict or ends, then kill it, and return the verdict.

    A process on this machine writes the verdict to a file in `folder`. One on another node prints it.
    """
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
        _kill_job(job, relay)
    unfinished = Verdict("not_run", f"the command ended with status {job.returncode} before its first update")
    return Verdict.from_output(file.read_text()) or unfinished


def _relay_output(job: subprocess.Popen[bytes], file: Path) -> None:
    """Copy the job's output to standard error until the verdict appears in it, and write that to `file`."""
    for line in job.stdout or ():
        if verdict := Verdict.from_output(line.decode(errors="replace")):
            with file.open("a") as verdicts:
                verdicts.write(verdict.as_line() + "\n")
            return
        sys.stderr.buffer.write(line)
        sys.stderr.flush()


def _kill_job(job: subprocess.Popen[bytes], relay: threading.Thread) -> None:
    """End the job's processes. Shells go first, by SIGKILL, so that no trap runs. The others get time to clean up."""
    processes = []
    if job.poll() is None:
        with contextlib.suppress(psutil.Error):
            leader = psutil.Process(job.pid)
            processes = [leader, *leader.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if Path(process.exe()).name in SHELLS:
                process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(TERMINATE_WAIT_S)
    psutil.wait_procs(processes[1:], CLEAN_UP_S)
    for process in processes[1:]:  # Ray's workers have process groups of their own
        with contextlib.suppress(psutil.Error):
            process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    relay.join(CLEAN_UP_S)
