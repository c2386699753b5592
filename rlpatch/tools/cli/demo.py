"""Train a small model with GRPO on this machine's CPU, without rlpatch and with it, and compare the two runs.

This is `rlpatch rehearse` on a launch that comes with rlpatch, under default flags.
"""

import argparse
import importlib.util
import os
from pathlib import Path

from rlpatch.core.errors import RlpatchError
from rlpatch.core.source import InstalledRelease, find_release
from rlpatch.settings import PREFIX, check_flag
from rlpatch.telemetry.record import find_record
from rlpatch.tools.cli import rehearse
from rlpatch.trainers import TRAINERS

NEEDS = {"verl": ("megatron", "mbridge", "ray", "torch"), "skyrl": ("megatron", "skyrl_gym", "ray", "torch")}
HOW_TO_GET = {
    "verl": "install rlpatch with its [demo] extra, or run scripts/demo in a checkout",
    "skyrl": "run `scripts/demo --trainer skyrl` in a checkout",
}


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.add_argument("--trainer", default="verl", metavar="verl|skyrl", help="default: verl")
    parser.add_argument("--steps", type=int, default=8, help="GRPO steps in each run (default: 8)")
    parser.add_argument("--dir", default="rlpatch-runs", metavar="D", help="where to keep both runs")


def run(arguments: argparse.Namespace) -> int:
    """Run the demo, and return the exit status that `rehearse` would."""
    check_flag(arguments.trainer, NEEDS, "trainer")
    if arguments.steps < 1:
        raise RlpatchError(f"--steps must be at least 1, not {arguments.steps}")
    release = _usable_release(arguments.trainer)
    folder = rehearse.make_folder(arguments.dir, "demo")
    for name in [name for name in os.environ if name.startswith(PREFIX)]:  # they would set the patched run's flags
        del os.environ[name]

    from rlpatch.tools.rehearsal import demo
    from rlpatch.tools.rehearsal.launch.plan import Plan
    from rlpatch.tools.report.rehearsal import progress, show_demo, show_rehearsal

    with progress() as show:
        show(f"writing a small model for {release}. The two runs will take a few minutes.")
        command = demo.prepare(release, folder / "inputs")
    # Counting every tensor's bytes would be most of the time that is measured.
    options = {"steps": arguments.steps, "record_folder": str(folder), "counts_memory": False}
    result = rehearse.rehearse(command, Plan(command.trainer, command.arguments, str(folder), **options))
    status = rehearse.exit_status(result)
    if status == 0:
        show_demo(result, folder, _write_report(folder))
    else:
        show_rehearsal(result)
    return status


def _usable_release(trainer: str) -> InstalledRelease:
    """Return the trainer's installed release, or raise an error that says how to get one that the demo runs on."""
    release = find_release(next(upstream for upstream in TRAINERS if upstream.distribution == trainer))
    missing = [trainer] if release is None else [name for name in NEEDS[trainer] if not importlib.util.find_spec(name)]
    if release is None or missing:
        raise RlpatchError(f"the demo needs {', '.join(missing)}, which is not installed: {HOW_TO_GET[trainer]}")
    if trainer == "verl" and release.version and release.version.release < (0, 7, 1):
        raise RlpatchError(f"the demo needs verl 0.7.1 or later, not {release.version}: {HOW_TO_GET[trainer]}")
    return release


def _write_report(folder: Path) -> Path:
    """Write the page that `rlpatch report` makes of the stock run's log and the patched run's record."""
    from rlpatch.tools.diagnose.readers.any_file import read_steps
    from rlpatch.tools.diagnose.verdict import diagnose
    from rlpatch.tools.report.page import render

    diagnoses = [diagnose(read_steps(file)) for file in (folder / "stock/job.log", find_record(folder))]
    page = folder / "report.html"
    page.write_text(render(diagnoses, ["stock", "patched"]), encoding="utf-8")
    return page
