"""What `balance` says that it saved, beside what it did save, on real workers: two CPU ranks, a core each.

    scripts/environments.py verl-0.9.1 python benchmarks/balance_estimate.py
    scripts/environments.py skyrl-0.5.0 python benchmarks/balance_estimate.py

A saving must stand out from a step's noise to be measured. So this takes the first batches on which the trainer's own
partition has a modelled imbalance of 1.3 or more, and repeats them. Attention does the same work both ways, so its time
is a control for the machine's speed: cores that share a host can slow each other once neither waits.
"""

import importlib
import sys
import tempfile
from pathlib import Path
from statistics import median

import in_turn
from repacking import ONE_ROW

from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout

ROWS, MINI_BATCHES, LONGEST, BATCHES, NEAR = 32, 2, 2000, 3, 0.15
BY_TOKENS = [*in_turn.batching(ROWS, MINI_BATCHES, False), in_turn.by_tokens(2 * LONGEST)]
CASES = {"by tokens": BY_TOKENS, "one row, KL": [*in_turn.batching(ROWS, MINI_BATCHES, True), *ONE_ROW]}


def uneven_seeds(task: Task) -> list[int]:
    from tests.harness.rollouts import make_rollouts

    in_turn.silence()
    workers = importlib.import_module(f"tests.harness.{in_turn.TRAINER}.workers")
    trainer = workers.Trainer(task, Layout(dp=2, overrides=tuple(BY_TOKENS)))
    return list(in_turn.uneven(trainer, lambda seed: make_rollouts(seed, ROWS, LONGEST), BATCHES))


def usual_total(seconds: list[float]) -> float:
    return sum(median(seconds[batch::BATCHES]) for batch in range(BATCHES))


def main() -> int:
    given, missed = in_turn.begin(__doc__, width=128, repeats=3), False
    from tests.harness.rollouts import make_rollouts

    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write(width=given.width)
        seeds = fork_ranks(2, lambda: uneven_seeds(task), 600)[0]
    batches = [make_rollouts(seed, ROWS, LONGEST) for seed in seeds] * given.repeats
    for name, overrides in CASES.items():
        if given.only.search(name):
            stock, patched = in_turn.in_turn(given.width, overrides, batches, [None, in_turn.only("balance")])
            before, after = usual_total(stock.seconds), usual_total(patched.seconds)
            estimated = sum(patched.estimated_s.values()) / given.repeats
            slowed = patched.counts["attention_us"] / stock.counts["attention_us"]
            controlled = before * slowed - after
            print(
                f"{in_turn.RELEASE}, {name}: {before:.2f} s to {after:.2f} s; saved {before - after:.2f} s, "
                f"estimated {estimated:.2f} s, x{estimated / (before - after):.2f}; the machine was x{slowed:.2f} "
                f"slower when patched, and at that speed it saved {controlled:.2f} s, x{estimated / controlled:.2f}",
                flush=True,
            )
            missed |= abs(estimated / (before - after) - 1) > NEAR
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
