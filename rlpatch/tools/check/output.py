"""Format the results of `rlpatch check` as JSON and as text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from rlpatch.config.launch import SEVERITIES, UNKNOWN, Finding, Launch
from rlpatch.config.lookup import known
from rlpatch.core import Decision, State
from rlpatch.core.outcome import label_of
from rlpatch.job import Job
from rlpatch.tools.architecture import Architecture
from rlpatch.tools.check.figures import explain
from rlpatch.tools.check.files import Checked
from rlpatch.tools.check.forecast import forecast, settings_of
from rlpatch.tools.check.logits import GB
from rlpatch.tools.check.memory.estimate import GIB, Estimate, estimate
from rlpatch.tools.check.memory.phases import PHASE_NAMES, total
from rlpatch.tools.check.wording import counted, first_few
from rlpatch.trainers.tested import untested

Json = dict[str, Any]
_FORECAST_LABELS = {"applied": "acts", "not_needed": "not needed", "pending": "cannot tell"}
_PART_LABELS = {"rollout": "rollout engine", "reference": "reference model"}


def as_json(results: Mapping[str, Checked]) -> Json:
    """Return what `--json` prints. The top-level `patches` and `memory` are those of the last launch that has them."""
    launches = [_launch_json(file, verdict.job) for file, checked in results.items() for verdict in checked.verdicts]
    return {
        "settings": {key: value for launch in launches for key, value in launch["settings"].items()},
        "findings": [
            asdict(finding) | {"file": file} for file, checked in results.items() for finding in checked.findings
        ],
        "patches": next((launch["patches"] for launch in reversed(launches) if launch["patches"]), {}),
        "memory": next((launch["memory"] for launch in reversed(launches) if launch["memory"]), None),
        "launches": launches,
        "remarks": [{"file": file, "text": text} for file, texts in _remarks(results).items() for text in texts],
    }


def as_text(results: Mapping[str, Checked], speedup: Json | None = None) -> Iterator[str]:
    """Yield the report's lines: the answer, then each finding with its fix, then the detail of each launch."""
    if answer := list(_answer(results)):
        yield from (*answer, "")
    if speedup:
        yield from (*_speedup_lines(speedup), "")
    for file, checked in results.items():
        for finding in checked.findings:
            yield from (*_finding_lines(file, finding), "")
    for file, remarks in _remarks(results).items():
        if remarks:
            yield from (*(f"{file}: {remark}" for remark in remarks), "")
    for file, checked in results.items():
        # A sweep's launches often differ in nothing that is shown here.
        titles = {tuple(_detail(verdict.job)): _title(file, verdict.job) for verdict in checked.verdicts}
        for detail, title in titles.items():
            yield from (title, *detail, "")


def _remarks(results: Mapping[str, Checked]) -> dict[str, list[str]]:
    """Return each file's remarks. An untested release is named once, at the first file that runs on it."""
    remarks = {file: list(checked.remarks) for file, checked in results.items()}
    named = set()
    for file, checked in results.items():
        for release in (verdict.job.release for verdict in checked.verdicts):
            if (text := untested(release.trainer, release.version)) and text not in named:
                named.add(text)
                if release.keys_from:
                    text += f" Its keys are not checked, and the defaults of {release.keys_from} are assumed."
                remarks[file].append(text)
    return remarks


def _launch_json(file: str, job: Job) -> Json:
    launch, release = job.launch, job.release
    return {
        "file": file,
        "line": launch.line,
        "trainer": launch.trainer,
        "release": release.version and str(release.version),
        "release_from": release.origin or None,
        "settings": {key: setting.value for key, setting in launch.settings.items() if not _has_unknown(setting.value)},
        "unknown": _unknown_keys(launch),
        "meaning": {name: asdict(figure) for name, figure in explain(job).items()},
        "patches": {name: _decision_json(decision) for name, decision in forecast(job).items()},
        "memory": known(lambda: estimate(job).as_dict()),
    }


def _decision_json(decision: Decision) -> Json:
    return {"state": decision.state.value} | asdict(decision) | {"cause": decision.cause and decision.cause.value}


def _has_unknown(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_unknown, value.values()))
    if isinstance(value, list):
        return any(map(_has_unknown, value))
    return value is UNKNOWN


def _unknown_keys(launch: Launch) -> list[str]:
    return [key for key, setting in launch.settings.items() if _has_unknown(setting.value)]


def _answer(results: Mapping[str, Checked]) -> Iterator[str]:
    """Yield whether the launches are sound and, where they agree, their memory and how many patches will act."""
    # A file in which no launch could be followed must not be called clean.
    files = [file for file, checked in results.items() if checked.verdicts or checked.findings]
    if not files:
        return
    counts = Counter(finding.severity for checked in results.values() for finding in checked.findings)
    tally = ", ".join(counted(counts[severity], severity) for severity in SEVERITIES)
    where = files[0] if len(files) == 1 else counted(len(files), "file")
    if counts["error"]:
        yield f"{tally} in {where}. Do not queue it yet: it would crash, hang or learn wrongly."
    elif counts["warning"]:
        yield f"{tally} in {where}. Nothing is sure to fail, but read the warnings before you queue it."
    else:
        yield f"{tally} in {where}. No rule found a reason not to queue it."
    jobs = [verdict.job for checked in results.values() for verdict in checked.verdicts]
    outlooks = {" ".join(_outlook(job)) for job in jobs}
    if len(outlooks) == 1:
        yield from filter(None, outlooks)


