"""Write a run as a trace that Perfetto opens."""

import argparse

from rlpatch.core.paths import user_path


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", default=".", metavar="RUN", help="a run record, or a folder for its newest")
    parser.add_argument("-o", "--output", metavar="F.json", help="default: the record's name, with .trace.json, here")


def run(arguments: argparse.Namespace) -> int:
    from rlpatch.telemetry.record import find_record
    from rlpatch.telemetry.rows import printable
    from rlpatch.telemetry.saved import SavedFile
    from rlpatch.tools.report.output import replacing
    from rlpatch.tools.report.trace import write_trace

    path = find_record(arguments.run)
    record = SavedFile(path)
    output = user_path(arguments.output or f"{path.name.partition('.jsonl')[0]}.trace.json")
    with replacing(output, [path]) as file:
        slices, damaged = write_trace(record.text(), record.name, file)
    skipped = f" Skipped {damaged:,} damaged lines." if damaged else ""
    print(printable(f"Wrote {slices:,} slices to {output}. Open it in Perfetto, at ui.perfetto.dev.{skipped}"))
    return 0
