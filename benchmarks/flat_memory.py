"""Host memory over 1,000 steps of a loop that makes cyclic garbage, stock beside patched, on a CPU.

scripts/environments.py verl-0.9.1 python benchmarks/flat_memory.py
"""

import os
import sys
import tempfile
import weakref
from pathlib import Path

import psutil

import rlpatch
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task

STEPS = 1_000
WINDOW = 100
TARGET = 1.02
MIB = 1 << 20


class Cycle:
    def __init__(self, cargo: object = None) -> None:
        self.cargo, self.itself = cargo, self


def train(task: Task, patched: bool) -> tuple[list[float], int | None]:
    """Resident MiB after each step, and the step after which a tensor from start-up was freed."""
    import torch
    from transformers import AutoModelForCausalLM

    if patched:
        rlpatch.apply(dir=task.folder)
    model = AutoModelForCausalLM.from_pretrained(task.model)
    optimizer, resident, freed = torch.optim.AdamW(model.parameters()), [], None
    from_start_up = Cycle(torch.ones(1024))
    watched = weakref.ref(from_start_up.cargo)
    for step in range(1, STEPS + 1):
        garbage = [Cycle(torch.ones(MIB // 4)), *(Cycle() for _ in range(1_000))]
        rows = torch.randint(1, 257, (2, 8 + step % 25))
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if patched:
            rlpatch.step()
        from_start_up = None  # it is frozen by now
        freed = freed or (step if watched() is None else None)
        resident.append(psutil.Process().memory_info().rss / MIB)
    del garbage
    return resident, freed


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write()
        for name in ("stock", "patched"):
            ((resident, freed),) = fork_ranks(1, lambda name=name: train(task, name == "patched"), timeout_s=3600)
            peaks = [max(resident[start : start + WINDOW]) for start in range(0, STEPS, WINDOW)]
            print(f"{name:8} peak MiB in each {WINDOW} steps: {[round(peak) for peak in peaks]}; freed at step {freed}")
    return int(max(peaks) > TARGET * peaks[0] or freed is None)


if __name__ == "__main__":
    sys.exit(main())
