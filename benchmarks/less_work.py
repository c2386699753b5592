"""Wall-clock time of the log-prob passes and the update, stock beside rlpatch's defaults, on real workers.

    scripts/environments.py verl-0.9.1 python benchmarks/less_work.py
    scripts/environments.py skyrl-0.5.0 python benchmarks/less_work.py

The tokens that were computed predict a time: without recomputation, a training token costs three log-prob tokens.

Two DP ranks have a core each, and the model has four layers. A sample has about 120 tokens, a prompt has eight samples,
and a long prompt is four times its response. Each figure is the median of three batches after a warm-up. The targets
are for `--width 768 --rows 128`; at the default size, a step's fixed costs matter more.

No device is rehearsed, so no free memory is spent: `free_memory.py` times that.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import in_turn
from in_turn import Measured

BUDGET, NEAR = 1280, 0.15
NO_RECOMPUTATION = ["trainer.gradient_checkpointing=false"] * (in_turn.TRAINER == "skyrl")  # verl's default


@dataclass(frozen=True)
class Case:
    batch: Callable[[int], Any]
    target: float = 0.0
    kl: bool = False
    mini_batches: int = 1
    flags: dict[str, Any] = field(default_factory=dict)


def cases(rows: int) -> dict[str, Case]:
    from tests.harness.rollouts import make_conversations, make_groups

    def groups(prompt: int, response: int, dead: float, samples: int = 8) -> Callable[[int], Any]:
        return lambda seed: make_groups(seed, prompt, response, dead, rows // samples, samples)

    scattered = Case(groups(96, 24, 0), kl=True, mini_batches=4)
    return {
        "half dead": Case(groups(4, 116, 0.5), 1.8),
        "KL, long prompts": Case(groups(96, 24, 0), 2.8, kl=True),
        "half dead, long prompts": Case(groups(96, 24, 0.5), 3.8),
        "nothing to gain": Case(groups(4, 116, 0, samples=1), 0.99, kl=True, mini_batches=4),
        "four mini-batches": scattered,
        "four mini-batches, regroup": replace(scattered, flags={"prefix": {"regroup": True}}),
        "conversations": Case(lambda seed: make_conversations(seed, 24, 4, rows // 4), kl=True),
    }


def work(measured: Measured) -> int:
    return 3 * measured.counts["training"] + measured.counts["log_prob"]


def main() -> int:
    given, missed = in_turn.begin(__doc__, width=512, repeats=3, rows=64), False
    for name, case in cases(given.rows).items():
        if given.only.search(name):
            overrides = [*in_turn.batching(given.rows, case.mini_batches, case.kl), in_turn.by_tokens(BUDGET)]
            overrides += NO_RECOMPUTATION
            batches = list(map(case.batch, range(given.repeats)))
            stock, patched = in_turn.in_turn(given.width, overrides, batches, [None, case.flags])
            faster, predicted = in_turn.faster(stock, patched), work(stock) / work(patched)
            saved, estimated = sum(stock.seconds) - sum(patched.seconds), sum(patched.estimated_s.values())
            print(
                f"{in_turn.RELEASE}, {name}: {median(stock.seconds):.2f} s to {median(patched.seconds):.2f} s, "
                f"x{faster:.2f} (target {case.target or 'none'}); the tokens predict x{predicted:.2f}, and the time is "
                f"{predicted / faster - 1:+.0%} from that; "
                f"saved {saved:.1f} s, estimated {estimated:.1f} s",
                {name: round(seconds, 2) for name, seconds in patched.estimated_s.items()},
                flush=True,
            )
            is_estimated_well = case.target < 1 or abs(estimated / saved - 1) <= NEAR
            missed |= faster < case.target or predicted / faster > 1 + NEAR or not is_estimated_well
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
