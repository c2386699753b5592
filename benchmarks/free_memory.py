"""Wall-clock time of the log-prob passes and the update where stock recomputes every layer, and memory is free.

    scripts/environments.py verl-0.9.1 python benchmarks/free_memory.py
    scripts/environments.py skyrl-0.5.0 python benchmarks/free_memory.py

Two DP ranks of real workers have a core each, and the model has four layers. The rehearsed device holds a multiple of
stock's peak so far, and counts both sides' bytes and FLOPs. Each figure is the median over the batches, once the
patched job has had its steps to measure and grow. On SkyRL there is no reference pass, since it needs other processes.

With `--tight 1` the device holds only 1.02 times stock's peak. The default flags are then timed beside a job that has
`recompute` and `autotune.grow` off.
"""

import sys
from dataclasses import dataclass
from statistics import median

import in_turn

from tests.harness.rollouts import make_groups

BUDGET, NOISE = 1280, 0.97
FLAGS = {"verify": False}  # it would only lengthen the warm-up
RECOMPUTE = [
    f"++actor_rollout_ref.actor.megatron.override_transformer_config.recompute_{setting}"
    for setting in ("granularity=full", "method=uniform", "num_layers=1")
    if in_turn.TRAINER == "verl"  # it is SkyRL's default
]
ONE_SAMPLE = {
    "verl": ["++actor_rollout_ref.actor.use_dynamic_bsz=False"]
    + [
        f"++actor_rollout_ref.{key}_micro_batch_size_per_gpu=1"
        for key in ("actor.ppo", "ref.log_prob", "rollout.log_prob")
    ],
    "skyrl": [f"trainer.micro_{kind}_batch_size_per_gpu=1" for kind in ("train", "forward")],
}[in_turn.TRAINER]


@dataclass(frozen=True)
class Case:
    prompt: int
    response: int
    targets: dict[float, float]  # by headroom; 0 is none
    kl: bool = False
    dead: float = 0.0
    mini_batches: int = 1
    rows: float = 1  # times `--rows`
    samples: int = 8
    is_one_at_a_time: bool = False


CASES = {
    "KL, short prompts, four mini-batches": Case(8, 152, {2: 1.2}, kl=True, mini_batches=4),
    "filtered, sixteen mini-batches": Case(8, 152, {2: 1.2}, mini_batches=16, rows=2),
    "half dead, four mini-batches": Case(8, 152, {2: 1.65}, dead=0.5, mini_batches=4),
    "KL, long prompts, one at a time": Case(320, 40, {2: 3, 4: 4.5}, kl=True, rows=0.5, is_one_at_a_time=True),
    "untuned: KL, equal prompts, two mini-batches": Case(100, 100, {1.5: 0}, kl=True, mini_batches=2, samples=4),
    "untuned: a quarter dead, long responses": Case(40, 400, {3: 0}, dead=0.25, rows=0.5, is_one_at_a_time=True),
}


def main() -> int:
    given, missed = in_turn.begin(__doc__, width=512, repeats=3, rows=64, tight=0), False
    for name, case in CASES.items():
        if not given.only.search(name):
            continue
        rows = int(case.rows * given.rows)
        overrides = [*in_turn.batching(rows, case.mini_batches, case.kl), *RECOMPUTE]
        overrides += ONE_SAMPLE if case.is_one_at_a_time else [in_turn.by_tokens(BUDGET)]
        shape = case.prompt, case.response, case.dead, rows // case.samples, case.samples
        batches = [make_groups(seed, *shape) for seed in range(given.repeats)]
        if given.tight:
            ways = [None, FLAGS | {"recompute": False, "autotune": {"grow": False}}, FLAGS]
            _, before, after = in_turn.in_turn(given.width, overrides, batches, ways, headrooms=[1.02] * 2)
            missed |= report(f"{name}, headroom 1.02, beside nothing spent", before, after, NOISE)
            continue
        ways, warm_ups = [None, *(FLAGS for _ in case.targets)], 3 if case.mini_batches < 4 else 1
        stock, *patched = in_turn.in_turn(
            given.width, overrides, batches, ways, headrooms=list(case.targets), warm_ups=warm_ups
        )
        for (headroom, target), measured in zip(case.targets.items(), patched, strict=True):
            missed |= report(f"{name}, headroom {headroom}", stock, measured, target)
    return int(missed)


def report(name: str, before: in_turn.Measured, after: in_turn.Measured, target: float) -> bool:
    """Print one comparison, and return whether it misses its target."""
    faster = in_turn.faster(before, after)
    print(
        f"{in_turn.RELEASE}, {name}: {median(before.seconds):.2f} s to {median(after.seconds):.2f} s, x{faster:.2f} "
        f"(target {target or 'none'}); FLOPs x{before.counts['flops'] / after.counts['flops']:.2f} fewer; "
        f"peak {before.peak_mib:.0f} to {after.peak_mib:.0f} MiB",
        flush=True,
    )
    return faster < target


if __name__ == "__main__":
    sys.exit(main())
