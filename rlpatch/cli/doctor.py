"""Show what is installed, what would apply and why, and run self-checks.

Exits with 1 if a patch is unsupported or a check fails.
"""

import argparse
import json
import os
import sys
from typing import Any

from rlpatch.cli import self_checks
from rlpatch.core import Outcome, Patch, State
from rlpatch.core.outcome import TROUBLE
from rlpatch.core.source import Release, find_release
from rlpatch.patches import PATCHES
from rlpatch.settings import Settings, resolve
from rlpatch.trainers import TRAINERS, UPSTREAMS
from rlpatch.trainers.tested import untested
from rlpatch.version import __version__


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    settings = resolve({}, os.environ)
    found = {upstream.distribution: find_release(upstream) for upstream in UPSTREAMS}
    releases = [release for release in found.values() if release]
    forecast = {patch.name: _forecast(patch, settings, releases) for patch in PATCHES}
    checks = self_checks.run_all(has_torch=found["torch"] is not None)
    findings = {
        "rlpatch": __version__,
        "python": sys.executable,
        "packages": {name: release and str(release.version or "unknown") for name, release in found.items()},
        "untested": [text for each in releases if (text := untested(each.upstream.distribution, each.version))],
        "patches": {name: outcome.as_dict() for name, outcome in forecast.items()},
        "checks": {name: vars(check) for name, check in checks.items()},
    }
    if arguments.json:
        print(json.dumps(findings, indent=2))
    else:
        _show(findings)
    troubled = any(outcome.state in TROUBLE for outcome in forecast.values())
    return int(troubled or any(check.result == "failed" for check in checks.values()))


def _forecast(patch: Patch, settings: Settings, releases: list[Release]) -> Outcome:
    """From source alone, so that it works on a login node. A job's config may still make a patch stand down."""
    if not settings.enabled(patch.name):
        return Outcome(State.DISABLED, settings.why_disabled())
    sites = [
        (release, site)
        for release in releases
        for seam in patch.seams
        for site in release.upstream.sites.get(seam, ())
        if release.expects(site)
    ]
    if problems := sorted(filter(None, (release.problem(site) for release, site in sites))):
        return Outcome(State.UNSUPPORTED, "; ".join(problems))
    if not sites:
        return Outcome(State.PENDING, "nothing that it patches is installed")
    packages = ", ".join(dict.fromkeys(str(release) for release, _ in sites))
    return Outcome(State.APPLIED, f"{len(sites)} functions have the expected shape in {packages}")


def _show(findings: dict[str, Any]) -> None:
    from rlpatch.report.terminal import console, state_text, table

    out, packages = console(), findings["packages"]
    out.print(f"rlpatch {findings['rlpatch']} in {findings['python']}\n", soft_wrap=True)
    out.print(
        table("Installed", ("package", "version"), ((name, v or "not installed") for name, v in packages.items()))
    )
    for text in findings["untested"]:
        out.print(f"{text}\n", soft_wrap=True)
    patches = ((name, state_text(each["state"]), each["reason"]) for name, each in findings["patches"].items())
    out.print(table("What apply() would do", ("patch", "state", "reason"), patches))
    checks = ((name, state_text(each["result"]), each["detail"]) for name, each in findings["checks"].items())
    out.print(table("Self-checks", ("check", "result", "detail"), checks))
    if not any(packages[trainer.distribution] for trainer in TRAINERS):
        out.print(
            "No trainer is installed here: install rlpatch in the environment that has verl or SkyRL.", soft_wrap=True
        )
