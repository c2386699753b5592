"""The unit of the run record and of every message. docs/record.md gives the fields."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
Row = dict[str, Any]


@dataclass(frozen=True)
class Destination:
    """Where a run is recorded, and what its first row says."""

    folder: str
    run: str
    about: Row

    @property
    def path(self) -> Path:
        return Path(self.folder, f"{self.run}.jsonl")

    def header(self) -> Row:
        return {"kind": "run", "format": FORMAT, "run": self.run, "began": time.time(), **self.about}


def new_run_name() -> str:
    """Sorts by time, and is never the name of an earlier run."""
    return run_name(time.time(), secrets.token_hex(3))


def run_name(began: float, tag: str) -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(began))}-{tag}"


def printable(value: object) -> str:
    """Names in a row come from users' code, so a terminal must not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
