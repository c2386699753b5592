"""`balance` and `pack` where they must keep stock's weights: wall-clock time and peak memory, on real workers.

    scripts/environments.py verl-0.7.1 python benchmarks/repacking.py
    scripts/environments.py skyrl-0.5.0 python benchmarks/repacking.py

Both launches have a KL loss. Most samples are short and a few are long.
"""

import sys
from statistics import median

import in_turn
from in_turn import TRAINER, setting

ROWS, LONGEST = 32, 480
COUNTED_WIDTH = 128  # counting bytes is slow
ONE_ROW = {
    "verl": [
        setting(text, "")
        for text in (
            *("actor.use_dynamic_bsz=False", "actor.ppo_micro_batch_size_per_gpu=1"),
            *(f"{role}.log_prob_micro_batch_size_per_gpu=1" for role in ("rollout", "ref")),
        )
    ],
    "skyrl": [f"trainer.micro_{kind}_batch_size_per_gpu=1" for kind in ("train", "forward")],
}[TRAINER]
# One row in each micro-batch is SkyRL's default.
CASES = {"balance": ([in_turn.by_tokens(1024)] if TRAINER == "verl" else ONE_ROW, 4), "pack": (ONE_ROW, 1)}


def main() -> int:
    given, missed = in_turn.begin(__doc__, width=384, repeats=8), False
    from tests.harness.rollouts import make_rollouts

    batches = [make_rollouts(seed, ROWS, LONGEST) for seed in range(given.repeats)]
    for name, (micro_batches, mini_batches) in CASES.items():
        if given.only.search(name):
            overrides, ways = [*in_turn.batching(ROWS, mini_batches, True), *micro_batches], [None, in_turn.only(name)]
            stock, patched = in_turn.in_turn(given.width, overrides, batches, ways)
            peaks = [result.peak_mib for result in in_turn.in_turn(COUNTED_WIDTH, overrides, batches[:1], ways, True)]
            faster, counts = (
                in_turn.faster(stock, patched),
                [result.counts["training micro-batches"] for result in (stock, patched)],
            )
            print(
                f"{in_turn.RELEASE}, {name}: {median(stock.seconds):.2f} s to {median(patched.seconds):.2f} s, "
                f"x{faster:.2f}; peak {peaks[0]:.1f} to {peaks[1]:.1f} MiB; {counts[0]} to {counts[1]} micro-batches",
                flush=True,
            )
            missed |= faster < 1 or peaks[1] > 1.001 * peaks[0]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
