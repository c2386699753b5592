"""Run one batch of a launch with and without the patches, and compare the gradients and the time.

For example: rlpatch verify -- bash train.sh. The job ends there, and saves nothing. Its own output goes to standard
error. Exits with 0 if the gradients are equal, with 1 if they differ, and otherwise with 2.
"""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence

from rlpatch.core.errors import RlpatchError
from rlpatch.patches.verify.verdict import Verdict
from rlpatch.telemetry.rows import printable
from rlpatch.tools.cli import launch
from rlpatch.tools.cli.dry_job import run_dry

EXIT_STATUS = {"equal": 0, "differs": 1}
LONGEST_QUOTED_COMMAND = 80  # characters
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
        raise RlpatchError(f"verify cannot run, since {settings.why_disabled()}. The job would train and save as usual")
    command, environment = launch.prepare(launch.without_dashes(arguments.command), settings, "verify")
    ending = run_dry(command, environment, sys.stderr.buffer)
    unfinished = Verdict("not_run", f"the command ended with status {ending.status} before its first update")
    verdict = Verdict(**ending.last.fields) if ending.last else unfinished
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
