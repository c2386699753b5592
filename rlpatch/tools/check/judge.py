"""Run the rules on a launch, and downgrade to a warning each error that rests on an assumption."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlpatch.config.launch import Finding, Form, Launch
from rlpatch.config.lookup import Pins, Release, UnknownError
from rlpatch.config.model import Model
from rlpatch.job import Job, Observed
from rlpatch.tools.check.megatron import rules as megatron
from rlpatch.tools.check.releases import is_confirmed
from rlpatch.tools.check.rules import common, hardware, keys, unread
from rlpatch.tools.check.skyrl import checkpoint_rules as skyrl_checkpoints
from rlpatch.tools.check.skyrl import later_fixes as skyrl_fixes
from rlpatch.tools.check.skyrl import rules as skyrl
from rlpatch.tools.check.verl import checkpoint_rules as verl_checkpoints
from rlpatch.tools.check.verl import later_fixes as verl_fixes
from rlpatch.tools.check.verl import rules as verl
from rlpatch.tools.check.verl import size_rules, unread_rules
from rlpatch.trainers import JOBS

_FOR_BOTH = (*keys.CHECKS, *common.CHECKS, *hardware.CHECKS, *unread.CHECKS)
CHECKS: dict[str | None, Sequence[Callable[[Any], Iterator[Finding]]]] = {
    "verl": (
        *(*_FOR_BOTH, *size_rules.CHECKS, *unread_rules.CHECKS),
        *(*verl.CHECKS, *verl_checkpoints.CHECKS, *verl_fixes.CHECKS),
    ),
    "skyrl": (*_FOR_BOTH, *skyrl.CHECKS, *skyrl_checkpoints.CHECKS, *skyrl_fixes.CHECKS),
    "megatron": (*common.LAYOUT_CHECKS, common.debug_variables, *megatron.CHECKS),
    "nemo": (megatron.nemo_batch,),
}
_ARITHMETIC = ("parallel-sizes", "batch-sizes", "token-budget", "virtual-pipeline", "too-big")


@dataclass(frozen=True)
class Verdict:
    """A launch on the release that fits it best, and what the rules found."""

    job: Job
    findings: list[Finding]


def judge(launch: Launch, releases: Sequence[Release], pins: Pins, model: Model | None = None) -> Verdict:
    """Run the rules on the candidate releases whose keys fit the launch best.

    A finding stays an error only if it is an error on all of those releases.
    """
    jobs = [JOBS[str(launch.trainer)](launch, release, pins, observed=Observed(model=model)) for release in releases]
    misfits = [len(keys.misfits(job)) for job in jobs]
    first, *others = (job for job, count in zip(jobs, misfits, strict=True) if count == min(misfits))
    findings = list(_findings(first))
    if not any(finding.severity == "error" for finding in findings):
        return Verdict(first, findings)
    for job in others:
        errors = {(finding.rule, finding.keys[:1]) for finding in _findings(job) if finding.severity == "error"}
        caveat = f"That is so on {first.release}, but not on {job.release}: give the release with --trainer."
        findings = [
            finding if (finding.rule, finding.keys[:1]) in errors else _downgraded(finding, caveat)
            for finding in findings
        ]
    return Verdict(first, findings)


def _findings(job: Job) -> Iterator[Finding]:
    """Yield every rule's findings. A rule that needs an unknown value stops without one."""
    for check in CHECKS[job.launch.trainer]:
        job.used_defaults = False
        with contextlib.suppress(UnknownError):
            for finding in check(job):
                placed = replace(finding, line=finding.line or job.line_of(finding.keys))
                if check not in keys.CHECKS:  # those settle their own severity
                    placed = _unless_assumed(placed, job)
                yield _with_patches(_unless_another_release(placed, job), job.launch)


def _unless_another_release(finding: Finding, job: Job) -> Finding:
    """Downgrade an error if the launch seems to be for a fork, or for verl before 0.3."""
    if job.launch.is_old_verl and job.release.origin in ("installed", "assumed"):
        return _downgraded(finding, "But these keys are from a verl before 0.3, which rlpatch does not know.")
    takes_hydra = finding.rule == "bad-argument" and job.launch.trainer == "skyrl"
    if finding.severity == "error" and (job.used_defaults or takes_hydra) and keys.looks_like_a_fork(job):
        return _downgraded(finding, "That is so upstream, but this looks like a fork.")
    return finding


def _unless_assumed(finding: Finding, job: Job) -> Finding:
    """Downgrade an error that rests on a default, a training loop or a release that may not be the job's."""
    launch = job.launch
    if launch.incomplete and job.used_defaults:
        return _downgraded(finding, "That assumes defaults, which a part that could not be read may change.")
    if launch.guessed and finding.rule in _ARITHMETIC:
        return _downgraded(finding, "That assumes the script's defaults, which a file that it sources may change.")
    if not job.stock and _needs_stock_loop(finding, job):
        return _downgraded(finding, f"That is so in {launch.trainer}'s own training loop, but this job has another.")
    if launch.form is Form.FRAGMENT and not any(key in job.given for key in finding.keys):
        return _downgraded(finding, "That is so with the defaults, but more settings may follow.")
    if not is_confirmed(job.release):
        return _downgraded(finding, f"This rule was not confirmed for {job.release}.")
    if job.release.keys_from and job.used_defaults:
        return _downgraded(finding, f"That assumes the defaults of {job.release.keys_from}.")
    return finding


def _needs_stock_loop(finding: Finding, job: Job) -> bool:
    """Return whether a finding holds only in the trainer's own training loop.

    SkyRL's other entry points share its checks and defaults. verl's bring their own, and split batches themselves.
    """
    if job.launch.trainer == "skyrl":
        return job.launch.is_old_skyrl and job.used_defaults
    return finding.rule in ("batch-sizes", "virtual-pipeline") or not all(key in job.given for key in finding.keys)


def _downgraded(finding: Finding, why: str) -> Finding:
    """Turn an error into a warning that gives the reason for doubt."""
    if finding.severity != "error":
        return finding
    return replace(finding, severity="warning", message=f"{finding.message} {why}")


def _with_patches(finding: Finding, launch: Launch) -> Finding:
    """Name the patch that fixes a finding, and make it a note if the job runs with that patch."""
    if finding.fixed_by in launch.patches:
        return replace(finding, severity="note", fix=f"None is needed: rlpatch's {finding.fixed_by} patch fixes it.")
    if finding.fixed_by:
        return replace(finding, fix=f"{finding.fix} Or run with rlpatch, whose {finding.fixed_by} patch fixes it.")
    return finding
