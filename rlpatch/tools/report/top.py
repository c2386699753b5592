"""Show the last step of each rank, from a record that is still growing."""

import time
from pathlib import Path
from statistics import median_low

from rich.console import Group, RenderableType
from rich.text import Text

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.hangs import text
from rlpatch.telemetry.record import read_into
from rlpatch.telemetry.rows import Row, printable
from rlpatch.telemetry.run import Process, Run, Step, Usage
from rlpatch.telemetry.saved import LONGEST_LINE, SavedFile
from rlpatch.tools.diagnose.finding import duration, span
from rlpatch.tools.report.terminal import gib_text, narrowed, plain, table

PHASES = ("forward", "backward", "log_prob", "weight_sync", "gc")
LEAST_USEFUL_FIRST = (*reversed(PHASES), "host GiB", "host", "tokens")
BUSIER = 0.15  # a rank that works this much longer than its role's median is shown in red
SETTLING_S = 1.0  # for a step's last entries to arrive
QUIET_S, QUIET_STEPS = 60.0, 3  # a job is called quiet after both


class Follower(Run):
    """A run that reads what has been appended to its record, and keeps only the latest steps."""

    def __init__(self, path: Path) -> None:
        super().__init__(keep_steps=64)
        self.path = path
        self.last_report: dict[str, float] = {}  # when each process last finished something
        self._offset: int | None = 0

    def add(self, entry: Row) -> None:
        """Add an entry, and keep the time at which its process last reported."""
        super().add(entry)
        if entry["kind"] in ("work", "step"):
            self.last_report[str(entry["process"])] = entry["ended"]

    def catch_up(self) -> None:
        """Read the whole lines that are new since the last call."""
        if self._offset is None:
            return
        try:
            with self.path.open("rb") as file:
                if file.read(2) != b'{"':  # compressed or re-encoded, so it no longer grows
                    self._offset, saved = None, SavedFile(self.path)
                    read_into(self, saved.text(), saved.name)
                    return
                file.seek(self._offset)
                while lines := file.read(LONGEST_LINE).rpartition(b"\n")[0]:  # the last may be half written
                    self._offset = file.seek(self._offset + len(lines) + 1)
                    read_into(self, [lines.decode(errors="replace")], printable(self.path))
        except OSError as error:
            raise RecordError(f"cannot read {printable(self.path)}: {error.strerror}") from None
        read_into(self, [], printable(self.path))  # refuses a file with no header


def view(run: Follower, most_ranks: int, width: int) -> Group:
    """Return one screen: any hang, the last step and its busiest rank, advice, and at most `most_ranks` ranks."""
    now = time.time()
    hang = run.hangs[-1] if run.hangs and not run.hangs[-1].is_over else None
    hang_lines = [plain(text.headline(hang), "bold red"), *map(plain, text.details(hang))] if hang else []
    settled = [step for step in run.steps if step.ended < now - SETTLING_S] or run.steps
    step = settled[-1] if settled else None
    usage = step.usage if step else {name: process.total for name, process in run.processes.items()}
    ranks = {name: process for name, process in run.processes.items() if process.position}
    ranks = ranks or {name: process for name, process in run.processes.items() if process.total.seconds}
    work = {name: usage.get(name, Usage()).work_s for name in ranks}
    excess = _excess_work(ranks, work)

    answer = f"Step {step.number:,} took {duration(step.seconds)}." if step else "No step has ended yet."
    if len(ranks) > 1 and excess:
        busiest = max(excess, key=excess.__getitem__)
        answer += f" The busiest rank, {_name(ranks[busiest])}, worked {excess[busiest]:.0%} above its role's median."
    advice = _advice(run, step, now, has_busy_rank=any(above > BUSIER for above in excess.values()))
    parts: list[RenderableType] = [*hang_lines, plain(answer, "bold"), *map(plain, [] if hang else advice)]

    shown = sorted(ranks, key=lambda name: (ranks[name].role, ranks[name].rank))
    if len(shown) > most_ranks:  # those that have gone quiet, then the busiest
        shown = sorted(shown, key=lambda name: (name in usage, -work[name]))[:most_ranks]
    rows = []
    for name in shown:
        cells = _cells(ranks[name], usage.get(name, Usage()))
        last_report = run.last_report.get(name)
        cells["last report"] = "never" if last_report is None else f"{span(max(now - last_report, 0))} ago"
        style = "red" if excess.get(name, 0) > BUSIER else ""
        rows.append({column: plain(cell, style) for column, cell in cells.items()})
    if rows:
        columns = _columns_that_fit(rows, width)
        title = f"Seconds {'in that step' if step else 'so far'} (waiting: blocked on other ranks)"
        parts.append(narrowed(table(title, columns, ([row[key] for key in columns] for row in rows), numbers=True)))
    if len(shown) < len(ranks):
        parts.append(plain(f"These are the {len(shown)} busiest of {len(ranks):,} ranks, after any that sent nothing."))
    return Group(*parts, plain(f"Record: {run.path}"))


def _columns_that_fit(rows: list[dict[str, Text]], width: int) -> list[str]:
    """Return the columns that have a value, less the least useful ones where a rank would not fit on one line."""
    widths = {
        column: 1 + max(*map(len, column.split()), *(len(row[column]) for row in rows))
        for column in rows[0]
        if any(row[column].plain for row in rows)
    }
    for column in LEAST_USEFUL_FIRST:
        if sum(widths.values()) >= width:
            widths.pop(column, None)
    return list(widths)


def _excess_work(ranks: dict[str, Process], work: dict[str, float]) -> dict[str, float]:
    """Return by what fraction each rank worked longer than the median of its role, if that median is above zero."""
    roles = {process.role for process in ranks.values()}
    medians = {role: median_low(work[name] for name in ranks if ranks[name].role == role) for role in roles}
    return {name: work[name] / medians[rank.role] - 1 for name, rank in ranks.items() if medians[rank.role] > 0}


def _advice(run: Follower, step: Step | None, now: float, *, has_busy_rank: bool) -> list[str]:
    """Return what to do if the job has gone quiet, or if one rank holds the others up."""
    advice = []
    quiet_s = now - max(run.last_report.values(), default=now)
    if quiet_s > max(QUIET_S, QUIET_STEPS * step.seconds if step else 0):
        advice.append(f"Nothing has been reported for {span(quiet_s)}. If the job died, run `rlpatch diagnose LOG`.")
    if has_busy_rank:
        advice.append("To learn whether the same rank is always slow, and why, run `rlpatch diagnose` on the record.")
    return advice


def _name(process: Process) -> str:
    return f"{process.role} {process.rank}"


def _cells(process: Process, usage: Usage) -> dict[str, str]:
    seconds = {"working": usage.work_s, "waiting": usage.wait_s} | {name: usage.seconds.get(name, 0) for name in PHASES}
    if not process.position:
        seconds |= {"timers": sum(usage.timers.values())}
    sizes = {"host GiB": usage.memory.get("host"), "device GiB": usage.memory.get("device_peak")}
    return {
        "rank": _name(process),
        "host": process.host,
        **{name: f"{value:.3f}" if value else "" for name, value in seconds.items()},
        "tokens": f"{usage.counts['tokens']:,.0f}" if "tokens" in usage.counts else "",
        **{name: gib_text(size) for name, size in sizes.items()},
    }
