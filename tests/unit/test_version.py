"""The version follows the code, however that was installed."""

import runpy
import shutil

import pytest
from packaging.version import Version

import rlpatch
from tests.support import ROOT


@pytest.fixture
def package(tmp_path):
    """Return a copy of the package with no git history and no metadata, as an archive or `py_modules` gives."""
    return shutil.copytree(ROOT / "rlpatch", tmp_path / "rlpatch", ignore=shutil.ignore_patterns("__pycache__"))


def version_of(package):
    return runpy.run_path(str(package / "version.py"))["__version__"]


def test_the_version_is_in_the_form_that_installers_keep():
    assert str(Version(rlpatch.__version__)) == rlpatch.__version__


def test_the_same_code_has_the_same_version_despite_leftovers_and_line_endings(package):
    for leftover in ("__pycache__/job.cpython-312.pyc", "job.py.orig", "._job.py", ".ipynb_checkpoints/job.py"):
        (package / leftover).parent.mkdir(exist_ok=True)
        (package / leftover).write_text("left over")
    (package / "dangling.py").symlink_to("nowhere")
    (package / "job.py").write_bytes((package / "job.py").read_bytes().replace(b"\n", b"\r\n"))
    assert version_of(package) == rlpatch.__version__


def test_every_change_to_the_code_or_its_data_moves_the_version(package):
    versions = [version_of(package)]
    for name in ("core/votes.py", "trainers/fingerprints.json", "patches/new.py"):
        with (package / name).open("a") as file:
            file.write("\n")
        versions.append(version_of(package))
    (package / "patches/new.py").rename(package / "patches/newer.py")
    versions.append(version_of(package))
    assert len(set(versions)) == 5


def test_a_rank_with_edited_code_stops_the_job(shell, package):
    with (package / "job.py").open("a") as file:
        file.write("# edited\n")
    source = """
        import sys, rlpatch, torch.distributed as dist
        rlpatch.apply()
        dist.init_process_group("gloo", "file://" + sys.argv[1], rank=int(sys.argv[2]), world_size=2)
        """
    command = ("python", shell.write("job/train.py", source), shell.folder / "store")
    ranks = [shell.start(*command, rank, PYTHONPATH=str(path)) for rank, path in enumerate((ROOT, package.parent))]
    errors = "".join(rank.communicate(timeout=120)[1] for rank in ranks)
    assert "DisagreementError: ranks disagree" in errors
    assert f"version={rlpatch.__version__}" in errors
    assert f"version={version_of(package)}" in errors
