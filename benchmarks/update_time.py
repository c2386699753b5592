"""Wall-clock time of the update with and without `balance`, on real workers: two CPU ranks, a core each.

    scripts/environments.py verl-0.9.1 python benchmarks/update_time.py
    scripts/environments.py skyrl-0.5.0 python benchmarks/update_time.py

It uses the first batches on which the trainer's own partition has a modelled imbalance of 1.3 or more.
"""

import importlib
import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import in_turn
from in_turn import TRAINER

import rlpatch
from rlpatch.patches import PATCHES
from rlpatch.tools.rehearsal import platform
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout

OVERRIDES = {
    "verl": ("actor_rollout_ref.actor.ppo_mini_batch_size=4", "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=1024"),
    "skyrl": ("trainer.policy_mini_batch_size=4",),
}
BATCHES, REPEATS, TARGET = 3, 8, 1.2


def measure(task: Task) -> list[tuple[float, float, float]]:
    from tests.harness.rollouts import make_rollouts

    in_turn.silence()
    workers = importlib.import_module(f"tests.harness.{TRAINER}.workers")
    trainer = workers.Trainer(task, Layout(dp=2, overrides=OVERRIDES[TRAINER]))
    only_balance = {patch.name: patch.name == "balance" for patch in PATCHES}
    rlpatch.apply(**only_balance)
    make, results = partial(make_rollouts, longest=480), []
    for seed, imbalance in in_turn.uneven(trainer, make, BATCHES).items():
        batch = make(seed)
        stock, patched = [], []
        for _ in range(REPEATS):  # in turn, on the same workers
            rlpatch.undo()
            stock.append(trainer.step(batch).update_s)
            rlpatch.apply(**only_balance)
            trainer.step(batch)  # in which it probes the loss
            patched.append(trainer.step(batch).update_s)
        results.append((imbalance, min(stock), min(patched)))
    return results


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    platform.install()
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write(width=384)
        results = fork_ranks(2, lambda: measure(task), timeout_s=1800)[0]
    for imbalance, stock, patched in results:
        print(f"{TRAINER}: imbalance {imbalance:.2f}; update {stock:.2f} s to {patched:.2f} s, x{stock / patched:.2f}")
    return int(min(stock / patched for _, stock, patched in results) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
