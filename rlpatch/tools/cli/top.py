"""Watch a running job: each rank's last step, kept up to date. Ctrl-C ends it."""

import argparse
import contextlib
import sys
import time

from rlpatch.telemetry.record import find_record
from rlpatch.tools.cli.diagnose import amount
from rlpatch.tools.cli.status import describe_record

HEADING_LINES = 12  # of a screen, besides one for each rank


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    describe_record(parser)
    parser.add_argument("--interval", type=amount, default=1.0, metavar="S", help="seconds between updates")
    parser.add_argument("--once", action="store_true", help="print every rank once, as it does into a pipe or a file")


def run(arguments: argparse.Namespace) -> int:
    """Redraw the ranks until Ctrl-C, or print them once if the output is not a terminal."""
    from rich.live import Live

    from rlpatch.tools.report.terminal import console
    from rlpatch.tools.report.top import Follower, view

    follower, out = Follower(find_record(arguments.run)), console()
    follower.catch_up()
    if arguments.once or not sys.stdout.isatty():
        out.print(view(follower, len(follower.processes), out.width))
        return 0
    with contextlib.suppress(KeyboardInterrupt), Live(console=out, auto_refresh=False) as live:
        while True:
            live.update(view(follower, max(out.height - HEADING_LINES, 1), out.width), refresh=True)
            time.sleep(arguments.interval)
            follower.catch_up()
    return 0
