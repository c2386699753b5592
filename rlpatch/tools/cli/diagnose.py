"""Say why a run died, where its time goes, what is wrong with it, and the fix.

It reads a run record or a log that you already have. It exits with 1 if it finds a fault.
"""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlpatch.tools.diagnose.verdict import Diagnosis

SOURCE_HELP = "a run record, a log, a CSV, a folder of records or TensorBoard events, or - for standard input"


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    parser.add_argument("source", nargs="?", default=".", metavar="RUN_OR_LOG", help=SOURCE_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")
    describe_facts(parser)


def describe_facts(parser: argparse.ArgumentParser) -> None:
    """Add the options that give what a log may not say. `report` has them too."""
    parser.add_argument("--run", metavar="NAME", help="which run of a CSV file (default: the longest)")
    parser.add_argument("--gpus", type=count, metavar="N", help="how many GPUs the job had, for GPU-hours")
    parser.add_argument("--host-gib", type=amount, metavar="G", help="a node's memory, to tell when it runs out")
    parser.add_argument("--device-gib", type=amount, metavar="G", help="a GPU's memory, to tell when it runs out")


def amount(text: str) -> float:
    """Parse an option's value as a positive number."""
    if not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"must be above 0 and below a billion, not {text}")
    return float(text)


def count(text: str) -> int:
    """Parse an option's value as a positive whole number."""
    return int(amount(str(int(text))))


def diagnosis_of(source: str, arguments: argparse.Namespace, run_name: str | None) -> Diagnosis:
    """Read a run and diagnose it, with the GPUs and memory sizes that the options give."""
    from rlpatch.tools.diagnose.readers.any_file import read_steps
    from rlpatch.tools.diagnose.verdict import diagnose

    steps = read_steps(source, run_name)
    steps.gpus = arguments.gpus or steps.gpus
    given = {"host": arguments.host_gib, "device": arguments.device_gib}
    steps.limits = {place: gib * (1 << 30) for place, gib in given.items() if gib}
    return diagnose(steps)


def run(arguments: argparse.Namespace) -> int:
    """Print the diagnosis, and return 1 if it has a fault."""
    diagnosis = diagnosis_of(arguments.source, arguments, arguments.run).as_dict()
    if arguments.json:
        print(json.dumps(diagnosis, indent=2))
    else:
        from rlpatch.tools.report.findings import show_diagnosis

        show_diagnosis(diagnosis)
    return int(diagnosis["verdict"] == "faults")
