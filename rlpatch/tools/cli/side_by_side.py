"""The demo's two runs, and the table that compares them."""

from pathlib import Path
from statistics import median

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from rlpatch.core.source import InstalledRelease
from rlpatch.telemetry.record import find_record, read_record
from rlpatch.tools.diagnose.readers.any_file import read_steps
from rlpatch.tools.diagnose.verdict import diagnose
from rlpatch.tools.report.gains import show_gains
from rlpatch.tools.report.output import replacing
from rlpatch.tools.report.page import render
from rlpatch.tools.report.status import status_of
from rlpatch.tools.report.terminal import console, plain, show_status, table
from tests.harness.job import DemoJob, under_rlpatch
from tests.harness.layout import Layout

WIDTH = 512  # enough for the model's work to outweigh the trainer's
EXPORTS_PER_SYNC = {"verl": 40, "skyrl": 1}
ROUNDING = 1e-4  # verl orders a batch by which rollout finished first, so sums differ in their last digits


def compare(release: InstalledRelease, folder: Path, steps: int) -> int:
    out, trainer = console(), release.upstream.distribution
    exports = EXPORTS_PER_SYNC[trainer]
    out.print(f"GRPO on {release}: a small model on two ranks, on the CPU. This takes a few minutes.")
    if exports > 1:
        out.print(f"Each step repeats its weight sync {exports} times, to show the creep of {exports * steps} steps.")
    layout, launcher = Layout(dp=2, learning_rate=1e-4), under_rlpatch(folder, "--set=verify=1")
    stock = DemoJob(trainer, folder / "stock", layout, steps, (), exports, width=WIDTH)
    patched = DemoJob(trainer, folder / "patched", layout, steps, launcher, exports, width=WIDTH)
    _run(out, stock)
    _run(out, patched)

    out.print()
    out.print(_steps_table(stock, patched))
    record = find_record(folder)
    status = {"record": str(record), **status_of(read_record(record))}
    show_status(status)
    show_gains(status)
    if steps > 1:  # the first step warms up, and `verify` trains on it several times
        before, after = (median(job.training_seconds()[1:]) for job in (stock, patched))
        out.print(f"Log-probs and the update took {before:.2f} s a step, and {after:.2f} s with rlpatch.")
    gap = max(abs(a - b) / max(abs(a), 1) for a, b in zip(_learning(stock), _learning(patched), strict=True))
    verdict = "The two runs learned the same" if gap < ROUNDING else "THE TWO RUNS DIFFER"
    out.print(f"{verdict}: losses, gradient norms and rewards are at most {gap:.1e} apart, for their size.")
    page = folder / "report.html"
    with replacing(page) as file:
        file.write(render([diagnose(read_steps(stock.log)), diagnose(read_steps(record))], ["stock", "patched"]))
    out.print(plain(f"A report that compares them is in {page}"), soft_wrap=True)
    return int(gap >= ROUNDING)


def _run(out: Console, job: DemoJob) -> None:
    job.folder.mkdir()
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=out) as progress:
        bar = progress.add_task(f"{job.folder.name}: starting Ray", total=job.steps)

        def advance(_: object = None) -> None:
            if done := len(job.metrics()):
                progress.update(bar, description=f"{job.folder.name:7}", completed=done)

        job.run(advance)
        advance()


def _learning(job: DemoJob) -> list[float]:
    return [*job.series("loss"), *job.series("grad_norm"), *job.series("reward")]


def _steps_table(stock: DemoJob, patched: DemoJob) -> Table:
    columns = {}
    for figure in ("leaked hooks", "training s", "loss", "reward"):
        for name, job in (("stock", stock), ("patched", patched)):
            columns[f"{figure}, {name}"] = _column(job, figure)
    rows = ((step + 1, *cells) for step, cells in enumerate(zip(*columns.values(), strict=True)))
    built = table(
        "Stock beside patched (training: the log-prob passes and the update)", ("step", *columns), rows, numbers=True
    )
    for column in built.columns:
        column.max_width = 8
    built.padding = (0, 0)
    return built


def _column(job: DemoJob, figure: str) -> list[str]:
    by_step = list(zip(*job.readings(), strict=True))[-job.steps :]  # `verify`'s trials are read first
    if figure == "leaked hooks":
        return [f"{sum(rank.hooks for rank in ranks):,}" for ranks in by_step]
    if figure == "training s":
        return [f"{seconds:.2f}" for seconds in job.training_seconds()]
    return [f"{round(value, 4) + 0:.4f}" for value in job.series(figure)]
