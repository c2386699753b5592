import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

import rlpatch
from rlpatch.tools.rehearsal import loopback
from tests.support import ROOT, claims

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Before torch is imported: forked ranks cannot use its thread pool, and nothing may start Ray by accident.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", RAY_ENABLE_AUTO_CONNECT="0", HF_HUB_OFFLINE="1")
for name in [name for name in os.environ if name.startswith(("RLPATCH", "_RLPATCH"))]:
    del os.environ[name]
# verl's wheels have a package named `tests` too, which must not hide ours from subprocesses and Ray's workers.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))


@pytest.fixture(autouse=True)
def _leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    rlpatch.undo()


class Shell:
    """Runs commands in a test's folder, where Ray stays on loopback."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = loopback.environment(folder)

    def write(self, name, text):
        """Write dedented text to a file in the folder, and return its path."""
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).lstrip("\n"))
        return file

    def start(self, *command, **variables):
        """Start a command with these extra environment variables, and return the process."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = self.environment | variables
        return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=environment, text=True, **pipes)

    def run(self, *command, status=0, timeout=300, **variables):
        """Run a command to its end, and assert its exit status unless `status` is None."""
        process = self.start(*command, **variables)
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
        assert status in (None, process.returncode), f"{out[-3000:]}\n{err[-5000:]}"
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def python(self, source, **options):
        """Run source code as a script."""
        return self.run(sys.executable, self.write("script.py", source), **options)

    def rlpatch(self, *arguments, **options):
        """Run the `rlpatch` command."""
        return self.run(sys.executable, "-m", "rlpatch", *arguments, **options)


@pytest.fixture
def shell(tmp_path):
    """Return a `Shell` in the test's own folder."""
    return Shell(tmp_path)


def pytest_collection_modifyitems(config, items):
    """Deselect the tests of features that `support.json` does not claim for this release."""

    def applies(item):
        return all(claims().get(feature) == "CPU" for mark in item.iter_markers("claims") for feature in mark.args)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
