"""Write and read the run record: a file of JSON lines that is only ever appended to."""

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
    """Appends each delivery in one unbuffered write, so that a killed job loses nothing that it had reported."""

    def __init__(self, destination: Destination) -> None:
        self.path = destination.path
        self._header: list[Row] = [destination.header()]
        self._ends_mid_line = False

    def append(self, entries: Iterable[Row]) -> None:
        """Append the entries, after the header if this is the first write. A failed write raises `OSError`."""
        lines = "".join(_encode(_rounded(entry)) + "\n" for entry in (*self._header, *entries))
        data = (b"\n" if self._ends_mid_line else b"") + lines.encode()
        if not data:
            return
        if self._header:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self._ends_mid_line = True
        # Reopened each time: close() is what makes a write visible, and its errors known, on NFS.
        with open(self.path, "ab", buffering=0) as file:
            while data:
                data = data[file.write(data) :]
        self._header, self._ends_mid_line = [], False


def _rounded(entry: Row) -> Row:
    """Round the times to microseconds, which halves the record. The trainer's metrics keep every digit."""
    times = {
        key: {name: round(seconds, 6) for name, seconds in entry[key].items()}
        for key in ("phases", "wait", "timers")
        if key in entry
    }
    return entry | times


def find_record(path: str | os.PathLike[str]) -> Path:
    """Return the file itself, or the newest record in a folder or in its `rlpatch-runs`."""
    given = Path(os.path.expanduser(path))
    if not os.path.exists(given):
        raise RecordError(f"{printable(given)} does not exist")
    if not given.is_dir():
        return given
    for folder in (given, given / "rlpatch-runs"):
        if records := [*folder.glob("run-*.jsonl"), *folder.glob("run-*.jsonl.gz")]:
            return max(records, key=lambda file: (file.name.rpartition("-")[0], file.stat().st_mtime_ns))
    advice = "Give the path that the job printed after `recording to`."
    raise RecordError(f"the folder {printable(given.absolute())} holds no run record (run-*.jsonl). {advice}")


def read_record(path: str | os.PathLike[str]) -> Run:
    """Read the record that `find_record` gives. Lines that are cut short or damaged are counted and skipped."""
    file, run = SavedFile(find_record(path)), Run()
    read_into(run, file.text(), file.name)
    return run


def read_into(run: Run, text: Iterable[str], name: str) -> None:
    """Add whole lines to a run: all of a record, or what has been appended since the last call.

    It raises `RecordError`, which mentions `name`, if the text has no header or is of a later format.
    """
    lines = (line.strip("\ufeff\x00\x1a \t\r") for piece in text for line in piece.split("\n"))
    for line in filter(None, lines):
        try:
            entry = json.loads(line)
            version = entry["format"] if entry["kind"] == "run" else FORMAT
            if version <= FORMAT and (run.header or entry["kind"] == "run"):
                run.add(entry)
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
        advice = "If it is a trainer's log, `rlpatch diagnose` reads it." if run.damaged_lines else "It has no header."
        raise RecordError(f"{name} is not an rlpatch run record (run-*.jsonl). {advice}")
