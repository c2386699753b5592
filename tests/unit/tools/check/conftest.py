import importlib.metadata
import json
import textwrap
from dataclasses import dataclass

import pytest

from rlpatch.tools.check import releases
from rlpatch.tools.cli import main


@dataclass
class Result:
    status: int
    data: dict
    complaint: str

    @property
    def settings(self):
        return self.data["settings"]

    @property
    def meaning(self):
        return {name: figure["value"] for name, figure in self.data["launches"][0]["meaning"].items()}

    def found(self, rule):
        return [each for each in self.data["findings"] if each["rule"] == rule]

    def rules(self, *severities):
        return sorted(each["rule"] for each in self.data["findings"] if each["severity"] in severities)


@pytest.fixture(autouse=True)
def _nothing_installed(monkeypatch):
    """The results must not depend on the environment that the tests run in."""

    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(releases, "_installed", lambda _: None)
    monkeypatch.setattr(importlib.metadata, "version", absent)


@pytest.fixture
def check(tmp_path, capsys):
    def check(content, *options, name="train.sh"):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        (tmp_path / name).write_bytes(data)
        status = main(["check", name, "--json", *options])
        out, err = capsys.readouterr()
        return Result(status, json.loads(out) if out else {}, err)

    return check
