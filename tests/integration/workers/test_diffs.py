"""The diffs in patches/, on a copy of this release."""

import itertools
import re
import shutil
import sys

import pytest

from tests.integration.workers.checks import GATHERS_ITSELF, OLDEST
from tests.integration.workers.test_changed_trainer import fork_trainer
from tests.integration.workers.with_diff import HAS_FAULT, import_before_forking
from tests.support import RELEASE, ROOT, TRAINER

PREFIX = f"{TRAINER}-{RELEASE.version}-"
DIFFS = {file.stem.removeprefix(PREFIX): file for file in sorted(ROOT.glob(f"patches/{PREFIX}*.diff"))}
TOOLS = {"git": ("git", "apply", "--whitespace=error"), "patch": ("patch", "-p1", "--fuzz=0", "--batch", "--input")}


def apply(shell, root, tool, diff, *options):
    # Inside someone's checkout, git would look for the files at its top, and silently skip them.
    shell.run("env", "-C", root, *TOOLS[tool], diff, *options, GIT_CEILING_DIRECTORIES=str(root.parent))


def test_each_fault_of_this_release_has_a_diff():
    faults = {"stale-weights", "autograd-leak" if TRAINER == "verl" else "overlap-gradients"}
    faults -= {"stale-weights"} if GATHERS_ITSELF else set()
    assert set(DIFFS) == faults | ({"overlap-gradients"} if OLDEST else set())


def test_they_apply_and_come_out_in_any_order_with_either_tool(shell):
    files = {name for diff in DIFFS.values() for name in re.findall(r"^\+\+\+ b/(.*)", diff.read_text(), re.MULTILINE)}
    results = []
    for number, (tool, order) in enumerate(itertools.product(TOOLS, itertools.permutations(DIFFS.values()))):
        root = shell.folder / str(number)
        for name in files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(RELEASE.folder.parent / name, root / name)
        for diff in order:
            apply(shell, root, tool, diff)
        results.append({name: (root / name).read_text() for name in files})
        for diff in order:
            apply(shell, root, tool, diff, "-R")
        assert all((root / name).read_text() == (RELEASE.folder.parent / name).read_text() for name in files)
    assert all(result == results[0] for result in results)
    for name, text in results[0].items():
        assert text != (RELEASE.folder.parent / name).read_text()
        compile(text, name, "exec")


@pytest.mark.slow
@pytest.mark.parametrize("fault", DIFFS)
def test_it_removes_its_fault_and_rlpatch_on_top_does_no_harm(train, shell, fault):
    import_before_forking()
    assert HAS_FAULT[fault](train)
    apply(shell, fork_trainer(shell), "git", DIFFS[fault])
    chosen = f"changed_copy or {fault.replace('-', '_')}"
    options = ("-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", shell.folder / "inner", "-k", chosen)
    options += ("--disable-warnings", "--show-capture=no")  # so that the end of the output is the failure
    done = shell.run(
        sys.executable, "-m", "pytest", ROOT / "tests/integration/workers/with_diff.py", *options, timeout=900
    )
    assert "2 passed" in done.stdout
