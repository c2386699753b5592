"""Run a command stock, then patched, and gather what their processes reported."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from rlpatch.settings import PREFIX
from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.launch import guard, host
from rlpatch.tools.rehearsal.launch.plan import Plan
from rlpatch.tools.rehearsal.launch.reading import Command

STALL_TIMEOUT_S = 180  # without a journal entry from any process
LEAST_FREE_BYTES = 1 << 30
MOST_LINKS = 5000
Progress = Callable[["Attempt"], object]


@dataclass
class Attempt:
    """One run of the launch, stock or patched, and how it ended."""

    plan: Plan
    error: str | None = None
    seconds: float = 0.0

    @property
    def log(self) -> Path:
        """Return the file that holds the job's output."""
        return self.plan.own / "job.log"

    def reported(self, *kinds: str) -> list[dict[str, Any]]:
        """Return the entries of these kinds in the run's journal, in order."""
        return journal.read(self.plan.own / "journal.jsonl", *kinds)

    @property
    def peak_bytes(self) -> int | None:
        """Return the most that any process had on its device, outside `verify`'s trials."""
        return max((entry["peak"] for entry in self.reported("gradients", "peak")), default=None)


def run_both(server: host.Host, command: Command, plan: Plan, progress: Progress) -> list[Attempt]:
    """Run the command stock and then patched, and return both runs. If the stock run fails, return only that."""
    with both_runs(server, command, plan, progress) as attempts:
        return attempts


@contextlib.contextmanager
def both_runs(server: host.Host, command: Command, plan: Plan, progress: Progress) -> Iterator[list[Attempt]]:
    """Do as `run_both`, and keep the runs' checkpoints and gradients until the block ends."""
    try:
        stock = run(server, command, plan, progress)
        patched = replace(plan, patched=True)
        if plan.headroom and (peak := stock.peak_bytes):
            patched = replace(patched, device_bytes=int(plan.headroom * peak))
        yield [stock] if stock.error else [stock, run(server, command, patched, progress)]
    finally:
        remove_bulk(plan)


def remove_bulk(plan: Plan) -> None:
    """Delete the saved gradients, batches, checkpoints and scratch folders. Logs, journals and the record stay."""
    for bulky in Path(plan.folder).glob("*/*"):
        if bulky.name.startswith(("gradients-", "weights-", "batch-", "samples-")):
            bulky.unlink()
        elif bulky.name in ("checkpoints", "exports", "work", "tmp", "home"):
            shutil.rmtree(bulky, ignore_errors=True)


def run(server: host.Host, command: Command, plan: Plan, progress: Progress) -> Attempt:
    """Run the command once, as the plan says, and call `progress` whenever its journal grows."""
    work, began = plan.own / "work", time.monotonic()
    for folder in (work, plan.shared, plan.own / "ray"):
        folder.mkdir(parents=True, exist_ok=True)
    _mirror(command.root, work, Path(plan.folder))
    with host.short_name(plan.own) as short_path:  # a socket's path may have only 107 bytes
        attempt = Attempt(replace(plan, python=server.python, ray_folder=f"{short_path}/ray"))
        variables = _variables(server, command, attempt.plan, work) | {"TMPDIR": f"{short_path}/tmp"}
        with attempt.log.open("wb") as log:
            pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            driver = subprocess.Popen(
                [server.python, "-m", "rlpatch.tools.rehearsal.launch.driver"], env=variables, cwd=work, **pipes
            )
        with server.ending_its_forks() as note_forks:
            try:
                attempt.error = _wait(driver, attempt, lambda run: (note_forks(), progress(run)))
            finally:
                driver.kill()
                driver.wait()
    attempt.seconds = time.monotonic() - began
    return attempt


def _variables(server: host.Host, command: Command, plan: Plan, work: Path) -> dict[str, str]:
    flags = {name: value for name, value in {**os.environ, **command.variables}.items() if name.startswith(PREFIX)}
    variables = host.environment(plan.own, command.variables) | flags | plan.as_variables()
    return variables | {
        PREFIX: "on" if plan.patched else "off",
        f"{PREFIX}_DIR": plan.record_folder or str(plan.own),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(work), variables["PYTHONPATH"]))),
        journal.FILE_VARIABLE: str(plan.own / "journal.jsonl"),
        guard.FOLDERS_VARIABLE: f"{plan.folder}\n{server.folder}",
        memory.SIZE_VARIABLE: str(plan.device_bytes),
        memory.UNCOUNTED_VARIABLE: "" if plan.counts_memory else "1",
    }


def _mirror(root: Path, work: Path, rehearsal_folder: Path) -> None:
    """Rebuild `root` under `work`, as real folders that hold links to the user's files.

    The job can then read relative paths, and the files that it creates land in the rehearsal's folder.
    """
    folders, links = deque([Path()]), 0
    while folders:
        folder = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(root / folder) as entries:
            for entry in list(entries):
                links, inner = links + 1, folder / entry.name
                if (
                    links < MOST_LINKS
                    and _is_small_folder(entry)
                    and Path(entry) not in (rehearsal_folder, rehearsal_folder.parent)
                ):
                    (work / inner).mkdir()
                    folders.append(inner)
                else:
                    (work / inner).symlink_to(entry.path)


def _is_small_folder(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or not entry.is_dir(follow_symlinks=False) or not os.access(entry, os.R_OK):
        return False
    with os.scandir(entry) as inside:
        return not any(itertools.islice(inside, 200, None))


def _wait(driver: subprocess.Popen[bytes], attempt: Attempt, progress: Progress) -> str | None:
    """Wait for the run to end, and return its error, if any. Give up if it stalls or the machine runs out of memory."""
    last_entry_time, size, file = time.monotonic(), 0, attempt.plan.own / "journal.jsonl"
    while driver.poll() is None:
        if file.exists() and file.stat().st_size > size:
            last_entry_time, size = time.monotonic(), file.stat().st_size
            progress(attempt)
            if errors := attempt.reported("error"):
                return str(errors[0]["text"])
        if psutil.virtual_memory().available < LEAST_FREE_BYTES:
            return "This machine ran out of memory, so the rehearsal was stopped."
        if time.monotonic() > last_entry_time + STALL_TIMEOUT_S:
            return f"It made no progress for {STALL_TIMEOUT_S} s. {_stalled_by(attempt)}".strip()
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(0.3)
    progress(attempt)
    if errors := attempt.reported("error"):
        return str(errors[0]["text"])
    if driver.returncode:
        return _last_error(attempt) or f"It ended with status {driver.returncode}."
    if not (attempt.reported("gradients") or attempt.plan.only_shrink):
        return f"It ended without an optimizer step. {_last_error(attempt) or ''}".strip()
    return None


def _stalled_by(attempt: Attempt) -> str:
    raised = attempt.reported("raised")
    return f"A worker had raised {raised[-1]['text']}" if raised else _last_error(attempt) or ""


def _last_error(attempt: Attempt) -> str | None:
    errors = re.findall(r"\b\w+(?:Error|Exception): .*", attempt.log.read_text(errors="replace"))
    return errors[-1] if errors else None
