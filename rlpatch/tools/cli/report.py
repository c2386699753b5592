"""Write one HTML file with a run's findings and plots. Given two runs, it compares them."""

import argparse
import json
from pathlib import Path

from rlpatch.core.paths import user_path
from rlpatch.telemetry.rows import printable
from rlpatch.tools.cli.diagnose import SOURCE_HELP, describe_facts, diagnosis_of


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", default=".", metavar="RUN_OR_LOG", help=SOURCE_HELP)
    parser.add_argument("other", nargs="?", metavar="OTHER", help="a second run, to compare with the first")
    parser.add_argument("-o", "--output", default="rlpatch-report.html", metavar="F.html", help="default: %(default)s")
    describe_facts(parser)
    parser.add_argument("--other-run", metavar="NAME", help="which run of OTHER, if it is a CSV file")
    parser.add_argument("--json", action="store_true", help="print the findings and the comparison as JSON")


def run(arguments: argparse.Namespace) -> int:
    from rlpatch.tools.diagnose.comparison import compare
    from rlpatch.tools.report.findings import verdict_text
    from rlpatch.tools.report.gains import show_comparison
    from rlpatch.tools.report.output import replacing
    from rlpatch.tools.report.page import render

    wanted = [(arguments.source, arguments.run), (arguments.other, arguments.other_run)]
    diagnoses = [diagnosis_of(source, arguments, name) for source, name in wanted if source is not None]
    sources = [diagnosis.steps.source for diagnosis in diagnoses]
    names = [name or Path(source).name for source, (_, name) in zip(sources, wanted, strict=False)]
    if len(set(names)) < len(names):
        names = [f"{letter}: {Path(*Path(source).parts[-2:])}" for letter, source in zip("AB", sources, strict=True)]
    output = user_path(arguments.output)
    with replacing(output, sources) as file:
        file.write(render(diagnoses, names))
    comparison = compare(*(each.steps for each in diagnoses)) if len(diagnoses) == 2 else None
    if arguments.json:
        runs = [
            each.as_dict() | {"name": name, **each.steps.gains} for each, name in zip(diagnoses, names, strict=True)
        ]
        print(json.dumps({"output": str(output), "runs": runs, "comparison": comparison}, indent=2))
        return 0
    if comparison:
        show_comparison(comparison, names)
    verdicts = "; ".join(verdict_text(diagnosis.as_dict()).lower() for diagnosis in diagnoses)
    print(printable(f"Wrote {output} ({verdicts})."))
    return 0
