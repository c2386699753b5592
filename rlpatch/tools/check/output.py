"""A check's results as JSON and as text."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from rlpatch.config.launch import SEVERITIES, UNKNOWN, Finding, Launch
from rlpatch.config.lookup import known
from rlpatch.core import Decision
from rlpatch.core.outcome import label_of
from rlpatch.tools.check.figures import explain
from rlpatch.tools.check.files import Checked
from rlpatch.tools.check.forecast import forecast
from rlpatch.tools.check.judge import Verdict
from rlpatch.tools.check.memory.estimate import estimate
from rlpatch.trainers.tested import untested

Json = dict[str, Any]
_WILL = {"applied": "acts", "not_needed": "not needed", "pending": "cannot tell"}


def as_json(results: Mapping[str, Checked]) -> Json:
    launches = [_launch(file, verdict) for file, checked in results.items() for verdict in checked.verdicts]
    return {
        "settings": {key: value for launch in launches for key, value in launch["settings"].items()},
        "findings": [asdict(each) | {"file": file} for file, checked in results.items() for each in checked.findings],
        "patches": next((launch["patches"] for launch in reversed(launches) if launch["patches"]), {}),
        "memory": next((launch["memory"] for launch in reversed(launches) if launch["memory"]), None),
        "launches": launches,
        "remarks": [{"file": file, "text": text} for file, texts in _remarks(results).items() for text in texts],
    }


def _remarks(results: Mapping[str, Checked]) -> dict[str, list[str]]:
    """An untested release is named once, at the first file that runs on it."""
    remarks = {file: list(checked.remarks) for file, checked in results.items()}
    named = set()
    for file, checked in results.items():
        for release in (verdict.job.release for verdict in checked.verdicts):
            if (text := untested(release.trainer, release.version)) and text not in named:
                named.add(text)
                borrowed = f" Its keys are not checked, and the defaults of {release.keys_from} are assumed."
                remarks[file].append(text + borrowed * bool(release.keys_from))
    return remarks


def _launch(file: str, verdict: Verdict) -> Json:
    launch, release = verdict.job.launch, verdict.job.release
    return {
        "file": file,
        "line": launch.line,
        "trainer": launch.trainer,
        "release": release.version and str(release.version),
        "release_from": release.origin or None,
        "settings": {key: each.value for key, each in launch.settings.items() if not _has_unknown(each.value)},
        "unknown": _unknown(launch),
        "meaning": {name: asdict(figure) for name, figure in explain(verdict.job).items()},
        "patches": {name: _decision(decision) for name, decision in forecast(verdict.job).items()},
        "memory": known(lambda: estimate(verdict.job).as_dict()),
    }


def _decision(decision: Decision) -> Json:
    return {"state": decision.state.value} | asdict(decision) | {"cause": decision.cause and decision.cause.value}


def _has_unknown(value: object) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is UNKNOWN or any(map(_has_unknown, parts))


def _unknown(launch: Launch) -> list[str]:
    return [key for key, each in launch.settings.items() if _has_unknown(each.value)]


def as_text(results: Mapping[str, Checked]) -> Iterator[str]:
    remarks = _remarks(results)
    for file, checked in results.items():
        for finding in checked.findings:
            yield from finding_lines(finding, f"{file}:{finding.line}: " if finding.line else f"{file}: ")
            yield ""
        explained = {"\n".join(lines[1:]): lines for lines in (list(_summary(file, each)) for each in checked.verdicts)}
        for lines in explained.values():
            yield from (*lines, "")
        yield from (f"{file}: {remark}" for remark in remarks[file])
    if not any(checked.verdicts or checked.findings for checked in results.values()):
        return
    found = [finding.severity for checked in results.values() for finding in checked.findings]
    yield ", ".join(f"{found.count(each)} {each}{'s' * (found.count(each) != 1)}" for each in SEVERITIES)


def finding_lines(finding: Finding, place: str = "") -> list[str]:
    return [
        f"{place}{finding.severity}: {finding.message} [{finding.rule}]",
        f"    fix: {finding.fix}",
        f"    source: {finding.source}",
    ]


def _summary(file: str, verdict: Verdict) -> Iterator[str]:
    job, figures = verdict.job, explain(verdict.job).values()
    origin = f" ({job.release.origin}{'; set it with --trainer' * (job.release.origin == 'assumed')})"
    yield f"{file}{f':{job.launch.line}' if job.launch.line else ''}: {job.release}{origin * bool(job.release.origin)}"
    width = max((len(figure.label) for figure in figures), default=0)
    yield from (f"  {figure.value:>9,}  {figure.label:<{width}}  {figure.how}" for figure in figures)
    if unknown := _unknown(job.launch):
        yield f"  unknown: {', '.join(unknown[:8])}{f' and {len(unknown) - 8} more' if unknown[8:] else ''}"
    if memory := known(lambda: estimate(job).as_dict()):
        basis = "at least, without activations" if memory["is_floor"] else "with rows of full length"
        yield f"  GB on the fullest GPU, {basis}:"
        for name, phase in memory["phases"].items():
            parts = ", ".join(f"{part} {size:,.1f}" for part, size in phase["parts"].items() if size >= 0.05)
            yield f"    {name:<9}{phase['peak_gb']:>8,.1f}  {parts}"
    decisions = forecast(job)
    yield from ["  with rlpatch:"] * bool(decisions)
    for name, decision in decisions.items():
        what = _WILL.get(decision.state) or label_of(decision.state, decision.cause)
        yield f"    {name:<14} {what}: {decision.reason}"
        notes = (decision.unless and f"To let it act: {decision.unless}", decision.doubt)
        yield from (f"{'':<19}{note}" for note in notes if note)
