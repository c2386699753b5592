"""The run record on disk: JSON lines, only ever appended to."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.rows import FORMAT, Destination, Row, printable
from rlpatch.telemetry.run import Run
from rlpatch.telemetry.saved import SavedFile

_encode = json.JSONEncoder(separators=(",", ":")).encode
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class RecordWriter:
    """One unbuffered write per batch, so a killed job loses nothing that it had reported."""

    def __init__(self, destination: Destination) -> None:
        self.path = destination.path
        self._header: list[Row] = [destination.header()]
        self._torn = False

    def append(self, rows: Iterable[Row]) -> None:
        lines = "".join(_encode(_rounded(row)) + "\n" for row in (*self._header, *rows))
        data = (b"\n" if self._torn else b"") + lines.encode()
        if not data:
            return
        if self._header:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self._torn = True
        # Reopened each time: close() is what makes a write visible, and its errors known, on NFS.
        with open(self.path, "ab", buffering=0) as file:
            while data:
                data = data[file.write(data) :]
        self._header, self._torn = [], False


def _rounded(row: Row) -> Row:
    """Microseconds are enough, and halve the record. The trainer's metrics keep every digit."""
    times = {
        key: {name: round(s, 6) for name, s in row[key].items()} for key in ("phases", "wait", "timers") if key in row
    }
    return row | times


def find_record(path: str | os.PathLike[str]) -> Path:
    """The file itself, or the newest record in a folder."""
    given = Path(os.path.expanduser(path))
    if not os.path.exists(given):
        raise RecordError(f"{printable(given)} does not exist")
    if not given.is_dir():
        return given
    for folder in (given, given / "rlpatch-runs"):
        if records := [*folder.glob("run-*.jsonl"), *folder.glob("run-*.jsonl.gz")]:
            return max(records, key=lambda file: (file.name.rpartition("-")[0], file.stat().st_mtime_ns))
    raise RecordError(f"{printable(given)} holds no run record (run-*.jsonl)")


def read_record(path: str | os.PathLike[str]) -> Run:
    """Lines that are cut short or damaged are counted and skipped."""
    file, run = SavedFile(find_record(path)), Run()
    read_into(run, file.text(), file.name)
    return run


def read_into(run: Run, text: Iterable[str], name: str) -> None:
    """`text` is whole lines: all of a record, or what has been appended since the last call."""
    lines = (line.strip("\ufeff\x00\x1a \t\r") for piece in text for line in piece.split("\n"))
    for line in filter(None, lines):
        try:
            row = json.loads(line)
            version = row["format"] if row["kind"] == "run" else FORMAT
            if version <= FORMAT and (run.header or row["kind"] == "run"):
                run.add(row)
                continue
        except _MALFORMED:
            run.damaged_lines += 1
            if run.header or run.damaged_lines < 10:
                continue
            break
        if version > FORMAT:
            raise RecordError(f"{name} has format {version}, and this rlpatch reads up to {FORMAT}: upgrade rlpatch")
        break
    if not run.header:
        raise RecordError(f"{name} is not an rlpatch run record: it does not start with a run row")
