import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rlpatch.tools.cli.launch import BOOT

STATES = "import rlpatch; print({name: str(outcome.state) for name, outcome in rlpatch.status().items()})"
with_and_without_log = pytest.mark.parametrize("log", [(), ("--log", "logs/job.log")], ids=["plain", "log"])
LISTENER = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(flush=True)
while heard := signal.sigtimedwait(signal.valid_signals(), 60):
    print(heard.si_signo, flush=True)
    if heard.si_signo == signal.SIGRTMAX:
        sys.exit(42)
"""


def start_listener(shell, *options, through=()):
    """Start a command that prints each signal's number, in a process group of its own."""
    run = ("setsid", sys.executable, "-m", "rlpatch", "run", *options, "--", *through)
    process = shell.start(*run, sys.executable, "-S", "-c", LISTENER)
    process.stdout.readline()
    return process


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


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


def in_another_python(shell, *options, packages, status=0):
    shell.run(sys.executable, "-m", "venv", "--without-pip", "other")
    for package, source in packages.items():
        shell.write(f"lib/{package}/__init__.py", source)
    command = ("env", f"PYTHONPATH={BOOT}:{shell.folder / 'lib'}", "other/bin/python", "-c", "print('ran')")
    return shell.rlpatch("run", *options, "--", *command, status=status)


@pytest.mark.parametrize(
    ("packages", "reason"),
    [
        ({"ray": ""}, "not installed in"),
        ({"verl": ""}, "not installed in"),
        ({"ray": "", "rlpatch": "import wrapt"}, "No module named 'wrapt'"),
    ],
)
def test_a_trainers_python_that_lacks_rlpatch_warns_and_under_strict_stops(shell, packages, reason):
    warned = in_another_python(shell, packages=packages)
    stopped = in_another_python(shell, "--set", "strict=true", packages=packages, status=2)
    assert (warned.stdout, stopped.stdout) == ("ran\n", "")
    for done, kind in ((warned, "warning"), (stopped, "error")):
        (line,) = done.stderr.splitlines()
        assert line.startswith(f"rlpatch: {kind}: ")
        assert reason in line


def test_strict_leaves_a_python_with_no_trainer_alone(shell):
    done = in_another_python(shell, "--set", "strict=true", packages={})
    assert (done.stdout, done.stderr) == ("ran\n", "")


@pytest.mark.parametrize("variables", ["RLPATCH_TIMING=maybe", "RLPATCH_TIMNG=0 RLPATCH_STRICT=1"])
def test_a_bad_variable_set_inside_the_script_stops_it(shell, variables):
    shell.write("train.sh", f"{variables} python -c 'print(1)'")
    done = shell.rlpatch("run", "--", "train.sh", status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_each_unknown_variable_costs_one_warning_and_still_reaches_the_script(shell):
    shell.write("train.sh", "echo $RLPATCH_HOME; python -c 'print(1)'; RLPATCH_TIMNG=0 python -c 'print(2)'")
    done = shell.rlpatch("run", "--", "train.sh", RLPATCH_HOME="/opt")
    assert done.stdout.split() == ["/opt", "1", "2"]
    assert done.stderr.splitlines() == [
        "rlpatch: warning: unknown variable 'RLPATCH_HOME'. It is ignored.",
        "rlpatch: warning: unknown variable 'RLPATCH_TIMNG'; did you mean 'RLPATCH_TIMING'? It is ignored.",
    ]


@with_and_without_log
@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 37", 37), ("kill -9 $$", -9), ("kill $$", -15)])
def test_the_exit_status_is_the_commands(shell, log, script, status):
    assert shell.rlpatch("run", *log, "--", "bash", "-c", script, status=status).stderr == ""


@with_and_without_log
def test_every_signal_reaches_the_command(shell, log):
    process = start_listener(shell, *log)
    stopping = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    for number in sorted(signal.valid_signals() - stopping - {signal.SIGKILL, signal.SIGCHLD}):
        process.send_signal(number)
        assert int(process.stdout.readline()) == number
    assert process.wait(30) == 42


def to_the_group(process, number):
    os.killpg(process.pid, number)


def to_each_process(process, number):
    for target in (*psutil.Process(process.pid).children(), process):
        target.send_signal(number)


@pytest.mark.parametrize("send", [to_the_group, to_each_process])
def test_a_signal_to_the_whole_job_arrives_once(shell, send):
    process = start_listener(shell, "--log", "job.log")
    for number in (signal.SIGTERM, signal.SIGRTMIN):
        send(process, number)
        assert int(process.stdout.readline()) == number
    process.send_signal(signal.SIGRTMAX)  # passed on after any second copy of the others
    assert process.communicate(timeout=30)[0].split() == [str(int(signal.SIGRTMAX))]


def test_a_group_signal_reaches_a_command_that_has_left_the_group(shell):
    process = start_listener(shell, "--log", "job.log", through=["setsid"])
    os.killpg(process.pid, signal.SIGRTMAX)
    assert process.wait(30) == 42


def test_killing_rlpatch_kills_the_command(shell):
    process = start_listener(shell, "--log", "job.log")
    children = psutil.Process(process.pid).children()
    process.kill()
    wait_until(lambda: all(map(has_ended, children)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_job_left_in_the_background_lives_and_is_logged(shell):
    script = "(until [ -e go ]; do sleep .05; done; echo step 1; echo step 2 >&2) &"
    shell.rlpatch("run", "--log", "job.log", "--", "sh", "-c", script, timeout=60)
    shell.write("go", "")
    wait_until(lambda: sorted((shell.folder / "job.log").read_text().splitlines()) == ["step 1", "step 2"])


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_cost_neither_the_log_nor_the_status(shell, closed):
    line = f'exec "$0" -m rlpatch run --log job.log -- sh -c "echo a; echo b >&2; exit 3" {closed}'
    shell.run("sh", "-c", line, sys.executable, status=3, timeout=60)
    assert sorted((shell.folder / "job.log").read_text().split()) == ["a", "b"]


@with_and_without_log
def test_a_deleted_working_folder_does_not_stop_the_job(shell, log):
    run = f'"$0" -m rlpatch run {" ".join(log).replace("logs", str(shell.folder))}'
    line = f'mkdir gone && cd gone && rmdir ../gone && {run} -- python -c "{STATES}"'
    done = shell.run("bash", "-c", line, sys.executable)
    assert "'timing': 'pending'" in done.stdout
    assert "Traceback" not in done.stderr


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