def _speedup_lines(speedup: Json) -> Iterator[str]:
    def times(ends: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{end:.2f}" for end in ends))

    yield f"Forecast: with rlpatch, a whole step will be {times(speedup['step'])} times as fast. This is modelled."
    yield (
        f"The log-prob passes and the update take {speedup['passes_share']:.0%} of a step, and will be "
        f"{times(speedup['passes'])} times as fast."
    )
    if speedup["raise_it"]:
        yield "Other settings of the rollout engine would raise it. `rlpatch tune` times them on your job:"
    yield from (f"    {times(option['step'])} with {' '.join(option['overrides'])}" for option in speedup["raise_it"])
    if speedup["assumes"]:
        yield f"It assumes: {'; '.join(speedup['assumes'])}."


def _outlook(job: Job) -> Iterator[str]:
    if decisions := forecast(job):
        acting = sum(decision.state is State.APPLIED for decision in decisions.values())
        yield f"With rlpatch, {acting} of {len(decisions)} patches will act."
    if memory := known(lambda: estimate(job)):
        phase, parts = memory.peak
        size = f"{total(parts) / GB:,.0f} GB"
        peak = f"at least {size} without activations" if memory.is_floor else f"about {size}"
        yield f"In {PHASE_NAMES[phase]}, the fullest GPU needs {peak}."
        if memory.device_gb:
            yield f"It has {memory.device_gb * GIB / GB:,.0f} GB ({memory.device_gb:g} GiB)."


def _finding_lines(file: str, finding: Finding) -> Iterator[str]:
    yield f"{_place(file, finding.line)}: {finding.severity}: {finding.message} [{finding.rule}]"
    yield f"    fix: {finding.fix}"
    yield f"    source: {finding.source}"


def _place(file: str, line: int | None) -> str:
    return f"{file}:{line}" if line else file


def _title(file: str, job: Job) -> str:
    origin = job.release.origin
    if origin == "assumed":
        origin += "; set it with --trainer"
    title = f"{_place(file, job.launch.line)}: a launch on {job.release}"
    return f"{title} ({origin})" if origin else title


def _detail(job: Job) -> Iterator[str]:
    if unknown := _unknown_keys(job.launch):
        yield f"  Not checked, since only running the script gives their values: {first_few(unknown, 8)}"
    yield from _patch_lines(job)
    yield from _memory_lines(job)
    if figures := explain(job).values():
        width = max(len(figure.label) for figure in figures)
        yield "  Batch sizes:"
        yield from (f"  {figure.value:>9,}  {figure.label:<{width}}  {figure.how}" for figure in figures)


def _patch_lines(job: Job) -> Iterator[str]:
    if decisions := forecast(job):
        yield "  With rlpatch:"
    for name, decision in decisions.items():
        label = _FORECAST_LABELS.get(decision.state) or label_of(decision.state, decision.cause)
        yield f"    {name:<14} {label}: {decision.reason}"
        notes = (decision.unless and f"To let it act: {decision.unless}", decision.doubt)
        yield from (f"{'':<19}{note}" for note in notes if note)


def _spending(job: Job, memory: Estimate) -> str | None:
    """Return a sentence on what the patches will spend the free memory on, or None if none will."""
    acting = {name for name, decision in forecast(job).items() if decision.state is State.APPLIED}
    autotune = settings_of(job).options("autotune")
    uses = ["larger micro-batches"] if "autotune" in acting and autotune["grow"] else []
    if memory.is_floor or not memory.device_gb:
        uses[:0] = ["layers that need not be recomputed"] if "recompute" in acting else []
        return f"rlpatch will spend what it measures to be free on {' and on '.join(uses)}." if uses else None
    usable = float(autotune["target"]) * memory.device_gb * GIB
    if "recompute" in acting:
        uses.insert(0, f"keeping about {memory.share_of_layers_kept(usable):.0%} of the layers from being recomputed")
    free = usable - total(memory.phases["training"])
    if free <= 0:
        return "Training leaves no memory to spare, except in steps with shorter samples." if uses else None
    return f"rlpatch will spend training's spare {free / GB:,.1f} GB on {', or on '.join(uses)}." if uses else None


def _memory_lines(job: Job) -> Iterator[str]:
    memory = known(lambda: estimate(job))
    if memory is None:
        return
    basis = "a lower bound, without activations" if memory.is_floor else "with every sample at its maximum length"
    yield f"  Peak memory of the fullest GPU, {basis}:"
    for name, phase in memory.as_dict()["phases"].items():
        parts = [f"{_PART_LABELS.get(part, part)} {size:,.1f}" for part, size in phase["parts"].items() if size >= 0.05]
        yield f"    {name:<9}{phase['peak_gb']:>8,.1f} GB = {' + '.join(parts)}"
    if spending := _spending(job, memory):
        yield f"    {spending}"
    if not isinstance(memory.model, Architecture):
        yield "    To count activations, give --model a folder with the model's config.json."
    if not memory.device_gb:
        yield "    To count the engine's KV cache and learn whether the job fits, give --gpu-memory."
