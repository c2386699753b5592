"""What the processes of a rehearsal have to tell the command that started them: lines of JSON in one file."""

import json
import os
from pathlib import Path
from typing import Any

FILE_VARIABLE = "_RLPATCH_JOURNAL"


def write(kind: str, **fields: object) -> None:
    """Does nothing outside `rlpatch rehearse`."""
    if FILE_VARIABLE in os.environ:
        with open(os.environ[FILE_VARIABLE], "ab", buffering=0) as file:  # one write, so lines never mix
            file.write(json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n")


def changed(key: str, old: object, new: object) -> None:
    write("changed", key=key, old=old, new=new)


def left_out(what: str) -> None:
    write("left_out", what=what)


def read(file: Path, kind: str) -> list[dict[str, Any]]:
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]
