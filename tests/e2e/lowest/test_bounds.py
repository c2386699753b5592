"""Run where every dependency is at its lower bound. The `lowest` session adds the tests that use the others."""

import importlib.metadata
import sys

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

NEEDED = [needed for needed in map(Requirement, importlib.metadata.requires("rlpatch")) if needed.marker is None]


@pytest.mark.parametrize("needed", NEEDED, ids=str)
def test_the_bound_itself_is_installed(needed):
    (bound,) = needed.specifier
    assert Version(importlib.metadata.version(needed.name)) == Version(bound.version)


@pytest.mark.parametrize("arguments", [("-m", "toy.main"), ("-c", "import toy.main")], ids=["run", "imported"])
def test_a_module_that_waits_to_be_patched_can_be_run_or_imported(shell, arguments):
    """As `python -m verl.trainer.main_ppo_sync` is."""
    shell.write("toy/__init__.py", "from rlpatch.core.imports import after_import\nafter_import('toy.main', print)")
    shell.write("toy/main.py", "print('ran')")
    out = shell.rlpatch("run", "--", sys.executable, *arguments).stdout
    assert out.startswith("ran\n")
    assert ("<module 'toy.main'" in out) == (arguments[0] == "-c")
