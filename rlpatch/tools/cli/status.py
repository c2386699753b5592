"""Show each patch's state, the per-rank phase table, what was saved, and what `verify` found."""

import argparse
import json

from rlpatch.telemetry.record import find_record, read_record
from rlpatch.tools.report.status import status_of


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", default=".", metavar="RUN", help="a run record, or a folder for its newest")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    path = find_record(arguments.run)
    status = {"record": str(path), **status_of(read_record(path))}
    if arguments.json:
        print(json.dumps(status, indent=2))
    else:
        from rlpatch.tools.report.gains import show_gains  # rich is slow to import, and `run` does without
        from rlpatch.tools.report.terminal import show_status

        show_status(status)
        show_gains(status)
    return 0
