"""Build the terminal's tables: those of any command, and the patches and ranks of `rlpatch status`."""

import sys
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlpatch.core.outcome import label_of
from rlpatch.telemetry.rows import printable
from rlpatch.telemetry.summary import GIB

PHASE_ORDER = (
    *("forward", "backward", "grad_sync", "grad_norm", "optimizer", "pipeline", "train_other"),
    *("log_prob", "weight_sync", "offload", "checkpoint", "cleanup", "gc"),
)
RANKS_SIDE_BY_SIDE = 4
COLOURS = {"applied": "green", "ready": "green", "unsupported": "yellow", "failed": "red"}
WAITING_LEGEND = "Waiting is time blocked on other ranks, and working is the rest. The slowest rank waits least."
Rank = dict[str, Any]


def console() -> Console:
    """Return a console that interprets no markup. Into a pipe it writes 160 columns."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)


def plain(value: object, style: str = "") -> Text:
    """Return the value as text that is neither markup nor escape codes, since names come from users' code."""
    return Text(printable(value), style=style)


def table(title: str, columns: Sequence[object], rows: Iterable[Sequence[object]], numbers: bool = False) -> Table:
    """Return a table of plain cells. With `numbers`, all columns but the first are aligned to the right."""
    built = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for index, column in enumerate(columns):
        heading = column if isinstance(column, Text) else plain(column)
        built.add_column(heading, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        built.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return built


def narrowed(wide: Table) -> Table:
    """Take the padding out of a table with many columns, and put each word of a heading on its own line."""
    wide.padding = (0, 0)
    for column in wide.columns:
        column.header = Text(str(column.header).replace(" ", "\n").replace("-", "-\n"))
    return wide


def show_status(status: dict[str, Any]) -> None:
    """Print the tables of patches and ranks, and then the record's path and anything that is missing from it."""
    out = console()
    if status["patches"]:
        out.print(patch_table(status["patches"]))
    for rank_table in _rank_tables(status):
        out.print(rank_table)
    if any("dp" in rank for rank in status["ranks"]):
        out.print(WAITING_LEGEND, soft_wrap=True)
    out.print(plain(f"Record: {status['record']}"), soft_wrap=True)
    gaps = {
        "damaged_lines": "Lines that are left out because they are damaged or cut short",
        "unknown_rows": "Lines that are left out because this rlpatch does not know their kind",
        "dropped_rows": "Reports that ranks dropped while the collector was slow",
    }
    for key, meaning in gaps.items():
        if status[key]:
            out.print(f"{meaning}: {status[key]:,}")


def is_idle(outcome: dict[str, Any]) -> bool:
    """Return whether a patch is installed but the trainer has never called what it wraps."""
    return outcome["state"] == "applied" and not outcome["calls"]


def patch_label(outcome: dict[str, Any]) -> Text:
    """Return a patch's state in words and colour, from its `Outcome.as_dict`."""
    if is_idle(outcome):
        return plain("applied, never called", "yellow")
    return state_text(outcome["state"], outcome.get("cause"))


def patch_table(patches: dict[str, dict[str, Any]]) -> Table:
    """Return a table with each patch's state, calls and reason."""
    rows = ((name, patch_label(outcome), outcome["calls"], outcome["reason"]) for name, outcome in patches.items())
    return table("Patches (calls: how often their wrappers ran)", ("patch", "state", "calls", "reason"), rows)


def state_text(state: str, cause: str | None = None) -> Text:
    """Return a state and its cause in words, coloured by how good the state is."""
    return plain(label_of(state, cause), COLOURS.get(state, ""))


def gib_text(size: float | None) -> str:
    """Format bytes as a number of GiB. No reading gives an empty cell."""
    if not size:
        return ""
    return f"{size / GIB:.2f}" if size >= GIB / 100 else "<0.01"


def _rank_tables(status: dict[str, Any]) -> list[Table]:
    """Return the tables of times: per step once a step has ended, and until then in total."""
    ranks = [rank | rank["per_step"] if status["steps"] else rank for rank in status["ranks"]]
    unit = "seconds per step" if status["steps"] else "seconds so far"
    with_model = [rank for rank in ranks if "dp" in rank]
    tables = []
    if len(with_model) > RANKS_SIDE_BY_SIDE:
        for role in dict.fromkeys(rank["role"] for rank in with_model):
            of_role = [rank for rank in with_model if rank["role"] == role]
            tables.append(_spread_of_phases(f"Phases of {role}, {unit}", of_role))
        tables.append(_rank_per_line(f"Ranks, {unit}", with_model))
    elif with_model:
        tables.append(_rank_per_column(f"Ranks, {unit}", with_model))
    if others := [rank for rank in ranks if "dp" not in rank and rank["phases"]]:
        rows = ((_name(rank), rank["host"], _listed(rank["phases"])) for rank in others)
        tables.append(table(f"Other processes, {unit}", ("process", "host", "phases"), rows))
    return tables


def _phases_of(ranks: list[Rank]) -> list[str]:
    """Return the phases that any of the ranks has: ours in the order of a step, and then the user's timers."""
    seen = {phase for rank in ranks for phase in rank["phases"]}
    return [*(phase for phase in PHASE_ORDER if phase in seen), *sorted(seen.difference(PHASE_ORDER))]


def _grid(ranks: list[Rank], phases: list[str]) -> tuple[list[str], list[list[str]]]:
    """Return the figures that any rank has, and each rank's cells for them."""
    cells = [_cells(rank, phases) for rank in ranks]
    figures = [figure for figure in cells[0] if any(of_rank[figure] for of_rank in cells)]
    return figures, [[of_rank[figure] for figure in figures] for of_rank in cells]


def _rank_per_column(title: str, ranks: list[Rank]) -> Table:
    figures, cells = _grid(ranks, _phases_of(ranks))
    return table(title, ["", *map(_name, ranks)], zip(figures, *cells, strict=True), numbers=True)


def _rank_per_line(title: str, ranks: list[Rank]) -> Table:
    """Return a table without the phases, which would make its lines too long for a terminal."""
    figures, cells = _grid(ranks, phases=[])
    lines = ([_name(rank), *of_rank] for rank, of_rank in zip(ranks, cells, strict=True))
    return narrowed(table(title, ["", *figures], lines, numbers=True))


def _spread_of_phases(title: str, ranks: list[Rank]) -> Table:
    """Return a table with each phase's mean, shortest and longest time over the ranks, and who took longest."""
    rows = []
    for phase in _phases_of(ranks):
        seconds = [rank["phases"].get(phase, 0) for rank in ranks]
        slowest = ranks[seconds.index(max(seconds))]["rank"]
        rows.append((phase, *(f"{value:.3f}" for value in (fmean(seconds), min(seconds), max(seconds))), slowest))
    return table(title, ("phase", "mean", "shortest", "longest", "longest on rank"), rows, numbers=True)


def _cells(rank: Rank, phases: list[str]) -> dict[str, str]:
    cells = {"host": rank["host"], "dp/tp/pp": "/".join(str(rank.get(axis, 0)) for axis in ("dp", "tp", "pp"))}
    cells |= {phase: f"{rank['phases'].get(phase, 0):.3f}" for phase in phases}
    cells |= {"working": f"{rank['work_s']:.3f}", "waiting": f"{rank['wait_s']:.3f}"}
    cells |= {"tokens": f"{rank.get('tokens', 0):,.0f}", "micro-batches": f"{rank.get('micro_batches', 0):.1f}"}
    sizes = {"host GiB": rank["memory"].get("host"), "device peak GiB": rank["memory"].get("device_peak")}
    return cells | {label: gib_text(size) for label, size in sizes.items()}


def _name(rank: Rank) -> str:
    return f"{rank['role']} {rank['pid'] if rank['role'] == 'process' else rank['rank']}"


def _listed(phases: dict[str, float]) -> str:
    return ", ".join(f"{name} {seconds:.3f}" for name, seconds in sorted(phases.items(), key=lambda item: -item[1]))
