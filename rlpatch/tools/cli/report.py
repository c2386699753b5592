"""Write one HTML file with a run's findings and plots. Given two runs, it compares them."""

import argparse
import json
from pathlib import Path
from typing import Any

from rlpatch.core.paths import user_path
from rlpatch.telemetry.rows import printable
from rlpatch.tools.cli.diagnose import SOURCE_HELP, describe_facts, diagnosis_of


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    parser.add_argument("source", nargs="?", default=".", metavar="RUN_OR_LOG", help=SOURCE_HELP)
    parser.add_argument("other", nargs="?", metavar="OTHER", help="a second run, to compare with the first")
    parser.add_argument("-o", "--output", default="rlpatch-report.html", metavar="F.html", help="default: %(default)s")
    describe_facts(parser)
    parser.add_argument("--other-run", metavar="NAME", help="which run of OTHER, if it is a CSV file")
    parser.add_argument("--json", action="store_true", help="print the findings and the comparison as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Write the page, and print each run's verdict. Of two runs, the time saved comes first."""
    from rlpatch.tools.diagnose.comparison import compare
    from rlpatch.tools.report.gains import saving_text, show_learning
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
    comparison = compare(*(diagnosis.steps for diagnosis in diagnoses)) if len(diagnoses) == 2 else None
    if arguments.json:
        runs = [
            diagnosis.as_dict() | {"name": name, **diagnosis.steps.gains}
            for diagnosis, name in zip(diagnoses, names, strict=True)
        ]
        print(json.dumps({"output": str(output), "runs": runs, "comparison": comparison}, indent=2))
        return 0
    if comparison:
        print(printable(saving_text(comparison, names)))
    for name, diagnosis in zip(names, diagnoses, strict=True):
        print(printable(f"{name}: {_verdict(diagnosis.as_dict())}."))
    print(printable(f"Open {output} in a browser for the evidence, the fixes and the plots."))
    if comparison:
        show_learning(comparison, names)
    return 0


def _verdict(diagnosis: dict[str, Any]) -> str:
    """Return a run's verdict in one line, with the names of its faults."""
    from rlpatch.tools.report.findings import counted, title, verdict_text

    if faults := [title(finding) for finding in diagnosis["findings"] if finding["fault"]]:
        return f"{verdict_text(diagnosis).lower()} ({'; '.join(faults)})"
    steps = counted(diagnosis["timed_steps"], "timed step")
    if diagnosis["verdict"] == "healthy":
        return f"healthy over {steps}"
    return f"no fault found in {steps}, but the data cannot rule one out"
