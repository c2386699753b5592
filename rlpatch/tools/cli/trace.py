"""Write a run as a timeline that Perfetto opens."""

import argparse

from rlpatch.core.paths import user_path
from rlpatch.tools.cli.status import describe_record


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    describe_record(parser)
    parser.add_argument("-o", "--output", metavar="F.json", help="default: the record's name, with .trace.json, here")


def run(arguments: argparse.Namespace) -> int:
    """Write the trace, and say what it covers and how to open it."""
    from rlpatch.telemetry.record import find_record
    from rlpatch.telemetry.rows import printable
    from rlpatch.telemetry.saved import SavedFile
    from rlpatch.tools.report.findings import counted
    from rlpatch.tools.report.output import replacing
    from rlpatch.tools.report.trace import write_trace

    path = find_record(arguments.run)
    record = SavedFile(path)
    output = user_path(arguments.output or f"{path.name.partition('.jsonl')[0]}.trace.json")
    with replacing(output, [path]) as file:
        traced = write_trace(record.text(), record.name, file)
    if traced.processes:
        processes = "1 process" if traced.processes == 1 else f"{traced.processes:,} processes"
        print(printable(f"Wrote a timeline of {counted(traced.steps, 'step')} in {processes} to {output}."))
        print("Open it at ui.perfetto.dev. Calls are at their true times; the phases inside are totals, end to end.")
    else:
        print(printable(f"Wrote {output}, but it is empty: no process has reported any work yet."))
    if traced.damaged_lines:
        print(f"Skipped {counted(traced.damaged_lines, 'damaged line')} of the record.")
    return 0
