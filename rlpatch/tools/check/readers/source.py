"""A user's file as text, and the files that it refers to."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlpatch.config.launch import HOLE, CheckError
from rlpatch.telemetry.saved import encoding_of

LARGEST = 400_000  # characters in a script or config
_READ = 8_000_000  # bytes; a log has its config near the top


@dataclass(frozen=True)
class Source:
    """A file's text with Unix line ends, and the variables and arguments that it will be started with."""

    path: Path
    text: str
    variables: Mapping[str, str] = field(default_factory=dict)  # what the script will be started with
    arguments: Sequence[str] | None = None
    windows: bool = False  # saved with CRLF

    def must_be_small(self) -> None:
        """Raise `CheckError` if the text is too long for a script or a config."""
        if len(self.text) > LARGEST:
            raise CheckError("it is too large for a script or config, and is not a log that starts with its config")

    def nearby(self, name: str) -> str | None:
        """Return the text of a file that this one names, or None if it cannot be read.

        The file is looked for beside this one, above it, and in the working folder. Unknown folders at the start of the
        name are dropped.
        """
        tail = name.rpartition(HOLE)[2].lstrip("/") if HOLE in name else name
        here = self.path.resolve()
        for file in (folder / tail for folder in (*here.parents[:6], Path.cwd())):
            if tail and os.path.isfile(file) and file.resolve() != here:
                try:
                    source = load(file)
                    source.must_be_small()
                    return source.text
                except CheckError:
                    return None
        return None


def load(path: Path, variables: Mapping[str, str] | None = None, arguments: Sequence[str] | None = None) -> Source:
    """Read a file, or standard input for `-`. Of a long log, only the start is read."""
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
            data = file.read(_READ)
    except OSError as error:
        raise CheckError(f"cannot read it: {error.strerror}") from None
    text = data.decode(encoding_of(data), errors="replace")
    if "\0" in text[:2000]:
        raise CheckError("it is not a text file")
    # A lone CR is a progress bar's, unless the file has no other line ends.
    unix = re.sub(r"\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")
    return Source(path, unix.replace(HOLE, "?"), variables or {}, arguments, windows="\r\n" in text)
