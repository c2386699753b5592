"""Run a command stock, then patched, and gather what their processes reported."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Callable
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

PATIENCE_S = 180  # without a word from any process
DEVICE_BYTES = 80 << 30
LEAST_FREE_BYTES = 1 << 30
MOST_LINKS = 5000
Progress = Callable[["Attempt"], object]


@dataclass
class Attempt:
    plan: Plan
    error: str | None = None
    seconds: float = 0.0

    @property
    def log(self) -> Path:
        return self.plan.own / "job.log"

    def reported(self, kind: str) -> list[dict[str, Any]]:
        return journal.read(self.plan.own / "journal.jsonl", kind)


def run_both(server: host.Host, command: Command, plan: Plan, progress: Progress) -> list[Attempt]:
    """Only the stock run, if that fails."""
    try:
        stock = run(server, command, plan, progress)
        return [stock] if stock.error else [stock, run(server, command, replace(plan, patched=True), progress)]
    finally:
        remove_bulk(plan)


def remove_bulk(plan: Plan) -> None:
    for bulky in Path(plan.folder).glob("*/*"):
        if bulky.name.startswith(("gradients-", "batch-", "samples-")):
            bulky.unlink()
        elif bulky.name in ("checkpoints", "exports", "work", "tmp", "home"):
            shutil.rmtree(bulky, ignore_errors=True)


def run(server: host.Host, command: Command, plan: Plan, progress: Progress) -> Attempt:
    work, began = plan.own / "work", time.monotonic()
    for folder in (work, plan.shared, plan.own / "ray"):
        folder.mkdir(parents=True, exist_ok=True)
    _mirror(command.root, work, Path(plan.folder))
    with host.short_name(plan.own) as own:  # a socket's path may have only 107 bytes
        done = Attempt(replace(plan, python=server.python, ray_folder=f"{own}/ray"))
        variables = _variables(server, command, done.plan, work) | {"TMPDIR": f"{own}/tmp"}
        with done.log.open("wb") as log:
            pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            driver = subprocess.Popen(
                [server.python, "-m", "rlpatch.tools.rehearsal.launch.driver"], env=variables, cwd=work, **pipes
            )
        with server.ending_its_forks() as note_forks:
            try:
                done.error = _wait(driver, done, lambda run: (note_forks(), progress(run)))
            finally:
                driver.kill()
                driver.wait()
    done.seconds = time.monotonic() - began
    return done


def _variables(server: host.Host, command: Command, plan: Plan, work: Path) -> dict[str, str]:
    flags = {name: value for name, value in {**os.environ, **command.variables}.items() if name.startswith(PREFIX)}
    variables = host.environment(plan.own, command.variables) | flags | plan.as_variables()
    return variables | {
        PREFIX: "on" if plan.patched else "off",
        f"{PREFIX}_DIR": plan.record_folder or str(plan.own),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(work), variables["PYTHONPATH"]))),
        journal.FILE_VARIABLE: str(plan.own / "journal.jsonl"),
        guard.FOLDERS_VARIABLE: f"{plan.folder}\n{server.folder}",
        memory.SIZE_VARIABLE: str(DEVICE_BYTES),
        memory.UNCOUNTED_VARIABLE: "" if plan.counts_memory else "1",
    }


def _mirror(root: Path, work: Path, own: Path) -> None:
    """Links to the user's files, in real folders, so that relative paths can be read and new files land here."""
    folders, links = deque([Path()]), 0
    while folders:
        folder = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(root / folder) as found:
            for entry in list(found):
                links, inner = links + 1, folder / entry.name
                if links < MOST_LINKS and _is_small_folder(entry) and Path(entry) not in (own, own.parent):
                    (work / inner).mkdir()
                    folders.append(inner)
                else:
                    (work / inner).symlink_to(entry.path)


def _is_small_folder(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or not entry.is_dir(follow_symlinks=False) or not os.access(entry, os.R_OK):
        return False
    with os.scandir(entry) as inside:
        return not any(itertools.islice(inside, 200, None))


def _wait(driver: subprocess.Popen[bytes], done: Attempt, progress: Progress) -> str | None:
    """Returns the run's error."""
    heard, size, file = time.monotonic(), 0, done.plan.own / "journal.jsonl"
    while driver.poll() is None:
        if file.exists() and file.stat().st_size > size:
            heard, size = time.monotonic(), file.stat().st_size
            progress(done)
            if errors := done.reported("error"):
                return str(errors[0]["text"])
        if psutil.virtual_memory().available < LEAST_FREE_BYTES:
            return "this machine ran out of memory, so the rehearsal was stopped"
        if time.monotonic() > heard + PATIENCE_S:
            return f"it made no progress for {PATIENCE_S} s. {_stalled_by(done)}".strip()
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(0.3)
    progress(done)
    if errors := done.reported("error"):
        return str(errors[0]["text"])
    if driver.returncode:
        return _last_error(done) or f"it ended with status {driver.returncode}"
    if not (done.reported("gradients") or done.plan.only_shrink):
        return f"it ended without an optimizer step. {_last_error(done) or ''}".strip()
    return None


def _stalled_by(done: Attempt) -> str:
    raised = done.reported("raised")
    return f"A worker had raised {raised[-1]['text']}" if raised else _last_error(done) or ""


def _last_error(done: Attempt) -> str | None:
    found = re.findall(r"\b\w+(?:Error|Exception): .*", done.log.read_text(errors="replace"))
    return found[-1] if found else None
