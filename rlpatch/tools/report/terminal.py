"""Tables for the terminal."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlpatch.core.outcome import label_of
from rlpatch.telemetry.rows import printable

PHASE_ORDER = (
    *("forward", "backward", "grad_sync", "grad_norm", "optimizer", "pipeline", "train_other"),
    *("log_prob", "weight_sync", "offload", "checkpoint", "cleanup", "gc"),
)
RANKS_SIDE_BY_SIDE = 4
COLOURS = {"applied": "green", "ready": "green", "unsupported": "yellow", "failed": "red"}
GIB = 1 << 30
Rank = dict[str, Any]


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)


def plain(value: object, style: str = "") -> Text:
    """Names come from users' code, so they are never markup or escape codes."""
    return Text(printable(value), style=style)


def table(title: str, columns: Sequence[object], rows: Iterable[Sequence[object]], numbers: bool = False) -> Table:
    built = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for index, column in enumerate(columns):
        heading = column if isinstance(column, Text) else plain(column)
        built.add_column(heading, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        built.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return built


def show_status(status: dict[str, Any]) -> None:
    out = console()
    out.print(plain(f"{status['record']}: {status['steps']} steps"), end="\n\n", soft_wrap=True)
    out.print(patch_table(status["patches"]))
    for each in rank_tables(status):
        out.print(each)
    if status["damaged_lines"]:
        out.print(f"Skipped {status['damaged_lines']} damaged lines.")
    if status["unknown_rows"]:
        out.print(f"Skipped {status['unknown_rows']} rows of kinds that this rlpatch does not know.")
    if status["dropped_rows"]:
        out.print(f"Ranks dropped {status['dropped_rows']} reports while the collector was slow.")


def patch_table(patches: dict[str, dict[str, Any]]) -> Table:
    rows = []
    for name, outcome in patches.items():
        idle = outcome["state"] == "applied" and not outcome["calls"]
        state = plain("applied, never called", "yellow") if idle else state_text(outcome["state"], outcome.get("cause"))
        rows.append((name, state, outcome["calls"], outcome["reason"]))
    return table("Patches", ("patch", "state", "calls", "reason"), rows)


def state_text(state: str, cause: str | None = None) -> Text:
    return plain(label_of(state, cause), COLOURS.get(state, ""))


def rank_tables(status: dict[str, Any]) -> list[Table]:
    ranks = [rank | rank["per_step"] if status["steps"] else rank for rank in status["ranks"]]
    unit = "seconds per step" if status["steps"] else "seconds in all"
    with_model = [rank for rank in ranks if "dp" in rank]
    others = [rank for rank in ranks if "dp" not in rank and rank["phases"]]
    tables = [_phase_table(f"Ranks, {unit}", with_model)] if with_model else []
    if others:
        rows = ((_name(rank), rank["host"], _listed(rank["phases"])) for rank in others)
        tables.append(table(f"Other processes, {unit}", ("process", "host", "phases"), rows))
    return tables


def _phase_table(title: str, ranks: list[Rank]) -> Table:
    seen = {phase for rank in ranks for phase in rank["phases"]}
    phases = [*(phase for phase in PHASE_ORDER if phase in seen), *sorted(seen.difference(PHASE_ORDER))]
    cells = [_cells(rank, phases) for rank in ranks]
    fields = list(dict.fromkeys(field for each in cells for field in each))
    if len(ranks) <= RANKS_SIDE_BY_SIDE:
        rows = ([field, *(each.get(field, "") for each in cells)] for field in fields)
        return table(title, ["", *map(_name, ranks)], rows, numbers=True)
    lines = ([_name(rank), *(each.get(field, "") for field in fields)] for rank, each in zip(ranks, cells, strict=True))
    wide = table(title, ["", *fields], lines, numbers=True)
    wide.padding = (0, 0)
    return wide


def _cells(rank: Rank, phases: list[str]) -> dict[str, str]:
    cells = {"host": rank["host"], "dp/tp/pp": "/".join(str(rank.get(axis, 0)) for axis in ("dp", "tp", "pp"))}
    cells |= {phase: f"{rank['phases'].get(phase, 0):.3f}" for phase in phases}
    cells |= {"working": f"{rank['work_s']:.3f}", "waiting": f"{rank['wait_s']:.3f}"}
    cells |= {"tokens": f"{rank.get('tokens', 0):,.0f}", "micro-batches": f"{rank.get('micro_batches', 0):.1f}"}
    sizes = {"host GiB": rank["memory"].get("host"), "device peak GiB": rank["memory"].get("device_peak")}
    return cells | {label: f"{size / GIB:.2f}" for label, size in sizes.items() if size}


def _name(rank: Rank) -> str:
    return f"{rank['role']} {rank['pid'] if rank['role'] == 'process' else rank['rank']}"


def _listed(phases: dict[str, float]) -> str:
    return ", ".join(f"{name} {seconds:.3f}" for name, seconds in sorted(phases.items(), key=lambda item: -item[1]))
