"""The last step of each rank, from a record that is still growing."""

import time
from pathlib import Path
from statistics import median_low

from rich.console import Group

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.record import read_into
from rlpatch.telemetry.rows import Row, printable
from rlpatch.telemetry.run import Process, Run, Usage
from rlpatch.telemetry.saved import LONGEST_LINE, SavedFile
from rlpatch.tools.diagnose.finding import duration
from rlpatch.tools.report.findings import span
from rlpatch.tools.report.terminal import GIB, plain, table

PHASES = ("forward", "backward", "log_prob", "weight_sync", "gc")
BUSIER = 1.15  # than its role's median, to be shown in red
SETTLING_S = 1.0  # for a step's last rows to arrive


class Follower(Run):
    def __init__(self, path: Path) -> None:
        super().__init__(keep_steps=64)
        self.path = path
        self.heard: dict[str, float] = {}  # when each process last finished something
        self._offset: int | None = 0

    def add(self, row: Row) -> None:
        super().add(row)
        if row["kind"] in ("work", "step"):
            self.heard[str(row["process"])] = row["ended"]

    def catch_up(self) -> None:
        if self._offset is None:
            return
        try:
            with self.path.open("rb") as file:
                if file.read(2) != b'{"':  # packed or saved again, so it grows no more
                    self._offset, saved = None, SavedFile(self.path)
                    read_into(self, saved.text(), saved.name)
                    return
                file.seek(self._offset)
                while lines := file.read(LONGEST_LINE).rpartition(b"\n")[0]:  # the last may be half written
                    self._offset = file.seek(self._offset + len(lines) + 1)
                    read_into(self, [lines.decode(errors="replace")], printable(self.path))
        except OSError as error:
            raise RecordError(f"cannot read {printable(self.path)}: {error.strerror}") from None
        read_into(self, [], printable(self.path))  # refuses a file with no run row


def view(run: Follower, most_rows: int) -> Group:
    now = time.time()
    settled = [step for step in run.steps if step.ended < now - SETTLING_S] or run.steps
    step = settled[-1] if settled else None
    usage = step.usage if step else {name: process.total for name, process in run.processes.items()}
    ranks = {name: process for name, process in run.processes.items() if process.position}
    ranks = ranks or {name: process for name, process in run.processes.items() if process.total.seconds}
    work = {name: usage.get(name, Usage()).work_s for name in ranks}
    shown = sorted(ranks, key=lambda name: (ranks[name].role, ranks[name].rank))
    if len(shown) > most_rows:  # those that have gone quiet, then the busiest
        shown = sorted(shown, key=lambda name: (name in usage, -work[name]))[:most_rows]
    roles = {process.role for process in ranks.values()}
    usual = {role: median_low(work[name] for name in ranks if ranks[name].role == role) for role in roles}
    rows = []
    for name in shown:
        cells = _cells(ranks[name], usage.get(name, Usage()))
        cells["heard"] = f"{span(max(now - run.heard[name], 0))} ago" if name in run.heard else "never"
        style = "red" if work[name] > BUSIER * usual[ranks[name].role] > 0 else ""
        rows.append({key: plain(text, style) for key, text in cells.items()})
    columns = [key for key in (rows[0] if rows else ()) if any(row[key].plain for row in rows)]
    title = f"Step {step.number:,} took {duration(step.seconds)}" if step else "No step has ended yet; totals so far"
    built = table(title, columns, ([row[key] for key in columns] for row in rows), numbers=True)
    built.padding = (0, 0)
    lines = [plain(run.path), built]
    if len(shown) < len(ranks):
        lines.append(plain(f"These are the {len(shown)} busiest of {len(ranks):,} ranks, after any that sent nothing."))
    return Group(*lines)  # type: ignore[arg-type]


def _cells(process: Process, usage: Usage) -> dict[str, str]:
    seconds = {"working": usage.work_s, "waiting": usage.wait_s} | {name: usage.seconds.get(name, 0) for name in PHASES}
    if not process.position:
        seconds |= {"timers": sum(usage.timers.values())}
    sizes = {"host GiB": usage.memory.get("host"), "device GiB": usage.memory.get("device_peak")}
    return {
        "rank": f"{process.role} {process.rank}",
        "host": process.host,
        **{name: f"{value:.3f}" if value else "" for name, value in seconds.items()},
        "tokens": f"{usage.counts['tokens']:,.0f}" if "tokens" in usage.counts else "",
        **{name: f"{size / GIB:.2f}" if size else "" for name, size in sizes.items()},
    }
