"""A process's current phase, in memory that others on its host can read while it is frozen."""

import contextlib
import mmap
import os
import tempfile
import weakref
from pathlib import Path

import psutil

from rlpatch.telemetry.hangs.protocol import NoteAddress, Whereabouts

SIZE = 32  # bytes
SHARED_MEMORY = "/dev/shm"


def encode(phase: str) -> bytes:
    """Return the bytes that stand for this phase in a note."""
    return phase.encode()[:SIZE].ljust(SIZE)


BLANK = encode("")


class PhaseNote:
    """A buffer that the timeline overwrites at each change of phase, which takes no system call."""

    def __init__(self) -> None:
        self.buffer: bytearray | mmap.mmap = bytearray(BLANK)
        self.address: NoteAddress | None = None
        self._has_tried_sharing = False

    def share(self, process: str) -> None:
        """Move the buffer into an unlinked file, which goes when the process does. If that fails, it stays private."""
        if self._has_tried_sharing:
            return
        self._has_tried_sharing = True
        with contextlib.suppress(OSError, ValueError):
            # conda's Python has no `os.memfd_create`.
            descriptor, path = tempfile.mkstemp(prefix=_file_name(process), dir=SHARED_MEMORY)
            weakref.finalize(self, os.close, descriptor)
            os.unlink(path)
            os.write(descriptor, self.buffer)  # on a full disk this raises, where a store to the map would kill
            self.buffer, self.address = mmap.mmap(descriptor, SIZE), NoteAddress(os.getpid(), descriptor)


def read(process: str, address: NoteAddress) -> Whereabouts | None:
    """Return what can be seen of a process on this host from outside, or None if it is gone or out of reach."""
    link = Path(f"/proc/{address.pid}/fd/{address.descriptor}")
    try:
        if _file_name(process) not in os.readlink(link):  # the pid may be another process's by now
            return None
        is_stopped = psutil.Process(address.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return Whereabouts("stopped" if is_stopped else "silent", link.read_bytes().decode(errors="replace").strip())
    except (OSError, psutil.Error):
        return None


def _file_name(process: str) -> str:
    return f"rlpatch-{process}-"
