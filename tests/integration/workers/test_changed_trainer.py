"""A fork of the trainer, made by editing a copy of this release."""

import json
import os
import re
import shutil

import pytest

from tests.support import RELEASE, TRAINER

# One change renames a function and all its callers, and the other only renames a parameter.
CHANGES = {
    "verl": [
        ("forward_backward_batch", "run_passes", "has no verl.workers."),
        ("optimizers", "all_optimizers", "does not take optimizers"),
    ],
    "skyrl": [
        ("forward_backward_mini_batch", "run_passes", "has no skyrl."),
        ("micro_batches", "pieces", "does not take micro_batches"),
    ],
}[TRAINER]
SCRIPT = f"""
import json, sys
from pathlib import Path
import rlpatch
from rlpatch.tools.rehearsal import platform
platform.install()
rlpatch.apply(strict=sys.argv[1] == "strict")
print("APPLIED")

from tests.harness.layout import Layout
from rlpatch.tools.rehearsal.ranks import fork_ranks
from tests.harness.rollouts import make_rollouts
from rlpatch.tools.rehearsal.task import Task
from tests.harness.{TRAINER}.workers import Trainer

task = Task(Path("task").absolute()).write()

def rank():
    step = Trainer(task, Layout(offload=True)).step(make_rollouts(0))
    return step.grad_norm, rlpatch.status()["timing"].as_dict()

print("RESULT", json.dumps(fork_ranks(1, rank)[0]))
"""


def fork_trainer(shell):
    """The root of a copy of the trainer, which the shell's commands import in its place."""
    root = shell.folder / "fork"
    shutil.copytree(RELEASE.folder, root / TRAINER)
    shell.environment["PYTHONPATH"] = os.pathsep.join((str(root), shell.environment.get("PYTHONPATH", "")))
    return root


@pytest.fixture(params=CHANGES, ids=["renamed", "new signature"])
def reason(request, shell):
    old, new, reason = request.param
    for file in fork_trainer(shell).rglob("*.py"):
        if old in (text := file.read_text()):
            file.write_text(re.sub(rf"\b{old}\b", new, text))
    return reason


def test_strict_stops_before_anything_loads(shell, reason):
    done = shell.run("python", shell.write("train.py", SCRIPT), "strict", status=1)
    assert re.search(r"UnsupportedError: \w+ is unsupported", done.stderr)
    assert reason in done.stderr
    assert "APPLIED" not in done.stdout


@pytest.mark.slow
def test_by_default_it_warns_once_and_trains(shell, reason):
    done = shell.run("python", shell.write("train.py", SCRIPT), "default")
    grad_norm, timing = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
    assert 0.5 < grad_norm < 2
    assert timing["state"] == "unsupported"
    assert reason in timing["reason"]
    assert done.stderr.count("rlpatch: warning: timing") == 1
    assert reason in shell.rlpatch("doctor", "--json", status=1).stdout


@pytest.mark.slow
def test_doctor_and_the_job_name_an_untested_release_once(shell):
    assert json.loads(shell.rlpatch("doctor", "--json").stdout)["untested"] == []
    root, version = fork_trainer(shell), f"{RELEASE.version}.post7"
    if TRAINER == "verl":
        (root / "verl/version/version").write_text(version)
    else:
        shell.write(f"fork/skyrl-{version}.dist-info/METADATA", f"Name: skyrl\nVersion: {version}\n")
    text = f"has not been tested on {TRAINER} {version}"
    assert shell.rlpatch("doctor").stdout.count(text) == 1
    assert shell.run("python", shell.write("train.py", SCRIPT), "strict").stderr.count(text) == 1
