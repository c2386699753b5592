"""rlpatch as users install it, away from the checkout. The trainer's packages are borrowed from this environment."""

import json
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT


def wheel(folder):
    """Build a wheel of the checkout, and return its path."""
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return str(next(folder.glob("rlpatch-*.whl")))


def git_url(_):
    """Return the checkout as a URL that pip can install."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs_the_demo(shell, source):
    venv = shell.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", source(shell.folder)], check=True)
    shell.environment.pop("PYTHONPATH", None)
    shell.environment["PATH"] = f"{venv / 'bin'}:{shell.environment['PATH']}"
    assert "needs verl, which is not installed" in shell.run("rlpatch", "demo", status=2).stderr

    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "trainer.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in shell.run("python", "-c", "import rlpatch; print(rlpatch.__file__)").stdout
    out = shell.run("rlpatch", "demo", "--steps", "2", timeout=1200).stdout
    assert "the same gradients and metrics" in out.splitlines()[0]
    assert "s a step in stock" in out.splitlines()[-1]
    (page,) = shell.folder.glob("rlpatch-runs/demo-*/report.html")
    assert str(page) in out
    assert "Time per token" in page.read_text()
    status = json.loads(shell.run("rlpatch", "status", page.parent, "--json").stdout)
    assert (status["steps"], status["verify"]["verdict"]) == (2, "equal")
    assert [status["patches"][name]["state"] for name in ("skip", "prefix")] == ["applied"] * 2
