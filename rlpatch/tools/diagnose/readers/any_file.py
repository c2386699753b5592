"""Tell what a file is by its content, and read it."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.record import find_record
from rlpatch.telemetry.rows import printable
from rlpatch.telemetry.saved import STANDARD_INPUT, SavedFile, encoding_of
from rlpatch.tools.diagnose.readers.deepspeed import DeepSpeedThroughput, DeepSpeedTimers
from rlpatch.tools.diagnose.readers.errors import ErrorLines
from rlpatch.tools.diagnose.readers.hang_lines import HangLines
from rlpatch.tools.diagnose.readers.jsonl import JsonLines
from rlpatch.tools.diagnose.readers.megatron import Megatron
from rlpatch.tools.diagnose.readers.nemo import Nemo
from rlpatch.tools.diagnose.readers.printed_settings import PrintedSettings
from rlpatch.tools.diagnose.readers.record import read_run
from rlpatch.tools.diagnose.readers.resumes import Resumes
from rlpatch.tools.diagnose.readers.skyrl import SkyrlConsole, SkyrlTimers
from rlpatch.tools.diagnose.readers.spreadsheet import find_header, read_spreadsheet
from rlpatch.tools.diagnose.readers.tensorboard import is_event_file, read_events
from rlpatch.tools.diagnose.readers.text import LogReader
from rlpatch.tools.diagnose.readers.verl import VerlConsole
from rlpatch.tools.diagnose.table import Steps

FORMATS = (
    "rlpatch run records, verl's console and JSONL, SkyRL, Megatron-LM, DeepSpeed and NeMo logs, W&B CSV, "
    "and TensorBoard events"
)
# A log may hold several forms. Those that say more come first.
LOG_READERS = (VerlConsole, SkyrlConsole, SkyrlTimers, Nemo, Megatron, DeepSpeedTimers, DeepSpeedThroughput, JsonLines)
SURE_AFTER = 50  # steps; after so many, the readers that have found none are dropped
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RECORD = re.compile(r'^\W*\{.*"kind": ?"run"', re.MULTILINE)
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x19\x1c-\x1f]")
_LEAK_WARNING = "an autograd kernel was not registered"
_LESS_WORK = ("rlpatch:   skip: ", "rlpatch:   prefix: ")  # from the lines that a patched job starts with


def read_steps(path: str | os.PathLike[str], run: str | None = None) -> Steps:
    """Read a file, standard input (`-`), or a folder of run records or event files, whatever its format.

    `run` chooses among the runs of a CSV file. Raise `RecordError` if the input has neither steps nor a crash.
    """
    first, *others = _files(path)
    file = SavedFile(first)
    if is_event_file(file.start):
        steps = read_events(itertools.chain([file], map(SavedFile, others)))
    else:
        steps = _read_text(file, run)
    if run is not None and steps.format != "wandb-csv":
        raise RecordError(f"--run chooses among the runs of a CSV file, and {file.name} is not one")
    if not (len(steps) or steps.crash or steps.hangs) and steps.format != "rlpatch-record":
        raise _refusal(file, "has no training steps (a log needs one, and a CSV a column such as timing_s/step)")
    if others:
        steps.source = str(first.parent)
    else:
        steps.source = file.name if first == STANDARD_INPUT else str(first)
    if file.cut_short:
        steps.notes.append("The archive is cut short or damaged. This is what came before that.")
    return steps


def _files(path: str | os.PathLike[str]) -> list[Path]:
    """Return the file itself, a folder's newest run record, or else the folder's event files, oldest first."""
    given = Path(os.path.expanduser(path))
    try:
        return [given if given == STANDARD_INPUT else find_record(given)]
    except OSError as error:
        raise RecordError(f"cannot read {printable(given)}: {error.strerror}") from None
    except RecordError:
        if not given.is_dir():
            raise
    events = [file for depth in range(4) for file in given.glob("*/" * depth + "*tfevents*") if file.is_file()]
    folders = sorted({str(file.parent) for file in events})
    if len(folders) > 1:
        raise RecordError(printable(f"{given} holds several TensorBoard runs: name one, such as {folders[0]}"))
    if not events:
        raise RecordError(
            printable(f"{given} holds no run record (run-*.jsonl) or TensorBoard events: name a log file")
        )
    return sorted(events)  # their names hold the time


def _read_text(file: SavedFile, run: str | None) -> Steps:
    sample = file.start[:4096].decode(encoding_of(file.start), "replace")
    if len(_CONTROL.findall(sample)) > len(sample) / 50 or file.start.startswith(b"PK\x03\x04"):
        raise _refusal(file, "is binary (save a spreadsheet as CSV, and unpack a zip or zstd file)")
    text = file.text()
    start = next(text, "")
    whole = itertools.chain([start], text)
    if not file.start.strip():
        raise _refusal(file, "is empty")
    if _RECORD.search(start[:4096]):
        return read_run(whole, file.name)
    if header := find_header(start):
        return read_spreadsheet(header, whole, file.name, run)
    return _read_log(_plain(whole))


def _plain(text: Iterable[str]) -> Iterator[str]:
    """Remove colour codes, and the no-break spaces of a log that was copied from a web page."""
    return (_COLOUR.sub("", piece).replace("\xa0", " ") for piece in text)


def _read_log(text: Iterable[str]) -> Steps:
    """Feed a console log to every reader, and return the table of the most informative one that found steps."""
    readers: list[LogReader] = [kind() for kind in LOG_READERS]
    errors, settings, resumes, hangs = ErrorLines(), PrintedSettings(), Resumes(), HangLines()
    warned = may_skip = False
    for piece in text:
        warned = warned or _LEAK_WARNING in piece
        may_skip = may_skip or any(announcement in piece for announcement in _LESS_WORK)
        errors.feed(piece)
        settings.feed(piece)
        hangs.feed(piece)
        for part, resume in resumes.split(piece):
            for reader in readers:
                reader.feed(part)
                if resume:
                    reader.rows.resume(resume.step, wanted_newest=resume.wanted_newest)
        if any(len(reader.rows) >= SURE_AFTER for reader in readers):
            readers = [reader for reader in readers if len(reader.rows)]
    tables = [reader.table() for reader in readers]
    # A stray line of an earlier form must not hide a whole run in a later one.
    most = max(table.timed for table in tables)
    enough = [table for table in tables if table.timed >= min(most / 2, SURE_AFTER / 5) and len(table)]
    steps = (enough or tables)[0]
    steps.leak_warning, steps.may_skip, steps.settings = warned, may_skip, settings.values
    steps.crash, steps.last_error = errors.crash(), errors.last_unexplained()
    steps.interruptions, steps.hangs = errors.interruptions, list(hangs.hangs)
    steps.format = steps.format if len(steps) else "log"
    return steps


def _refusal(file: SavedFile, problem: str) -> RecordError:
    return RecordError(f"{file.name} {problem}. The formats understood are {FORMATS}.")
