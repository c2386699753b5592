"""Time a few settings of the rollout engine on your real job, and print the overrides that win.

For example: rlpatch tune -- bash train.sh. Each trial runs the command for a few steps on the same prompts, starts no
logger and saves nothing. Exits with 0 whether or not a setting wins, and with 2 if the job fails with its own settings.
"""

import argparse
import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpatch.core.errors import RlpatchError
from rlpatch.dry_run.reports import Report
from rlpatch.settings import Settings
from rlpatch.tools.cli import launch
from rlpatch.tools.cli.diagnose import amount, count
from rlpatch.tools.cli.dry_job import Ending, run_dry

if TYPE_CHECKING:
    from rlpatch.tools.tune.trials import Changes, Trial

# `timing` brings the engine's figures to the driver, which must wait for them however short the step is.
TRIAL_FLAGS = ("verify=0", "timing=1", "timing.logger=1", "timing.short_step_s=0", "timing.wait_s=30")


def steps(text: str) -> int:
    """Return the value of `--steps`, or raise the error that argparse shows."""
    if count(text) < 2:
        raise argparse.ArgumentTypeError("must be at least 2, since the first step only warms up")
    return count(text)


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `rlpatch tune` to its parser."""
    parser.usage = "rlpatch tune [--minutes M] [--steps N] [--json] [--disable PATCH] [--set FLAG=VALUE] -- COMMAND..."
    parser.add_argument("--minutes", type=amount, default=180, metavar="M", help="the time budget (default: 180)")
    parser.add_argument("--steps", type=steps, default=3, metavar="N", help="steps in each trial (default: 3)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    launch.describe_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    """Run the trials, and print their result. Only the logs of trials that died are kept."""
    from rlpatch.tools.report.rehearsal import progress
    from rlpatch.tools.report.tuning import show_tuning
    from rlpatch.tools.tune.search import Search

    folder = Path(tempfile.mkdtemp(prefix="rlpatch-tune-"))
    try:
        flags = {"set": [*arguments.set, *TRIAL_FLAGS], "disable": arguments.disable, "dir": str(folder / "records")}
        settings = launch.settings_of(argparse.Namespace(**flags))
        if settings.mode == "off" or not settings.enabled("timing"):
            raise RlpatchError(f"tune needs timing, and {settings.why_disabled()}")
        with progress() as show:
            trials = _Trials(launch.without_dashes(arguments.command), settings, arguments.steps, folder, show)
            result = Search(trials.run, 60 * arguments.minutes).result()
    finally:
        shutil.rmtree(folder / "records", ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.rmdir()
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        show_tuning(result)
    return 0


@dataclass
class _Trials:
    """Runs the user's command once for each trial."""

    command: list[str]
    settings: Settings
    steps: int
    folder: Path
    show: Callable[[str], object]
    number: int = 0

    def run(self, changes: "Changes", timeout_s: float) -> "Trial":
        from rlpatch.tools.tune.trials import Trial

        self.number += 1
        request = json.dumps({"steps": self.steps, "changes": changes})
        command, environment = launch.prepare(self.command, replace(self.settings, trial=request), "tune")
        changed = " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in changes.items())
        title = f"trial {self.number} ({changed or 'your own settings'})"

        def show_step(reports: list[Report]) -> None:
            done = len(_steps_in(reports))
            self.show(f"{title}: {f'{done} of {self.steps} steps done' if done else 'starting the job'}")

        began, log = time.monotonic(), self.folder / f"trial-{self.number}.log"
        with log.open("wb") as output:
            ending = run_dry(command, environment, output, timeout_s, show_step)
        setup = next((report.fields for report in ending.reports if "engine" in report.fields), {})
        trial = Trial(changes, time.monotonic() - began, _steps_in(ending.reports), setup)
        if setup and len(trial.steps) == self.steps:
            log.unlink()
            self.show(f"{title}: generation and weight sync take {trial.seconds:.3g} s a step")
            return trial
        error = f"{_why_it_ended(ending, log, timeout_s)} (see {log})"
        self.show(f"{title}: {error}")
        return replace(trial, error=error)


def _steps_in(reports: list[Report]) -> list[dict[str, Any]]:
    """Return each step's report. One may come twice: through the file, and through the job's output."""
    by_number = {report.fields["step"]: dict(report.fields) for report in reports if "step" in report.fields}
    return [by_number[number] for number in sorted(by_number)]


def _why_it_ended(ending: Ending, log: Path, timeout_s: float) -> str:
    from rlpatch.tools.diagnose.readers.any_file import read_steps

    if ending.timed_out:
        return f"it was stopped after {timeout_s:,.0f} s, which was all the time that it had"
    with contextlib.suppress(RlpatchError):
        if crash := read_steps(str(log), None).crash:
            return f"it died with {crash.first.text[:300]}"
    if ending.last:
        return str(ending.last.fields.get("reason", "the trainer's config was never seen"))
    return f"the command ended with status {ending.status} before the trial's last step"
