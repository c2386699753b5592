"""`rlpatch tune` around commands that are no trainer."""

import sys

import psutil
import pytest


@pytest.fixture
def tune(shell):
    (scratch := shell.folder / "scratch").mkdir()
    return lambda *arguments, **variables: shell.rlpatch("tune", *arguments, status=2, TMPDIR=str(scratch), **variables)


def test_a_job_that_dies_is_quoted_and_its_log_is_kept(shell, tune):
    shell.write("job.py", "print('loading')\nraise MemoryError('no room for the model')")
    error = tune("--", "job.py").stderr.splitlines()[-1]
    (log,) = shell.folder.glob("scratch/*/*")
    assert "failed with its own settings" in error
    assert "MemoryError: no room for the model" in error
    assert str(log) in error
    assert "loading" in log.read_text()


def test_a_job_that_hangs_is_ended_at_the_budget_with_all_its_processes(shell, tune):
    source = """
        import subprocess, time
        open("pid", "w").write(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        time.sleep(600)
    """
    shell.write("job.py", source)
    shell.write("train.sh", f"{sys.executable} job.py\ntouch went-on\n")
    assert "all the time that it had" in tune("--minutes", "0.1", "--", "train.sh").stderr
    pid = int((shell.folder / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert not (shell.folder / "went-on").exists()


@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        (["--steps", "1"], {}, "at least 2"),
        (["--minutes", "0"], {}, "above 0"),
        (["--disable", "timing"], {}, "needs timing"),
        ([], {"RLPATCH": "off"}, "RLPATCH=off"),
    ],
)
def test_it_refuses_before_the_job_starts(shell, tune, arguments, variables, complaint):
    assert complaint in tune(*arguments, "--", "touch", "ran", **variables).stderr
    assert not [*shell.folder.glob("ran"), *shell.folder.glob("scratch/*")]
