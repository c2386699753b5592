"""The standard streams, which a scheduler or a shell may hand over closed, full or in any encoding."""

import io
import os
import sys


def make_usable() -> None:
    """Put /dev/null in place of any closed standard stream, and make standard output escape what it cannot encode.

    A closed stream's number would otherwise go to the next file opened. Commands still inherit the stream closed.
    """
    for number, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        try:
            os.fstat(number)
        except OSError:
            os.open(os.devnull, os.O_RDWR)  # takes the lowest free number
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(number, mode, closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def drop_unwritable_output() -> None:
    """Discard output that cannot be flushed, or Python would try again as it exits and print a traceback."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
