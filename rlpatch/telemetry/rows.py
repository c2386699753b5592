"""Entries, the unit of the run record and of every message, and the names of runs. docs/record.md has the fields."""

import math
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
Row = dict[str, Any]


@dataclass(frozen=True)
class Destination:
    """Where a run is recorded, and what its header says."""

    folder: str
    run: str
    about: Row  # further fields of the header: versions and settings

    @property
    def path(self) -> Path:
        """Return the record's file."""
        return Path(self.folder, f"{self.run}.jsonl")

    def header(self) -> Row:
        """Return the record's first entry, stamped with the present time."""
        return {"kind": "run", "format": FORMAT, "run": self.run, "began": time.time(), **self.about}


def new_run_name() -> str:
    """Return a name that sorts by time and differs from those of earlier runs."""
    return run_name(time.time(), secrets.token_hex(3))


def run_name(began: float, tag: str) -> str:
    """Return `run-DATE-TIME-TAG` for a Unix time, in UTC."""
    return f"run-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(began))}-{tag}"


def finite_number(value: object) -> float:
    """Return a field of an entry, or raise `ValueError` if it is not a finite number."""
    if isinstance(value, (float, int)) and type(value) is not bool and math.isfinite(value):
        return value
    raise ValueError(f"{value!r} is not a finite number")


def printable(value: object) -> str:
    """Return the value as text with control characters escaped, since a record holds names from users' code."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))
