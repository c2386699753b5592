"""Say how a run is doing: which patches act, what they saved, and where each rank's time goes.

It reads the run record that a patched job writes, while the job runs or afterwards.
"""

import argparse
import json
from statistics import median

from rlpatch.telemetry.record import find_record, read_record
from rlpatch.tools.report.status import status_of


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    describe_record(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def describe_record(parser: argparse.ArgumentParser) -> None:
    """Add the RUN argument, which `top` and `trace` take too."""
    text = "a run record (run-*.jsonl), or a folder to take the newest from (default: this one, or its rlpatch-runs)"
    parser.add_argument("run", nargs="?", default=".", metavar="RUN", help=text)


def run(arguments: argparse.Namespace) -> int:
    """Print the run's status. The exit status is 0 whatever the record says."""
    path = find_record(arguments.run)
    record = read_record(path)
    status = {"record": str(path), **status_of(record)}
    if arguments.json:
        print(json.dumps(status, indent=2))
        return 0

    # rich is slow to import, and `rlpatch run` does without it.
    from rlpatch.tools.report.gains import show_gains
    from rlpatch.tools.report.generation import show_replicas
    from rlpatch.tools.report.overview import show_overview
    from rlpatch.tools.report.terminal import show_status

    show_overview(status, median(step.seconds for step in record.steps) if record.steps else None)
    show_gains(status)
    show_replicas(status["generation"])
    show_status(status)
    return 0
