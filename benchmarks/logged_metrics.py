"""Which of the trainer's logged metrics move when rows are regrouped, on real workers: two CPU ranks.

    scripts/environments.py verl-0.9.1 python benchmarks/logged_metrics.py

One batch of 128 rows is trained in two optimizer steps, stock and patched, from the same weights.
"""

import importlib
import tempfile
from pathlib import Path

import in_turn

import rlpatch
from rlpatch.core.source import find_release
from rlpatch.rehearsal import platform
from rlpatch.rehearsal.layout import Layout
from rlpatch.rehearsal.ranks import fork_ranks
from rlpatch.rehearsal.task import Task
from rlpatch.trainers import SKYRL

TRAINER = "skyrl" if find_release(SKYRL) else "verl"
ACTOR = "++actor_rollout_ref.actor"
OVERRIDES = {
    "verl": ("data.train_batch_size=32", f"{ACTOR}.ppo_mini_batch_size=16", f"{ACTOR}.ppo_max_token_len_per_gpu=300"),
    "skyrl": (
        "trainer.train_batch_size=32",
        "trainer.policy_mini_batch_size=16",
        "trainer.max_tokens_per_microbatch=300",
    ),
}[TRAINER]
NOT_OF_THE_BATCH = ("perf/", "mfu", "mem_")
ROUNDING = 1e-4

if __name__ == "__main__":
    platform.install()
    workers = importlib.import_module(f"rlpatch.rehearsal.{TRAINER}.workers")
    from rlpatch.rehearsal.rollouts import make_rollouts

    def metrics(task: Task, patched: bool) -> dict[str, float]:
        def rank() -> dict[str, float]:
            in_turn.silence()
            if patched:
                rlpatch.apply(timing=False)
            return workers.Trainer(task, Layout(dp=2, overrides=OVERRIDES)).step(make_rollouts(0, rows=128)).metrics

        return fork_ranks(2, rank)[0]

    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write()
        stock, patched = metrics(task, False), metrics(task, True)
    print("| Metric | Stock | Patched | Change |\n|---|---|---|---|")
    for name in sorted(name for name in stock if not any(part in name for part in NOT_OF_THE_BATCH)):
        change = abs(patched[name] - stock[name]) / (max(abs(stock[name]), abs(patched[name])) or 1)
        print(
            f"| `{name}` | {stock[name]:.5g} | {patched[name]:.5g} | {'-' if change <= ROUNDING else f'{change:.2%}'} |"
        )
