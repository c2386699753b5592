"""The release under test, and what `support.json` claims for it. Tests are chosen by those claims."""

import importlib.util
import json
from pathlib import Path

import pytest

from rlpatch.core.source import find_release
from rlpatch.telemetry.record import find_record, read_record
from rlpatch.tools.report.status import status_of
from rlpatch.trainers import SKYRL, VERL

ROOT = Path(__file__).parents[1]
RELEASE = find_release(SKYRL) or find_release(VERL)
TRAINER = RELEASE and RELEASE.upstream.distribution
NEWEST = str(RELEASE) in ("verl 0.9.1", "skyrl 0.5.0")
# SkyRL's asynchronous saves need this package, whose version here suits only the newest release.
SAVES_ASYNC = TRAINER == "verl" or (NEWEST and bool(importlib.util.find_spec("nvidia_resiliency_ext")))
slow_unless_newest = (lambda test: test) if NEWEST else pytest.mark.slow


def support_table():
    """Return the grade of each feature, by release."""
    data = json.loads((ROOT / "tests/support.json").read_bytes())
    return {
        release: {feature: grades[column] for feature, grades in data["grades"].items()}
        for column, release in enumerate(data["releases"])
    }


def claims():
    """Return the grade of each feature for the release under test."""
    return support_table().get(str(RELEASE), {})


def claimed(*features):
    """Return a mark that keeps a test only on releases where the table says that the features were run on a CPU."""
    unknown = set(features) - set(next(iter(support_table().values())))
    assert not unknown, f"support.json has no feature {unknown}"
    return pytest.mark.claims(*features)


def status(folder):
    """Return what `rlpatch status --json` gives for the record in the folder."""
    return status_of(read_record(folder))


def events(folder, name):
    """Return the events of this name in the folder's record."""
    rows = map(json.loads, find_record(folder).read_text().splitlines())
    return [row for row in rows if row["kind"] == "event" and row["name"] == name]


def with_model(report):
    """Return the ranks in a status report that hold a model."""
    return [rank for rank in report["ranks"] if "dp" in rank]
