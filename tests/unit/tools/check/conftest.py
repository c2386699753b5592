import importlib.metadata
import json
import textwrap
from dataclasses import dataclass

import pytest

from rlpatch.tools.check import releases
from rlpatch.tools.cli import main


@dataclass
class Result:
    """One run of `rlpatch check --json`: its exit status, its JSON and its standard error."""

    status: int
    data: dict
    complaint: str

    @property
    def settings(self):
        """Return the settings that were read, by key."""
        return self.data["settings"]

    @property
    def meaning(self):
        """Return the first launch's derived figures, by their JSON keys."""
        return {name: figure["value"] for name, figure in self.data["launches"][0]["meaning"].items()}

    def found(self, rule):
        """Return the findings of one rule."""
        return [finding for finding in self.data["findings"] if finding["rule"] == rule]

    def rules(self, *severities):
        """Return the rule of each finding that has one of these severities, sorted."""
        return sorted(finding["rule"] for finding in self.data["findings"] if finding["severity"] in severities)


@pytest.fixture(autouse=True)
def _nothing_installed(monkeypatch):
    """Hide the installed packages, so that the results do not depend on the environment."""

    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(releases, "_installed", lambda _: None)
    monkeypatch.setattr(importlib.metadata, "version", absent)


@pytest.fixture
def check(tmp_path, capsys):
    """Return a function that writes a file and checks it."""

    def check(content, *options, name="train.sh"):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        (tmp_path / name).write_bytes(data)
        status = main(["check", name, "--json", *options])
        out, err = capsys.readouterr()
        return Result(status, json.loads(out) if out else {}, err)

    return check
