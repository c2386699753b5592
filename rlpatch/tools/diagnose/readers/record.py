"""rlpatch's own record, which alone has every rank."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rlpatch.core.outcome import Outcome
from rlpatch.telemetry import savings
from rlpatch.telemetry.generation.figures import events_by_replica
from rlpatch.telemetry.record import read_into
from rlpatch.telemetry.rows import Row
from rlpatch.telemetry.run import Event, Process, Run, Usage
from rlpatch.telemetry.summary import RATIOS
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.packed_steps import PackedStep
from rlpatch.tools.diagnose.readers.rows import LARGEST, Rows, add_timers
from rlpatch.tools.diagnose.table import Column, Ranks, Steps, across_ranks

MEMORY = ("host", "host_available", "device_allocated", "device_peak", "device_reserved", "device_total")


class PackedRun(Run):
    """A run that packs each step as it is read, so that a record of thousands of ranks fits in memory."""

    def __init__(self) -> None:
        super().__init__()
        self.packed: list[PackedStep] = []
        self.places: dict[str, int] = {}
        self.verified: list[Event] = []
        self.last_generation: dict[str, list[Event]] = {}  # by replica
        self.ledger = savings.Ledger(self.processes)

    def add(self, row: Row) -> None:
        """Add a line of the record, pack the steps that it ends, and keep only `verify`'s events."""
        super().add(row)
        self.verified += (event for event in self.events if event.name == "verify")
        self.events.clear()
        self._fold()

    def _fold(self) -> None:
        for step in self.steps[len(self.packed) :]:
            self.packed.append(PackedStep(step, self.places))
            self.ledger.open(step)
            step.usage, step.metrics, step.phases = {}, {}, {}
            self.settle(self.packed[-savings.OPEN_STEPS - 1 : -savings.OPEN_STEPS])

    def settle(self, steps: Iterable[PackedStep]) -> None:
        """Settle steps that expect no more entries, and keep the last one's generation for the report."""
        for step in steps:
            self.last_generation = events_by_replica(step.generation) or self.last_generation
            step.settle()

    def _credit(self, index: int, process: str, item: Usage | Event) -> None:
        self._fold()
        self.ledger.credit(index, process, item)
        if isinstance(item, Event):
            self.packed[index].add_event(item)
        else:
            self.packed[index].add_usage(process, item)


def read_run(text: Iterable[str], name: str) -> Steps:
    """Return the table of steps of a run record's text. `name` is the file's, for errors."""
    run = PackedRun()
    read_into(run, text, name)
    run.settle(run.packed[-savings.OPEN_STEPS :])
    steps = table_of(run.packed, run.places, run.processes, run.patches())
    steps.unused_lines = run.damaged_lines + run.unknown_rows
    steps.hangs, steps.last_generation = list(run.hangs), run.last_generation
    steps.gains = {"verify": savings.verdict_of(run.verified), "saved": run.ledger.priced()}
    if dropped := sum(process.dropped for process in run.processes.values()):
        steps.notes.append(f"Ranks dropped {dropped:,} reports while the collector was slow.")
    return steps


def table_of(
    history: Sequence[PackedStep],
    places: Mapping[str, int],
    processes: Mapping[str, Process],
    patches: dict[str, Outcome],
) -> Steps:
    """Return the table of these packed steps, with a matrix of steps and ranks for each figure of the ranks."""
    rows = Rows()
    history = [step for step in history if abs(step.number) < LARGEST]
    for step in history:
        rows.add(step.number, dict(step.row))
    steps = rows.table("rlpatch-record")
    steps.patches = patches
    by_number = {step.number: step for step in history}
    kept = [by_number[number] for number in steps.number.tolist()]
    known = {name: processes[name] for name in places if name in processes}
    figures = list(dict.fromkeys(figure for step in kept for figure in step.figures))

    def matrix(figure: str, names: Iterable[str]) -> Column:
        everyone = np.full((len(kept), len(places)), np.nan, dtype=np.float32)
        for row, step in zip(everyone, kept, strict=True):
            values = step.figures.get(figure, ())
            row[: len(values)] = values
        return everyone[:, [places[name] for name in names]]  # type: ignore[return-value]

    # A loop of the user's own has no model that rlpatch knows, and its timers are all the phases there are.
    models = [name for name, process in known.items() if process.position]
    names = models or [name for name, process in known.items() if _has_timers(process)]
    names.sort(key=lambda name: (known[name].role if models else "", known[name].rank))
    prefix = "working/" if models else "timer/"
    if working := {
        figure.removeprefix(prefix): matrix(figure, names) for figure in figures if figure.startswith(prefix)
    }:
        rank_figures = {figure: matrix(figure, names) for figure in figures if "/" not in figure}
        rank_of = {name: known[name].rank for name in names}
        steps.ranks = Ranks(
            [known[name] for name in names], working, rank_figures, [step.fullest for step in kept], rank_of
        )
        timers = {figure: matrix(figure, names) for figure in figures if figure.startswith("timer/")}
        _add_what_ranks_know(steps, steps.ranks, timers)
    for figure in set(figures) & {*MEMORY, "gc"}:
        worst_of = np.fmin if figure in ("host_available", "device_total") else np.fmax
        column = worst_of.reduce(matrix(figure, places), axis=1).astype(float)
        if np.any(column > 0):
            (steps.figures if figure == "gc" else steps.memory)[figure] = column
    steps.timers_cover_step = steps.timers_cover_step and bool(steps.phases)
    steps.fixed_work = "tokens" not in steps.figures and not steps.timers_cover_step
    return steps


def _has_timers(process: Process) -> bool:
    return any(name != "gc" for name in process.total.timers)


def _add_what_ranks_know(steps: Steps, ranks: Ranks, timers: dict[str, Column]) -> None:
    """Fill in phases, token counts and the number of GPUs from the ranks' reports, where the trainer logged none."""
    if not steps.phases:
        means = {name.removeprefix("timer/"): across_ranks(matrix) for name, matrix in (timers | ranks.working).items()}
        means = {name: column for name, column in means.items() if name not in phases.OVERLAPPING}
        add_timers(steps, means | ({"waiting": across_ranks(ranks.figures["wait"])} if "wait" in ranks.figures else {}))
        steps.timers_cover_step = False
    if "tokens" in ranks.figures and "tokens" not in steps.figures:
        replicas = len({process.position.get("dp") for process in ranks.processes})
        steps.figures["tokens"] = across_ranks(ranks.figures["tokens"]) * replicas
    for metric in ("skipped/tokens", "shared/tokens"):  # these join the trainer's log only after the record has a step
        count, terms = RATIOS[metric]
        if {count, *terms} <= ranks.figures.keys():
            whole = sum(np.nansum(ranks.figures[term], axis=1, dtype=float) for term in terms)
            steps.figures[count] = np.nansum(ranks.figures[count], axis=1, dtype=float) / np.maximum(whole, 1)
    if "device_allocated" in ranks.figures and np.any(ranks.figures["device_allocated"] > 0):
        steps.gpus = steps.gpus or len({(process.host, process.rank) for process in ranks.processes})
