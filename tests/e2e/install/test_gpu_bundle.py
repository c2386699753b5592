"""`scripts/gpu`, from its bundle, beside nothing but torch and what torch itself requires."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tarfile

from packaging.requirements import Requirement

from tests.support import ROOT


def with_requirements(name):
    """Yield the installed distribution, and all that it requires."""
    distribution = importlib.metadata.distribution(name)
    yield distribution
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from with_requirements(requirement.name)


def test_the_bundle_runs_every_check_and_says_that_it_had_no_gpu(tmp_path):
    archive, venv = tmp_path / "bundle.tar.gz", tmp_path / "venv"
    subprocess.run([sys.executable, ROOT / "scripts/gpu", "bundle", "-o", archive], check=True)
    assert archive.stat().st_size < 64 << 20
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    tops = {package.locate_file(file.parts[0]) for package in with_requirements("torch") for file in package.files}
    for top in (path for path in tops if path.name not in ("..", "__pycache__")):
        (packages / top.name).symlink_to(top)

    command = [venv / "bin/python", "rlpatch-gpu/scripts/gpu"]
    done = subprocess.run(command, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "It has NOT run on a GPU" in done.stdout
    result = json.loads((tmp_path / "rlpatch-gpu.json").read_text())
    assert (result["ran_on_a_gpu"], result["layers"]) == (False, "Megatron's")
    assert [name for name, check in result["checks"].items() if not check["passed"]] == [
        "tune",
        "shared attention",
        "event clock",
    ]
    assert result["checks"]["together"]["patched_gib"] < result["checks"]["together"]["stock_gib"]


def test_the_checks_use_transformer_engine_where_it_is_installed(tmp_path):
    command = [sys.executable, ROOT / "scripts/gpu", "-o", tmp_path / "result.json"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["layers"], result["checks"]["shared attention"]["passed"]) == ("Transformer Engine's", True)
