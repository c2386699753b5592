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
from typing import Any

from rlpatch.cli import launch
from rlpatch.core.errors import RlpatchError
from rlpatch.patches.verify import ENDED, Verdict
from rlpatch.telemetry.rows import printable

STATUS = {"equal": 0, "differs": 1, "not_run": 2}
PATIENCE_S = 30  # for the job to end by itself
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
    try:
        job = subprocess.Popen(
            command,
            env={"PYTHONUNBUFFERED": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise RlpatchError(f"cannot run {command[0]}: {error.strerror}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        found = _follow(job)
    finally:
        _end(job)
    found = found or vars(Verdict("not_run", f"the command ended with status {job.returncode} before its first update"))
    off = f". The patches at fault: {', '.join(found['patches'])}" if found["patches"] else ""
    text = f"{found['verdict'].replace('_', ' ').capitalize()}: {found['reason']}{off}."
    print(json.dumps(found, indent=2) if arguments.json else printable(text))
    return STATUS[found["verdict"]]


def _follow(job: subprocess.Popen[bytes]) -> dict[str, Any] | None:
    """The verdict comes in the job's output, since its driver may be on another node."""
    for line in job.stdout or ():
        text = line.decode(errors="replace").partition(f"{ENDED} ")[2]
        with contextlib.suppress(ValueError, TypeError):
            return vars(Verdict(**json.JSONDecoder().raw_decode(text)[0]))
        sys.stderr.buffer.write(line)
        sys.stderr.flush()
    job.wait()
    return None


def _end(job: subprocess.Popen[bytes]) -> None:
    """An asynchronous trainer may outlive its error, and a script may go on to a next command."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.communicate(timeout=PATIENCE_S)
            return
