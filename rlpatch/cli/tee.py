"""`COMMAND 2>&1 | tee FILE`, except that the exit status is the command's."""

import contextlib
import fcntl
import os
import resource
import select
import signal
import threading
from collections.abc import Mapping
from pathlib import Path

from rlpatch.core.errors import RlpatchError
from rlpatch.core.messages import warn_once

FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
CHUNK = 1 << 16
SENT_BY_KERNEL = 0x80  # si_code


def run_with_log(command: list[str], environment: Mapping[str, str], path: Path) -> int:
    log = _open(path)
    pipes = {stream: os.pipe() for stream in (1, 2)}
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    child = os.posix_spawnp(
        command[0],
        command,
        {"PYTHONUNBUFFERED": "1", **environment},
        file_actions=[(os.POSIX_SPAWN_DUP2, write_end, stream) for stream, (_, write_end) in pipes.items()],
        setsigmask=(),
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    threading.Thread(target=_forward_signals, args=(child,), daemon=True).start()
    for _, write_end in pipes.values():
        os.close(write_end)
    status = _copy_until_exit(child, {read_end: stream for stream, (read_end, _) in pipes.items()}, log, path)
    if os.WIFSIGNALED(status):
        _die_of(os.WTERMSIG(status))
    return os.WEXITSTATUS(status)


def _open(path: Path) -> int:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise RlpatchError(f"cannot write the log {path}: {error.strerror}") from None


def _forward_signals(child: int) -> None:
    while True:
        received = signal.sigwaitinfo(FORWARDED)
        # The terminal sends Ctrl-C to the whole process group, and a second one would cut clean-up short.
        if received.si_code != SENT_BY_KERNEL or received.si_signo == signal.SIGHUP:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, received.si_signo)


def _copy_until_exit(child: int, streams: dict[int, int], log: int, path: Path) -> int:
    # Not until end of file: a daemon that the command started may hold the pipes for ever.
    while True:
        exited, status = os.waitpid(child, os.WNOHANG if streams else 0)
        for pipe in select.select(list(streams), [], [], 0 if exited else 0.05)[0]:
            # One read of the pipe's whole capacity takes all that the command left in it.
            data = os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) if exited else CHUNK)
            if not data:
                del streams[pipe]
                continue
            with contextlib.suppress(OSError):  # the terminal is gone, but the log is still wanted
                _write_all(streams[pipe], data)
            try:
                _write_all(log, data)
            except OSError as error:
                warn_once("log", f"cannot write {path} ({error.strerror}). The command goes on.")
        if exited:
            return status


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        data = data[os.write(descriptor, data) :]


def _die_of(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core dump is the useful one
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    os._exit(128 + number)
