"""Run any launch command with rlpatch applied, unedited.

For example: rlpatch run -- bash train.sh. As the job starts, it says which patches should save time, and `rlpatch
status` later shows how much they did. Signals reach the command, and rlpatch exits with the command's status.
"""

import argparse
import errno
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

from rlpatch.bootstrap.workers import BOOT
from rlpatch.core.errors import RlpatchError, SettingsError
from rlpatch.core.messages import tell
from rlpatch.core.paths import user_path, working_folder
from rlpatch.patches import PATCHES
from rlpatch.settings import VARIABLES, WARNED_VARIABLE, Settings, check_flag, resolve, unknown_variables
from rlpatch.tools.cli.tee import run_with_log

BOOT_VARIABLE = "_RLPATCH_BOOT"  # read by rlpatch-run.pth, for scripts that overwrite PYTHONPATH
NOT_FOUND, NOT_RUNNABLE = 127, 126


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `rlpatch run` to its parser."""
    parser.usage = "rlpatch run [--disable PATCH] [--set FLAG=VALUE] [--dir DIR] [--log FILE] -- COMMAND..."
    describe_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def describe_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--disable` and `--set`, which every command that starts a job has."""
    patches = ", ".join(patch.name for patch in PATCHES)
    parser.add_argument("--disable", action="append", default=[], metavar="PATCH", help=f"turn a patch off: {patches}")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FLAG=VALUE",
        help="set a flag, such as gc.every=20 or strict=true; docs/usage.md lists them",
    )


def describe_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `launch` reads."""
    describe_flags(parser)
    parser.add_argument("--dir", metavar="DIR", help="the folder for run records (default: rlpatch-runs)")
    parser.add_argument(
        "--log", metavar="FILE", help="also append the output to FILE; unlike `| tee`, this keeps the exit status"
    )


def run(arguments: argparse.Namespace) -> int:
    """Run the command with rlpatch applied."""
    return launch(without_dashes(arguments.command), arguments)


def without_dashes(command: list[str]) -> list[str]:
    """Return the command without the `--` that argparse leaves in front of it."""
    return command[1:] if command[:1] == ["--"] else command


def prepare(command: list[str], settings: Settings, subcommand: str = "run") -> tuple[list[str], dict[str, str]]:
    """Return the command to execute, and an environment in which every Python process applies rlpatch."""
    environment = dict(os.environ)
    if not command:
        raise RlpatchError(f"no command to run: rlpatch {subcommand} -- COMMAND...")
    if not command[0]:
        raise RlpatchError("the command's name is empty: is a variable in it not set?")
    if settings.mode != "off":
        environment = {name: value for name, value in environment.items() if name not in VARIABLES}
        environment |= settings.as_variables() | {BOOT_VARIABLE: BOOT}
        if unknown := unknown_variables(environment):
            environment[WARNED_VARIABLE] = " ".join(unknown)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (BOOT, environment.get("PYTHONPATH"))))
    return _with_interpreter(command), environment


def launch(command: list[str], arguments: argparse.Namespace) -> int:
    """Replace this process with the command or, with `--log`, run it as a child and return its exit status.

    `arguments` holds the options that `describe_options` added.
    """
    command, environment = prepare(command, settings_of(arguments))
    try:
        if arguments.log is not None:
            return run_with_log(command, environment, user_path(arguments.log))
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        tell(f"error: cannot run {command[0]}: {_missing_interpreter(command[0], error) or error.strerror}")
        return NOT_FOUND if error.errno == errno.ENOENT else NOT_RUNNABLE


def settings_of(arguments: argparse.Namespace) -> Settings:
    """Return the settings that `--set`, `--disable`, `--dir` and the environment give."""
    flags: dict[str, object] = {}
    for setting in arguments.set:
        flag, equals, value = setting.partition("=")
        check_flag(flag)
        if not equals:
            raise SettingsError(f"--set needs a value: --set {flag}=VALUE")
        flags[flag] = value
    for name in (name for names in arguments.disable for name in names.split(",")):
        check_flag(name, (patch.name for patch in PATCHES), "patch")
        flags[name] = False
    if arguments.dir is not None:
        flags["dir"] = arguments.dir
    return resolve(flags, os.environ)


def _with_interpreter(command: list[str]) -> list[str]:
    """Return the command so that it runs even if its script lacks an execute bit, a #! line or a leading `./`."""
    script = Path(command[0])
    on_path = os.sep not in command[0] and shutil.which(command[0])
    if on_path or not os.path.isfile(script) or not os.access(script, os.R_OK):
        return command
    runnable = str((working_folder() or Path()) / script)
    with script.open("rb") as file:
        head = file.read(256)
    if b"\0" in head:
        return [runnable, *command[1:]] if os.access(script, os.X_OK) else command
    first_line = head.partition(b"\n")[0]
    is_python = script.suffix == ".py" or (head.startswith(b"#!") and b"python" in first_line)
    runs_itself = os.access(script, os.X_OK) and head.startswith(b"#!")
    if first_line.endswith(b"\r") and (runs_itself or not is_python):
        fix = f"sed -i 's/\\r$//' {shlex.quote(runnable)}"
        tell(f"warning: {script} has Windows line endings, which break #! lines and continuations. To fix them: {fix}")
    if runs_itself:
        return [runnable, *command[1:]]
    return [sys.executable if is_python else "bash", *command]


def _missing_interpreter(program: str, error: OSError) -> str | None:
    """Return a better message if the #! line is at fault: the kernel's reads as if the script were missing."""
    if error.errno == errno.ENOENT and os.sep in program and os.path.isfile(program):
        return "the interpreter that it names does not exist"
    return None
