import os
import pty
import signal
import subprocess
import sys

import pytest

STATES = "import rlpatch; print({name: str(outcome.state) for name, outcome in rlpatch.status().items()})"
with_and_without_log = pytest.mark.parametrize("log", [(), ("--log", "logs/job.log")], ids=["plain", "log"])


def test_a_python_command_is_patched_with_the_given_flags(shell):
    source = f"import torch; {STATES}; from rlpatch.bootstrap import session; print(session.current().settings.values)"
    flags = ("--disable", "autograd_leak", "--set", "timing.wait_s=7")
    out = shell.rlpatch("run", *flags, "--", sys.executable, "-c", source, RLPATCH_AUTOGRAD_LEAK="1").stdout
    assert "'autograd_leak': 'disabled'" in out
    assert "'timing': 'applied'" in out
    assert "'timing.wait_s': 7.0" in out


@pytest.mark.parametrize("preamble", ["", "export PYTHONPATH=/opt/megatron", "cd /"])
def test_a_shell_script_is_run_unedited(shell, preamble):
    shell.write("my train.sh", f'{preamble}\npython -c "{STATES}"\nprintf "[%s]" "$@"')
    out = shell.rlpatch("run", "--", "my train.sh", "a b", "--log", "$HOME", "--").stdout
    assert "'timing': 'pending'" in out
    assert out.endswith("[a b][--log][$HOME][--]")


def test_off_runs_the_command_as_it_is(shell):
    out = shell.rlpatch(
        "run", "--", "python", "-c", "import sys; print('rlpatch' in sys.modules)", RLPATCH="off"
    ).stdout
    assert out == "False\n"


def test_the_users_own_sitecustomize_still_runs(shell):
    shell.write("site/sitecustomize.py", "MARK = 'theirs'")
    source = f"import sitecustomize; print(sitecustomize.MARK); {STATES}"
    out = shell.rlpatch("run", "--", "python", "-c", source, PYTHONPATH=str(shell.folder / "site")).stdout
    assert out.startswith("theirs\n")
    assert "pending" in out


def test_a_python_with_ray_but_without_rlpatch_says_so(shell):
    shell.run(sys.executable, "-m", "venv", "--without-pip", "other")
    shell.write("lib/ray/__init__.py", "")
    done = shell.rlpatch("run", "--", "other/bin/python", "-c", "pass", PYTHONPATH=str(shell.folder / "lib"))
    assert "not installed in" in done.stderr


def test_a_bad_variable_set_inside_the_script_stops_it(shell):
    shell.write("train.sh", "RLPATCH_TIMNG=0 python -c 'print(1)'")
    done = shell.rlpatch("run", "--", "train.sh", status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


@with_and_without_log
@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 37", 37), ("kill -9 $$", -9), ("kill $$", -15)])
def test_the_exit_status_is_the_commands(shell, log, script, status):
    assert shell.rlpatch("run", *log, "--", "bash", "-c", script, status=status).stderr == ""


@with_and_without_log
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_signals_reach_the_command(shell, log, number):
    source = f"import signal, sys, time; signal.signal({int(number)}, lambda *_: sys.exit(42)); print(); time.sleep(60)"
    process = shell.start(sys.executable, "-m", "rlpatch", "run", *log, "--", "python", "-c", source)
    process.stdout.readline()
    process.send_signal(number)
    assert process.wait(30) == 42


def test_ctrl_c_at_a_terminal_arrives_once(shell):
    source = """if True:
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [2])
        print()
        signal.sigwait([2])
        sys.exit(1 if signal.sigtimedwait([2], 0.5) is None else 2)"""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "rlpatch", "run", "--log", "log", "--", "python", "-c", source]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=shell.environment)
    os.read(ours, 1)
    os.write(ours, b"\x03")
    assert process.wait(30) == 1


def test_the_log_gets_both_streams_whole_and_is_never_overwritten(shell):
    shell.write("job.log", "earlier\n")
    done = shell.rlpatch("run", "--log", "job.log", "--", "bash", "-c", "echo bad >&2; sleep .2; seq 100000")
    assert (done.stderr, done.stdout.count("\n")) == ("bad\n", 100000)
    assert (shell.folder / "job.log").read_text() == f"earlier\nbad\n{done.stdout}"


def test_a_daemon_that_keeps_the_output_open_does_not_hold_the_exit(shell):
    done = shell.rlpatch("run", "--log", "job.log", "--", "bash", "-c", "sleep 600 & echo $!", timeout=60)
    os.kill(int(done.stdout), signal.SIGKILL)
    assert (shell.folder / "job.log").read_text() == done.stdout


def test_a_full_log_disk_costs_one_warning(shell):
    done = shell.rlpatch("run", "--log", "/dev/full", "--", "bash", "-c", "echo a; sleep .2; echo b")
    assert (done.stdout, done.stderr.count("warning")) == ("a\nb\n", 1)


@with_and_without_log
def test_a_missing_command_is_one_line(shell, log):
    done = shell.rlpatch("run", *log, "--", "no-such-trainer", status=127)
    assert done.stderr == "rlpatch: error: cannot run no-such-trainer: No such file or directory\n"


@with_and_without_log
def test_windows_line_endings_are_named_with_a_fix_that_works(shell, log):
    script = shell.folder / "my train.sh"
    script.write_bytes(b"#!/bin/bash\r\necho a \\\r\n b\r\n")
    script.chmod(0o755)
    warning, error = shell.rlpatch("run", *log, "--", script.name, status=127).stderr.splitlines()
    assert error.endswith("my train.sh: the interpreter that it names does not exist")
    shell.run("bash", "-c", warning.partition("Windows line endings")[2].partition(": ")[2])
    done = shell.rlpatch("run", *log, "--", script.name)
    assert (done.stdout, done.stderr) == ("a b\n", "")
