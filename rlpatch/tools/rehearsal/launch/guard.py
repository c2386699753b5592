"""Refuse what Python code in a rehearsal tries to write outside its folder, or to send off this machine."""

import errno
import functools
import ipaddress
import os
import shutil
import socket
import sys
from typing import Any

from rlpatch.tools.rehearsal import journal

FOLDERS_VARIABLE = "_RLPATCH_WRITABLE"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# By audit event: the positions of each path that it changes, and of the folder which that path starts from.
CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), ((0, 1),)),
    "os.mkdir": ((0, 2),),
    "os.rename": ((0, 2), (1, 3)),
    "os.symlink": ((1, 2),),
}
WATCHED = {
    *CHANGES,
    "open",
    "os.truncate",
    *(f"socket.{name}" for name in ("getaddrinfo", "gethostbyname", "connect", "sendto")),
}
HERE = ((), (None,), (-1,))  # how an event says that a path starts from the working folder


class OffMachineError(ConnectionRefusedError):
    """The job tried to reach another machine."""


@functools.cache
def install() -> None:
    """Add an audit hook that refuses writes outside the writable folders, and connections to other machines."""
    writable = tuple(f"{os.path.realpath(root)}/" for root in (*os.environ[FOLDERS_VARIABLE].split("\n"), "/dev"))

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in WATCHED:
            return
        if event == "os.truncate" or (event == "open" and arguments[2] & WRITING):
            if not isinstance(arguments[0], int):
                _open_for_writing(os.fsdecode(arguments[0]), writable)
        elif event in CHANGES:
            for path in (arguments[path] for path, folder in CHANGES[event] if arguments[folder:][:1] in HERE):
                if not (event == "os.mkdir" and os.path.isdir(path)):
                    _must_be_inside(_location(os.fsdecode(path)), writable)
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            _must_be_local(arguments[0])
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            only_asks_for_a_route = event == "socket.connect" and arguments[0].type == socket.SOCK_DGRAM
            _must_be_local(None if only_asks_for_a_route else arguments[1][0])

    sys.addaudithook(check)


def _location(path: str) -> str:
    """Return the path with its folder resolved, so that a link stands for itself and not for its target."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _open_for_writing(path: str, writable: tuple[str, ...]) -> None:
    """Refuse a path outside the writable folders. Replace a link to one of the user's files with a copy."""
    place, target = _location(path), os.path.realpath(path)
    if not place.startswith(("/proc/", "/dev/")):
        _must_be_inside(place, writable)
        if not target.startswith(writable):
            os.remove(place)
            shutil.copy(target, place)


def _must_be_inside(path: str, writable: tuple[str, ...]) -> None:
    if not f"{path}/".startswith(writable):
        journal.left_out(f"The job tried to write {path}, outside the rehearsal's folder, and was refused.")
        raise PermissionError(errno.EACCES, "a rehearsal writes only under its own folder", path)


def _must_be_local(host: str | bytes | None) -> None:
    name = os.fsdecode(host or "localhost")
    try:
        is_local = ipaddress.ip_address(name).is_loopback or ipaddress.ip_address(name).is_unspecified
    except ValueError:
        is_local = name in ("localhost", socket.gethostname())
    if not is_local:
        journal.left_out(f"The job tried to reach {name}, and was refused.")
        raise OffMachineError(errno.ECONNREFUSED, f"a rehearsal reaches no network, so not {name}")
