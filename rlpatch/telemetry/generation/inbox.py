"""Carry each decode step's reading to the process that reports it, without ever blocking the engine."""

import contextlib
import fcntl
import json
import os
from collections import deque
from collections.abc import Iterator

from rlpatch.seams import DecodeStep

PIPE_VARIABLE = "_RLPATCH_ENGINE_PIPE"
MOST_READINGS = 1 << 14  # the oldest go first
PIPE_BYTES = 1 << 20


class Inbox:
    """The readings of this process's engine, and of the engine processes that it has started."""

    def __init__(self) -> None:
        self._readings: deque[DecodeStep] = deque(maxlen=MOST_READINGS)
        self._pipe: tuple[int, int] | None = None
        self._to_parent: int | None = None
        self._unfinished_line = b""

    @contextlib.contextmanager
    def open_to_children(self) -> Iterator[None]:
        """Have the processes that are started in this block send their readings here."""
        if self._pipe is None:
            self._pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(self._pipe[0], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        # A spawned process inherits no descriptor. This path needs no cleaning up, and only this user can open it.
        os.environ[PIPE_VARIABLE] = f"/proc/{os.getpid()}/fd/{self._pipe[1]}"
        try:
            yield
        finally:
            del os.environ[PIPE_VARIABLE]

    def put(self, reading: DecodeStep) -> bool:
        """Keep a reading, or send it to the parent. Return whether it was kept."""
        if self._to_parent is None:
            if PIPE_VARIABLE not in os.environ:
                self._readings.append(reading)
                return True
            self._to_parent = os.open(os.environ[PIPE_VARIABLE], os.O_WRONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            os.write(self._to_parent, json.dumps(reading).encode() + b"\n")
        return False

    def take(self) -> list[DecodeStep]:
        """Return the readings that have come since the last call."""
        readings = [self._readings.popleft() for _ in range(len(self._readings))]
        if self._pipe:
            with contextlib.suppress(BlockingIOError):
                received = self._unfinished_line + os.read(self._pipe[0], PIPE_BYTES)
                *lines, self._unfinished_line = received.split(b"\n")
                readings += (DecodeStep(*json.loads(line)) for line in lines)
        return readings
