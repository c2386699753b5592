"""Forward each signal to a child process exactly once, and exit as the child did."""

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
_LISTENER = """
import signal, sys
for request in sys.stdin:
    received = iter(lambda: signal.sigtimedwait(signal.sigpending(), 0), None)
    print(*(f"{info.si_signo}:{info.si_pid}" for info in received), flush=True)
"""


def hold_signals() -> Callable[[], None]:
    """Block signals until `forward_until_exit` reads them. Return the `preexec_fn` that unblocks them in the child."""
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the exit status is lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD)
    prctl = ctypes.CDLL(None).prctl

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # the one signal that cannot be passed on
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return in_child


class SignalListener(subprocess.Popen[bytes]):
    """An idle sibling of the child, which records the signals that it gets.

    A signal does not say whether it was sent to us alone or to the whole job. One that has reached this process has
    reached the child too, and must not be forwarded.
    """

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _LISTENER]
        super().__init__(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def received(self) -> set[tuple[int, ...]]:
        """Return the number and the sender's pid of each signal since the last call."""
        assert self.stdin
        assert self.stdout
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write(b"\n")
        return {tuple(map(int, word.split(b":"))) for word in self.stdout.readline().split()}


def forward_until_exit(child: subprocess.Popen[bytes], listener: SignalListener) -> int:
    """Forward signals to the child until it ends, and return its status as `subprocess` gives it."""
    while child.poll() is None:
        first = signal.sigwaitinfo(HELD)
        if first.si_signo == signal.SIGCHLD:
            continue
        time.sleep(SPREAD_S)
        received = listener.received()
        if os.getpgid(child.pid) != os.getpgrp():  # it has left the group, as `timeout` and `setsid` do
            received = set()
        for info in (first, *iter(lambda: signal.sigtimedwait(HELD, 0), None)):
            is_ours = info.si_signo == signal.SIGCHLD or info.si_pid == os.getpid()
            if not is_ours and (info.si_signo, info.si_pid) not in received:
                child.send_signal(info.si_signo)
    return child.returncode


def exit_by_signal(number: int) -> NoReturn:
    """End this process with the given signal, so that its parent sees what killed the child."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core dump is the useful one
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    os._exit(128 + number)
