"""Show what is installed, which patches know its code, and run self-checks.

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
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    settings = resolve({}, os.environ)
    found = {upstream.distribution: find_release(upstream) for upstream in UPSTREAMS}
    releases = [release for release in found.values() if release]
    readiness = {patch.name: _readiness(patch, settings, releases) for patch in PATCHES}
    checks = self_checks.run_all(has_torch=found["torch"] is not None)
    findings = {
        "rlpatch": __version__,
        "python": sys.executable,
        "packages": {name: release and str(release.version or "unknown") for name, release in found.items()},
        "untested": [text for each in releases if (text := untested(each.upstream.distribution, each.version))],
        "patches": {name: outcome.as_dict() for name, outcome in readiness.items()},
        "checks": {name: vars(check) for name, check in checks.items()},
    }
    if arguments.json:
        print(json.dumps(findings, indent=2))
    else:
        _show(findings)
    troubled = any(outcome.state in TROUBLE for outcome in readiness.values())
    return int(troubled or any(check.result == "failed" for check in checks.values()))


def _readiness(patch: Patch[Any], settings: Settings, releases: list[InstalledRelease]) -> Outcome:
    """From source alone, so that it works on a login node. A job's config may still make a patch stand down."""
    if not settings.enabled(patch.name):
        return Outcome(State.DISABLED, settings.why_disabled(patch.name))
    sites = [
        (release, site)
        for release in releases
        for seam in patch.seams
        for site in release.upstream.sites.get(seam, ())
        if release.expects(site)
    ]
    if problems := sorted(filter(None, (release.problem(site) for release, site in sites))):
        return Outcome(State.UNSUPPORTED, "; ".join(problems), cause=Cause.UNKNOWN_CODE)
    if not sites:
        return Outcome(State.PENDING, "nothing that it patches is installed")
    packages = ", ".join(dict.fromkeys(str(release) for release, _ in sites))
    return Outcome(State.APPLIED, f"{len(sites)} functions have the expected shape in {packages}")


def _show(findings: dict[str, Any]) -> None:
    from rlpatch.tools.report.terminal import console, state_text, table

    out, packages = console(), findings["packages"]
    out.print(f"rlpatch {findings['rlpatch']} in {findings['python']}\n", soft_wrap=True)
    out.print(
        table("Installed", ("package", "version"), ((name, v or "not installed") for name, v in packages.items()))
    )
    for text in findings["untested"]:
        out.print(f"{text}\n", soft_wrap=True)
    patches = (
        (name, state_text("ready" if each["state"] == "applied" else each["state"], each.get("cause")), each["reason"])
        for name, each in findings["patches"].items()
    )
    out.print(table("Whether each patch knows this code", ("patch", "state", "reason"), patches))
    out.print("Whether a ready patch acts depends on the job: `rlpatch check FILE` tells.\n", soft_wrap=True)
    checks = ((name, state_text(each["result"]), each["detail"]) for name, each in findings["checks"].items())
    out.print(table("Self-checks", ("check", "result", "detail"), checks))
    if not any(packages[trainer.distribution] for trainer in TRAINERS):
        out.print(
            "No trainer is installed here: install rlpatch in the environment that has verl or SkyRL.", soft_wrap=True
        )
