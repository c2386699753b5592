"""Backward time after many weight syncs, stock beside patched, on verl's real workers on a CPU.

    scripts/environments.py verl-0.9.1 python benchmarks/creep.py [SYNCS]

A shared machine drifts by more than the 5% to be measured. So a second model that never syncs
trains in turn with the first, and each backward time is divided by its neighbour's.

The cost is for each hook, so it grows with the number of parameter tensors in a model.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import median

import rlpatch
from rlpatch.tools.rehearsal import platform
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from tests.harness import probe
from tests.harness.layout import Layout

STEPS_PER_READING = 25
TARGET = 1.05


def measure(task: Task, syncs: int, patched: bool) -> list[tuple[float, float, int]]:
    from tests.harness.rollouts import make_rollouts
    from tests.harness.verl.workers import Trainer

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if patched:
        rlpatch.apply(timing=False)
    layout = Layout(overrides=("actor_rollout_ref.actor.optim.lr=0",))
    syncing, control, batch = Trainer(task, layout), Trainer(task, layout), make_rollouts(0, longest=16)

    def reading() -> tuple[float, float, int]:
        probe.readings.clear()
        for _ in range(STEPS_PER_READING):
            syncing.step(batch)
            control.step(batch)
        ours, theirs = probe.readings[::2], probe.readings[1::2]
        ratios = (a.backward_ms / b.backward_ms for a, b in zip(ours, theirs, strict=True))
        return median(step.backward_ms for step in ours), median(ratios), ours[-1].hooks

    syncing.sync_weights()
    first = reading()
    for _ in range(syncs - 1):
        syncing.sync_weights()
    return [first, reading()]


def main(syncs: int) -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    platform.install()
    growth = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ[probe.FOLDER_VARIABLE] = folder
        task = Task(Path(folder)).write()
        for name in ("stock", "patched"):
            ((first, last),) = fork_ranks(1, lambda name=name: measure(task, syncs, name == "patched"), timeout_s=3600)
            growth[name] = last[1] / first[1]
            print(
                f"{name:8} backward {first[0]:.1f} ms after 1 sync, {last[0]:.1f} ms after {syncs}: "
                f"x{growth[name]:.3f} against the control, with {last[2]} hooks"
            )
    return int(growth["patched"] > TARGET)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 600))
