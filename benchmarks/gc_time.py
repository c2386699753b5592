"""Time in Python's collections in each step, stock beside patched, on a trainer's real workers on a CPU.

scripts/environments.py verl-0.7.1 python benchmarks/gc_time.py
"""

import gc
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import rlpatch
from rlpatch.tools.rehearsal import platform
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout

STEPS = 20  # two of the patch's scheduled collections
TARGET = 20


def measure(task: Task, patched: bool) -> tuple[float, float]:
    """Seconds of CPU time, and full collections, in a step."""
    from tests.harness.rollouts import make_rollouts
    from tests.harness.verl.workers import Trainer

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if patched:
        rlpatch.apply(dir=task.folder)
    trainer, marks = Trainer(task, Layout()), []
    gc.callbacks.append(lambda _, about: marks.append((time.thread_time(), about["generation"])))
    for step in range(STEPS + 1):
        trainer.step(make_rollouts(step))
        trainer.sync_weights()
        if step == 0:  # start-up
            marks.clear()
    seconds = sum(stop[0] - start[0] for start, stop in zip(marks[::2], marks[1::2], strict=True))
    return seconds / STEPS, sum(generation == 2 for _, generation in marks[::2]) / STEPS


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    platform.install()
    import tests.harness.verl.workers  # noqa: F401

    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write()
        for name in ("stock", "patched"):
            ((seconds[name], count),) = fork_ranks(1, lambda name=name: measure(task, name == "patched"), 3600)
            print(f"{name:8} {seconds[name] * 1e3:,.1f} ms in each step, with {count:.1f} full collections")
    print(f"{seconds['stock'] / seconds['patched']:.0f} times less")
    return int(seconds["stock"] < TARGET * seconds["patched"])


if __name__ == "__main__":
    sys.exit(main())
