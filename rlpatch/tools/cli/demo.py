"""Run real GRPO on this machine's CPU, stock and then patched, and compare the two."""

import argparse
import importlib.util

from rlpatch.core.errors import RlpatchError
from rlpatch.core.paths import user_path
from rlpatch.core.source import find_release
from rlpatch.settings import check_flag
from rlpatch.telemetry.rows import new_run_name
from rlpatch.trainers import TRAINERS

NEEDS = {"verl": ("megatron", "mbridge", "ray", "torch"), "skyrl": ("megatron", "skyrl_gym", "ray", "torch")}
HOW_TO_GET = {
    "verl": "install rlpatch with its [demo] extra, or run scripts/demo in a checkout",
    "skyrl": "run `scripts/demo --trainer skyrl` in a checkout",
}


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trainer", default="verl", metavar="verl|skyrl", help="default: verl")
    parser.add_argument("--steps", type=int, default=8, help="GRPO steps in each run (default: 8)")
    parser.add_argument("--dir", default="rlpatch-runs", metavar="D", help="where to keep both runs")


def run(arguments: argparse.Namespace) -> int:
    trainer = arguments.trainer
    check_flag(trainer, NEEDS, "trainer")
    if arguments.steps < 1:
        raise RlpatchError(f"--steps must be at least 1, not {arguments.steps}")
    release = find_release(next(each for each in TRAINERS if each.distribution == trainer))
    missing = [trainer] if release is None else [name for name in NEEDS[trainer] if not importlib.util.find_spec(name)]
    if release is None or missing:
        raise RlpatchError(f"the demo needs {', '.join(missing)}, which is not installed: {HOW_TO_GET[trainer]}")
    if trainer == "verl" and release.version and release.version.release < (0, 7, 1):
        raise RlpatchError(f"the demo needs verl 0.7.1 or later, not {release.version}: {HOW_TO_GET[trainer]}")
    folder = user_path(arguments.dir).absolute() / new_run_name().replace("run", "demo", 1)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise RlpatchError(f"cannot make {folder}: {error.strerror}") from None

    from rlpatch.tools.cli.side_by_side import compare

    return compare(release, folder, arguments.steps)
