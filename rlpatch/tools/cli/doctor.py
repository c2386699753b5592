"""Check that rlpatch can patch the trainer that is installed here, and test what it assumes of torch and the GPU.

Exits with 1 if a patch is unsupported or a check fails.
"""

import argparse
import json
import os
import sys
from typing import Any

from rlpatch.core import Cause, Outcome, Patch, State
from rlpatch.core.outcome import TROUBLE
from rlpatch.core.source import InstalledRelease, find_release
from rlpatch.patches import PATCHES
from rlpatch.settings import Settings, resolve
from rlpatch.tools.cli import self_checks
from rlpatch.trainers import TRAINERS, UPSTREAMS
from rlpatch.trainers.tested import untested
from rlpatch.version import __version__


def describe(parser: argparse.ArgumentParser) -> None:
    """Add the options of `rlpatch doctor` to its parser."""
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    """Examine this environment, print the report, and return the exit status."""
    settings = resolve({}, os.environ)
    installed = {upstream.distribution: find_release(upstream) for upstream in UPSTREAMS}
    releases = [release for release in installed.values() if release]
    readiness = {patch.name: _readiness(patch, settings, releases) for patch in PATCHES}
    checks = self_checks.run_all(has_torch=installed["torch"] is not None)
    report = {
        "rlpatch": __version__,
        "python": sys.executable,
        "packages": {name: release and str(release.version or "unknown") for name, release in installed.items()},
        "untested": [
            text for release in releases if (text := untested(release.upstream.distribution, release.version))
        ],
        "patches": {name: outcome.as_dict() for name, outcome in readiness.items()},
        "checks": {name: vars(check) for name, check in checks.items()},
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    troubled = any(outcome.state in TROUBLE for outcome in readiness.values())
    return int(troubled or any(check.result == "failed" for check in checks.values()))


def _readiness(patch: Patch[Any], settings: Settings, releases: list[InstalledRelease]) -> Outcome:
    """Return whether a patch's targets have the signatures that it expects.

    Only source is read, so this works on a login node. A job's config may still keep a ready patch from acting.
    """
    if not settings.enabled(patch.name):
        return Outcome(State.DISABLED, settings.why_disabled())
    hook_points = [*patch.hook_points, *(patch.host.hook_points if patch.host else ())]
    sites = [
        (release, site)
        for release in releases
        for point in hook_points
        for site in release.upstream.sites_at(point)
        if release.expects(site)
    ]
    if problems := sorted({problem for release, site in sites if (problem := release.problem(site))}):
        return Outcome(State.UNSUPPORTED, "; ".join(problems), cause=Cause.UNKNOWN_CODE)
    if not sites:
        return Outcome(State.PENDING, "nothing that it patches is installed")
    packages = ", ".join(dict.fromkeys(str(release) for release, _ in sites))
    return Outcome(State.APPLIED, f"the code that it wraps is as expected in {packages}")


def _answer(report: dict[str, Any]) -> list[str]:
    """Return the report's first lines: whether rlpatch is ready here, and what to do next."""
    packages, patches, checks = report["packages"], report["patches"], report["checks"]
    trainers = [f"{name} {packages[name]}" for trainer in TRAINERS if packages[name := trainer.distribution]]
    if not trainers:
        return ["No trainer is installed here.", "Install rlpatch in the environment that has verl or SkyRL."]
    ready = sum(outcome["state"] == State.APPLIED for outcome in patches.values())
    lines = [f"{ready} of {len(patches)} patches are ready for {' and '.join(trainers)}."]
    if unsupported := [name for name, outcome in patches.items() if outcome["state"] in TROUBLE]:
        lines.append(
            f"The installed code is not what these patches expect: {', '.join(unsupported)}. "
            "A job trains without them. To have them, install a release from docs/support.md."
        )
    if failed := [name for name, check in checks.items() if check["result"] == "failed"]:
        lines.append(f"These self-checks failed: {', '.join(failed)}. Read why below before you train here.")
    if any(check == vars(self_checks.NO_GPU) for check in checks.values()):
        lines.append("There is no GPU here: run this on a GPU node too, for the self-checks that need one.")
    return [*lines, *report["untested"], "To see which patches will act on your job, run `rlpatch check train.sh`."]


def _show(report: dict[str, Any]) -> None:
    from rlpatch.tools.report.terminal import console, state_text, table

    out = console()
    out.print(*_answer(report), sep="\n", end="\n\n", soft_wrap=True)
    patches = []
    for name, outcome in report["patches"].items():
        state = "ready" if outcome["state"] == State.APPLIED else outcome["state"]
        patches.append((name, state_text(state, outcome.get("cause")), outcome["reason"]))
    out.print(table("Patches", ("patch", "state", "reason"), patches))
    checks = ((name, state_text(check["result"]), check["detail"]) for name, check in report["checks"].items())
    out.print(table("Self-checks", ("check", "result", "detail"), checks))
    versions = ((name, version or "not installed") for name, version in report["packages"].items())
    out.print(table("Installed", ("package", "version"), versions))
    out.print(f"rlpatch {report['rlpatch']} in {report['python']}", soft_wrap=True)
