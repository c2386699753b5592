"""The time that ranks spend waiting for their gradients, with and without `overlap`, over a link that is slowed.

    scripts/environments.py verl-0.9.1 python benchmarks/slow_link.py

It needs `unshare`, `ip` and `tc`. It slows only the loopback interface of a network namespace of its own.

The link between two real DP ranks runs at 800 Mbit/s.
"""

import os
import subprocess
import sys
from statistics import median

import in_turn

ROWS, RATE, INSIDE = 32, "800mbit", "_RLPATCH_SLOW_LINK"
SET_UP = f'ip link set lo up && tc qdisc add dev lo root tbf rate {RATE} burst 256k latency 2s && exec "$@"'


def main() -> int:
    if INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", SET_UP, "sh", sys.executable, *sys.argv]
        return subprocess.run(command, env=os.environ | {INSIDE: "1"}).returncode
    given = in_turn.begin(__doc__, width=384, repeats=5)
    from tests.harness.rollouts import make_groups

    # Equal work on both ranks, so that neither waits for the other. Megatron's buckets are larger than this model.
    batches = [make_groups(seed, 4, 116, groups=ROWS, samples=1) for seed in range(given.repeats)]
    overrides = [*in_turn.batching(ROWS, 1, False), in_turn.by_tokens(2400)]
    overlap = in_turn.only("balance") | {"overlap": {"bucket_size": 2 * given.width**2}}
    results = in_turn.in_turn(given.width, overrides, batches, [None, overlap])
    exposed = [result.counts["grad_sync_us"] / 2e6 / len(batches) for result in results]
    for name, result, seconds in zip(("stock", "overlap"), results, exposed, strict=True):
        print(
            f"{in_turn.RELEASE} at {RATE}, {name}: {seconds:.3f} s exposed, in a step of {median(result.seconds):.2f} s"
        )
    return int(exposed[1] >= exposed[0])


if __name__ == "__main__":
    sys.exit(main())
