"""Check one file: read its launches, run the rules on each, and collect the findings."""

import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from rlpatch.config.launch import SEVERITIES, Finding, Form, Launch
from rlpatch.config.lookup import Pins
from rlpatch.config.model import Model
from rlpatch.settings import rule_names
from rlpatch.tools.check import readers, releases
from rlpatch.tools.check.judge import Verdict, judge
from rlpatch.tools.check.memory.estimate import device_named_in
from rlpatch.tools.check.readers.source import Source

_IGNORE = re.compile(r"#\s*rlpatch:\s*ignore\s*[= ]\s*([\w-]+(?:\s*,\s*[\w-]+)*)")


@dataclass(frozen=True)
class Checked:
    """One file's result: a verdict for each launch, all the findings, and remarks on how it was read."""

    verdicts: list[Verdict]
    findings: list[Finding]
    remarks: list[str]


def check_file(
    source: Source,
    pins: Pins,
    ignore: Collection[str] = (),
    patches: frozenset[str] = frozenset(),
    model: Model | None = None,
    gpu_gb: float | None = None,
) -> Checked:
    """Return the findings for a file, errors first.

    `pins` are the releases named by `--trainer`, and `patches` those that the job will run with. A script is also read
    with each of its off-by-default switches on, and an error that appears only then becomes a warning.
    """
    device_gb = gpu_gb or device_named_in(source.text)

    def judged(launches: list[Launch]) -> Iterator[Verdict]:
        for launch in launches:
            if launch.trainer:
                is_log = launch.form is Form.RESOLVED  # its release need not be the one installed here
                candidates = releases.candidates(launch.trainer, pins, source.path, use_installed=not is_log)
                yield judge(
                    replace(launch, patches=launch.patches | patches, gpu_gb=device_gb), candidates, pins, model
                )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's parser comments on the expressions that it is given
        contents = readers.read(source)
    verdicts = list(judged(contents.launches))
    findings = [*contents.findings, *(finding for verdict in verdicts for finding in verdict.findings)]
    for switch, launches in contents.switched.items():
        seen = {(finding.rule, finding.keys) for finding in findings}
        findings += [
            replace(finding, severity="warning", message=f"With {switch}: {finding.message}")
            for verdict in judged([launch for launch in launches if launch not in contents.launches])
            for finding in verdict.findings
            if (finding.severity == "error" or finding.rule == "fsdp-fusion")
            and (finding.rule, finding.keys) not in seen
        ]
    ignored = {*ignore, *rule_names(",".join(_IGNORE.findall(source.text)))}
    kept = [finding for finding in dict.fromkeys(findings) if finding.rule not in ignored]
    kept.sort(key=lambda finding: (SEVERITIES.index(finding.severity), finding.line or 0))
    return Checked(verdicts, kept, contents.remarks)
