"""CSV from W&B's charts or its API, also after a spreadsheet has saved it again."""

import csv
import itertools
import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rlpatch.core.errors import RecordError
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.readers.names import FIXED_STEP, LEARNING, SECONDS, STEP_AGAIN, column_of
from rlpatch.tools.diagnose.readers.rows import LARGEST, Rows
from rlpatch.tools.diagnose.table import Steps

STEP_COLUMNS = ("training/global_step", "trainer/global_step", "global_step", "step", "_step", "iteration")
MOST_TITLE_LINES = 30
SAMPLE_ROWS = 200
DELIMITERS = "\t;,|"  # in order of preference: beside the first two, a comma is a decimal mark
SNIFFED_ROWS, SNIFFED_CHARACTERS = 3, 1000
_GROUPING = re.compile(r"[\s'\u2019\ufffd]|^=|\"")  # spaces or apostrophes between thousands, and ="1" for text
_GROUPED = {mark: re.compile(rf"-?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
_TWINS = ("__min", "__max")  # a chart's export repeats each column under these endings
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}


@dataclass(frozen=True)
class Header:
    """A CSV file's header: its line, its delimiter, the index of its step column, and each run's columns."""

    line: int
    delimiter: str
    step: int | None
    runs: dict[str, dict[int, tuple[str, float]]]  # each run's columns, by their place


def find_header(start: str) -> Header | None:
    """Return the first line that names a step's time or one of its timers, or None if this is no such CSV file."""
    lines = start.split("\n", MOST_TITLE_LINES + SNIFFED_ROWS)[: MOST_TITLE_LINES + SNIFFED_ROWS]
    for index, line in enumerate(lines[:MOST_TITLE_LINES]):
        # The sniffer gives up on ragged rows, so then it sees only the header.
        delimiter = _sniff(lines[index : index + 1 + SNIFFED_ROWS]) or _sniff([line]) or ","
        header = _header(index, line, delimiter)
        if header and (header.step is not None or "step:" not in start):  # a log may be cut after ` - timing_s/gen`
            return header
    return None


def _sniff(lines: list[str]) -> str | None:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    try:
        return sniffer.sniff("\n".join(line[:SNIFFED_CHARACTERS] for line in lines), DELIMITERS).delimiter
    except csv.Error:
        return None


def _header(index: int, line: str, delimiter: str) -> Header | None:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return None
    names = [" ".join(name.split()) for name in cells]
    runs: dict[str, dict[int, tuple[str, float]]] = {}
    for place, name in enumerate(names):
        run, _, metric = name.rpartition(" - ")
        if set(metric) & set(",;|:=") or metric.lower().endswith(_TWINS):
            continue
        if column := column_of(metric) or column_of(metric.lower()):
            runs.setdefault(run, {})[place] = column
    lowered = [name.lower() for name in names]
    step = next((lowered.index(name) for name in STEP_COLUMNS if name in lowered), None)
    timed = {run: columns for run, columns in runs.items() if any(_is_time(name) for name, _ in columns.values())}
    return Header(index, delimiter, step, timed) if timed else None


def _is_time(column: str) -> bool:
    return column in (SECONDS, STEP_AGAIN, FIXED_STEP) or column.startswith("phase/")


def read_spreadsheet(header: Header, text: Iterable[str], name: str, run: str | None) -> Steps:
    """Return the steps of the run named `run`, or of the longest run in the file."""
    if run is not None and run not in header.runs:
        raise RecordError(f"{name} has no run named {run!r}, only {', '.join(map(repr, header.runs))}")
    lines = (line + "\n" for piece in text for line in piece[:-1].split("\n"))
    records = _records(itertools.islice(lines, header.line + 1, None), header.delimiter, name)
    sample = list(itertools.islice(records, SAMPLE_ROWS))
    places = {place for columns in header.runs.values() for place in columns}
    numbers = [cell for cells in sample for place, cell in enumerate(cells) if place in places]
    runs = _gather(itertools.chain(sample, records), header, _decimal_mark(numbers, header), run)
    chosen = max(runs, key=lambda run_name: len(runs[run_name]))
    steps = runs[chosen].table("wandb-csv", in_order=False)
    steps.timers_cover_step = all(steps.first_of(kind) for kind in (phases.ROLLOUT, phases.FORWARD, phases.TRAINING))
    if len(runs) > 1:
        others = ", ".join(repr(run_name) for run_name in runs if run_name != chosen)
        steps.notes.append(f"This is the longest run in the file, {chosen!r}. Choose {others} with --run.")
    if header.step is None and np.any(steps.number):
        steps.notes.append("The file has no step column, so its rows are taken as steps.")
    return steps


def _gather(records: Iterable[list[str]], header: Header, decimal: str, only: str | None) -> dict[str, Rows]:
    """Collect each run's rows. A line costs only as much as it has cells, however many runs the header names."""
    runs = {run: Rows() for run in header.runs if only in (None, run)}
    by_last_place = sorted((max(header.runs[run]), run) for run in runs)
    lines, understood = 0, dict.fromkeys(runs, 0)
    for lines, cells in enumerate(records, 1):
        try:
            number = lines - 1 if header.step is None else _number(cells[header.step], decimal)
        except (ValueError, IndexError):
            continue
        for _, run in by_last_place[: bisect_left(by_last_place, (len(cells), ""))]:
            try:
                values = ((column, _value(cells[at], column[0], decimal)) for at, column in header.runs[run].items())
                row = {column: value * factor for (column, factor), value in values if value is not None}
            except ValueError:
                continue
            if row:
                if number is None or not abs(number) < LARGEST:
                    continue
                runs[run].add(int(number), row)
            understood[run] += 1
    for run, rows in runs.items():
        rows.unused_lines = lines - understood[run]
    return runs


def _records(lines: Iterable[str], delimiter: str, name: str) -> Iterator[list[str]]:
    try:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        yield from (cells for cells in reader if "".join(cells).strip("\x1a \t"))
    except csv.Error as error:
        raise RecordError(f"{name} is not valid CSV: {error}") from None


def _decimal_mark(cells: list[str], header: Header) -> str:
    """Return the decimal mark of these cells.

    1,234 could be read either way, but 1,2345 and 1.234,5 cannot. Without such a cell, semicolons imply decimal commas.
    """
    numbers = [_GROUPING.sub("", cell) for cell in cells]
    for number in numbers:
        mark = max(",.", key=number.rfind)
        if mark in number and number[-1].isdigit() and not _GROUPED[mark].fullmatch(number):
            return mark
    marks = {mark for mark in ",." for number in numbers if number.count(mark) == 1}
    if len(marks) == 1:
        return marks.pop()
    return "," if header.delimiter == ";" else "."


def _value(cell: str, column: str, decimal: str) -> float | None:
    """Parse a cell. W&B leaves a missing loss empty, so a NaN in a learning column is what was logged."""
    return math.nan if column.startswith(LEARNING) and cell.strip() == "NaN" else _number(cell, decimal)


def _number(cell: str, decimal: str) -> float | None:
    """Parse a number with any thousands separators. Return None for a missing value, and raise on other text."""
    text = _GROUPING.sub("", unicodedata.normalize("NFKC", cell))
    if text.lower() in _MISSING:
        return None
    grouping = "," if decimal == "." else "."
    whole, _, fraction = text.partition(decimal)
    if grouping in whole and not _GROUPED[grouping].fullmatch(whole):
        raise ValueError(cell)
    return float(whole.replace(grouping, "") + ("." + fraction if fraction else ""))
