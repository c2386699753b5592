"""Stand in for a child process: each signal reaches it once, and its end becomes ours."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NoReturn

# A shell must see this process stop with the rest of its job.
_STOPPING = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
HELD = signal.valid_signals() - _STOPPING - {signal.SIGKILL}
SPREAD_S = 0.05  # schedulers signal a job's processes one by one
_PR_SET_PDEATHSIG = 1
_WITNESS = """
import signal, sys
for question in sys.stdin:
    heard = iter(lambda: signal.sigtimedwait(signal.sigpending(), 0), None)
    print(*(f"{each.si_signo}:{each.si_pid}" for each in heard), flush=True)
"""


def hold_signals() -> Callable[[], None]:
    """Keep signals for `until_exit`. Returns what the child must call before it runs its program."""
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the exit status is lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD)
    prctl = ctypes.CDLL(None).prctl

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # the one signal that cannot be passed on
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return in_child


class Witness(subprocess.Popen[bytes]):
    """An idle sibling of the child. A signal does not say whether it was sent to us alone or to the whole job,
    but what reached the witness has reached the child too."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        super().__init__(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def heard(self) -> set[tuple[int, ...]]:
        """Each signal and its sender, since the last call."""
        assert self.stdin
        assert self.stdout
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write(b"\n")
        return {tuple(map(int, word.split(b":"))) for word in self.stdout.readline().split()}


def until_exit(child: subprocess.Popen[bytes], witness: Witness) -> int:
    """Pass signals on, and return the child's status as `subprocess` gives it."""
    while child.poll() is None:
        first = signal.sigwaitinfo(HELD)
        if first.si_signo == signal.SIGCHLD:
            continue
        time.sleep(SPREAD_S)
        heard = witness.heard()
        if os.getpgid(child.pid) != os.getpgrp():  # it has left the group, as `timeout` and `setsid` do
            heard = set()
        for each in (first, *iter(lambda: signal.sigtimedwait(HELD, 0), None)):
            ours = each.si_signo == signal.SIGCHLD or each.si_pid == os.getpid()
            if not ours and (each.si_signo, each.si_pid) not in heard:
                child.send_signal(each.si_signo)
    return child.returncode


def die_of(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core dump is the useful one
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    os._exit(128 + number)
