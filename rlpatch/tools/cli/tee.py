"""Run a command as `COMMAND 2>&1 | tee FILE` would, but keep the command's exit status."""

import contextlib
import fcntl
import os
import select
import socket
import stat
import subprocess
from collections.abc import Mapping
from pathlib import Path

from rlpatch.core.errors import RlpatchError
from rlpatch.core.messages import warn_once
from rlpatch.tools.cli import relay

CHUNK = 1 << 16


def run_with_log(command: list[str], environment: Mapping[str, str], path: Path) -> int:
    """Run the command as a child, append its output to the log, and return its exit status once the log is complete."""
    log = _open(path)
    restore_signals = relay.hold_signals()
    (out, command_out), (err, command_err) = os.pipe(), os.pipe()
    to_copier, to_parent = socket.socketpair()
    if os.fork() == 0:
        try:
            os.setsid()  # a signal that kills the job must not stop its last output from being copied
            for unused in (0, command_out, command_err, to_copier.detach()):
                os.close(unused)
            _Copier({out: 1, err: 2}, log, path).run(to_parent)
        finally:
            os._exit(0)
    for unused in (out, err, log, to_parent.detach()):
        os.close(unused)
    with to_copier, relay.SignalListener() as listener:
        try:
            child = subprocess.Popen(
                command,
                env={"PYTHONUNBUFFERED": "1", **environment},
                stdout=command_out,
                stderr=command_err,
                close_fds=False,
                preexec_fn=restore_signals,
            )
        finally:
            os.close(command_out)
            os.close(command_err)
        status = relay.forward_until_exit(child, listener)
        to_copier.shutdown(socket.SHUT_WR)
        to_copier.recv(1)  # the copier hangs up once it has caught up
    if status < 0:
        relay.exit_by_signal(-status)
    return status


def _open(path: Path) -> int:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise RlpatchError(f"cannot write the log {path}: {error.strerror}") from None


class _Copier:
    """Copies the command's output to the log and to our own streams, in a process of its own.

    It outlives the command, because a job left in the background would die writing to a pipe with no reader.
    """

    def __init__(self, streams: dict[int, int], log: int, path: Path) -> None:
        self._streams, self._log, self._path = streams, log, path

    def run(self, parent: socket.socket) -> None:
        """Copy until every pipe is closed. When the command ends, catch up and then close `parent`."""
        while (ready := self._ready(parent.fileno())) and parent.fileno() not in ready:
            self._copy(ready)
        self._copy(self._ready(timeout=0), drain=True)
        self._release_output_pipes()
        parent.close()
        while self._streams:
            self._copy(self._ready())

    def _ready(self, *others: int, timeout: float | None = None) -> list[int]:
        return select.select([*self._streams, *others], [], [], timeout)[0]

    def _copy(self, pipes: list[int], *, drain: bool = False) -> None:
        for pipe in pipes:
            data = os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) if drain else CHUNK)
            if not data:
                del self._streams[pipe]
                continue
            try:
                _write_all(self._log, data)
            except OSError as error:
                warn_once("log", f"cannot write {self._path} ({error.strerror}). The command goes on.")
            with contextlib.suppress(OSError):  # the terminal is gone, but the log is still wanted
                _write_all(self._streams[pipe], data)

    def _release_output_pipes(self) -> None:
        """Close our output if it is a pipe, or its reader would wait for every daemon that the command started."""
        for stream in (1, 2):
            mode = os.fstat(stream).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
