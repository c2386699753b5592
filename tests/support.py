"""The release under test, and what docs/support.md claims for it. Tests are chosen by those claims."""

import json
from pathlib import Path

import pytest

from rlpatch.core.source import find_release
from rlpatch.report.status import status_of
from rlpatch.telemetry.record import find_record, read_record
from rlpatch.trainers import SKYRL, VERL

ROOT = Path(__file__).parents[1]
RELEASE = find_release(SKYRL) or find_release(VERL)
TRAINER = RELEASE and RELEASE.upstream.distribution
NEWEST = str(RELEASE) in ("verl 0.9.1", "skyrl 0.5.0")
slow_unless_newest = (lambda test: test) if NEWEST else pytest.mark.slow


def support_table():
    text = (ROOT / "docs/support.md").read_text()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in first_table(text))
    return {release: {row[0]: row[column] for row in rows} for column, release in enumerate(header) if column}


def first_table(text):
    return text[text.index("\n|") :].strip().partition("\n\n")[0].splitlines()


def claims():
    return support_table().get(str(RELEASE), {})


def claimed(*features):
    """Keeps a test only on releases where the table says that the feature was run on a CPU."""
    unknown = set(features) - set(next(iter(support_table().values())))
    assert not unknown, f"docs/support.md has no row {unknown}"
    return pytest.mark.claims(*features)


def status(folder):
    return status_of(read_record(folder))


def events(folder, name):
    rows = map(json.loads, find_record(folder).read_text().splitlines())
    return [row for row in rows if row["kind"] == "event" and row["name"] == name]


def with_model(report):
    return [rank for rank in report["ranks"] if "dp" in rank]
