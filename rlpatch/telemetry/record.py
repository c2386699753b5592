"""The run record on disk: JSON lines, only ever appended to."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.rows import FORMAT, Destination, Row
from rlpatch.telemetry.run import Run

LONGEST_LINE = 1 << 24
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class RecordWriter:
    """One unbuffered write per batch, so a killed job loses nothing that it had reported."""

    def __init__(self, destination: Destination) -> None:
        self.path = destination.path
        self._header: list[Row] = [destination.header()]
        self._torn = False

    def append(self, rows: Iterable[Row]) -> None:
        lines = "".join(json.dumps(_rounded(row), separators=(",", ":")) + "\n" for row in (*self._header, *rows))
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
    given = Path(path).expanduser()
    if not given.exists():
        raise RecordError(f"{given} does not exist")
    if not given.is_dir():
        return given
    for folder in (given, given / "rlpatch-runs"):
        if records := [*folder.glob("run-*.jsonl"), *folder.glob("run-*.jsonl.gz")]:
            return max(records, key=lambda file: (file.name.rpartition("-")[0], file.stat().st_mtime_ns))
    raise RecordError(f"{given} holds no run record (run-*.jsonl)")


def read_record(path: str | os.PathLike[str]) -> Run:
    """Lines that are cut short or damaged are counted and skipped."""
    file, run = find_record(path), Run()
    for line in filter(None, (line.strip("\ufeff\x00\x1a \t\r\n") for line in _lines(file))):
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
            raise RecordError(f"{file} has format {version}, and this rlpatch reads up to {FORMAT}: upgrade rlpatch")
        break
    if not run.header:
        raise RecordError(f"{file} is not an rlpatch run record: it does not start with a run row")
    return run


def _lines(file: Path) -> Iterator[str]:
    try:
        with file.open("rb") as raw:
            stream: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            text = io.TextIOWrapper(stream, _encoding(stream.peek(4)), errors="replace")  # type: ignore[union-attr]
            yield from iter(lambda: text.readline(LONGEST_LINE), "")
    except (EOFError, zlib.error):  # an archive that was cut short
        yield "(cut short)"
    except OSError as error:
        raise RecordError(f"cannot read {file}: {error.strerror or error}") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {b"{\x00": "utf-16-le", b"\x00{": "utf-16-be"}.get(start[:2], "utf-8")
