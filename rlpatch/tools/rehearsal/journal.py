"""The journal: a file of JSON lines in which a run's processes report to the command that started them."""

import json
import os
from pathlib import Path
from typing import Any

FILE_VARIABLE = "_RLPATCH_JOURNAL"


def write(kind: str, **fields: object) -> None:
    """Append an entry to the journal. Outside a rehearsal, do nothing."""
    if FILE_VARIABLE in os.environ:
        with open(os.environ[FILE_VARIABLE], "ab", buffering=0) as file:  # one write, so lines never mix
            file.write(json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n")


def changed(key: str, old: object, new: object) -> None:
    """Record that the rehearsal changed a setting of the launch."""
    write("changed", key=key, old=old, new=new)


def left_out(what: str) -> None:
    """Record, as a sentence for the user, a part of the launch that is not rehearsed."""
    write("left_out", what=what)


def read(file: Path, *kinds: str) -> list[dict[str, Any]]:
    """Return the entries of these kinds, ignoring a last line that is still being written."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["kind"] in kinds]
