"""rlpatch's planners beside verl's, on made-up GRPO lengths. Work is verl's own model, 24576 L + L^2.

scripts/environments.py verl-0.9.1 python benchmarks/planning.py

The figures for balance are modelled work, not time: the slowest rank over a lower bound, in the worst of 20 batches.
The bound is the larger of the mean, and the mean of the ranks that must hold the longest samples if they also get the
shortest. verl's planner is given one mini-batch here, whereas its trainers give it the whole batch.
"""

import math
import random
import sys
import time
from statistics import fmean

import torch
from verl.utils import seqlen_balancing as verl

from rlpatch.planning import balance, pack
from rlpatch.planning.balancing import lower_bound

LONGEST, BUDGET = 16_384, 35_000
missed = []


def lengths_of(rows, seed, median=2048):
    """Groups of 8 share a prompt and a difficulty. Responses are log-normal, and cut at the limit."""
    generator, lengths = random.Random(seed), []
    while len(lengths) < rows:
        prompt, typical = generator.randint(64, 256), median * generator.lognormvariate(0, 0.7)
        lengths += [prompt + int(min(max(typical * generator.lognormvariate(0, 0.5), 16), LONGEST)) for _ in range(8)]
    return lengths[:rows]


def work_of(lengths):
    return [24576 * length + length * length for length in lengths]


def timed(function, *arguments, repeats=1):
    best = math.inf
    for _ in range(repeats):
        began = time.process_time()
        result = function(*arguments)
        best = min(best, time.process_time() - began)
    return result, best


def check(target, met):
    if not met:
        missed.append(target)


def slowest_over_bound(costs, plan):
    return max(sum(costs[row] for row in rows) for rows in plan) / lower_bound(costs, [len(rows) for rows in plan])


def balance_quality():
    print("Slowest rank over the lower bound, mean and worst of 20 batches")
    for rows, ranks in ((1280, 16), (256, 16), (2048, 128), (128, 16), (1024, 128), (64, 16), (32, 16)):
        per_rank = rows // ranks
        planners = {
            "contiguous (SkyRL)": lambda _: [range(r * per_rank, (r + 1) * per_rank) for r in range(ranks)],  # noqa: B023
            "verl": lambda costs: verl.get_seqlen_balanced_partitions(costs, ranks, True),  # noqa: B023
            "rlpatch": lambda costs: balance(costs, ranks),  # noqa: B023
        }
        batches = [work_of(lengths_of(rows, seed)) for seed in range(20)]
        ratios = {name: [slowest_over_bound(c, planner(c)) for c in batches] for name, planner in planners.items()}
        print(f"  {rows}/{ranks}: " + ", ".join(f"{n} {fmean(r):.4f} {max(r):.4f}" for n, r in ratios.items()))
        check(f"balance at {rows}/{ranks}", max(ratios["rlpatch"]) <= (1.005 if per_rank >= 16 else 1.05))


def balance_speed():
    costs = work_of(lengths_of(5120, 0))
    _, theirs = timed(verl.get_seqlen_balanced_partitions, torch.tensor(costs), 16, True)  # as its trainers call it
    _, on_ints = timed(verl.get_seqlen_balanced_partitions, costs, 16, True, repeats=3)
    _, ours = timed(balance, costs, 16, repeats=3)
    print(f"Planning 5120/16: verl {theirs * 1e3:.0f} ms, on ints {on_ints * 1e3:.0f} ms, rlpatch {ours * 1e3:.1f} ms")
    check("planning speed", theirs / ours >= 20)
    per_row = {}
    for rows in (4096, 16384, 65536):
        _, seconds = timed(balance, work_of(lengths_of(rows, 0)), rows // 128, repeats=3)
        per_row[rows] = seconds / rows
        print(f"  {rows}/{rows // 128}: {seconds * 1e3:.0f} ms")
    check("near-linear growth", per_row[65536] < 2.5 * per_row[4096])


def verls_micro_batches(lengths):
    ids = torch.nested.as_nested_tensor([torch.zeros(n, dtype=torch.int8) for n in lengths], layout=torch.jagged)
    return verl.rearrange_micro_batches({"input_ids": ids}, BUDGET)[1]


def packing():
    verl.tu.index_select_tensor_dict = lambda *_: None  # time its planning, not its copying
    batches = [lengths_of(80, seed, median=6000) for seed in range(200)]
    for name, planner in (("verl", verls_micro_batches), ("rlpatch", lambda lengths: pack(lengths, BUDGET))):
        plans = [(lengths, planner(lengths)) for lengths in batches]
        ratio = fmean(len(plan) / math.ceil(sum(lengths) / BUDGET) for lengths, plan in plans)
        fullest = max(sum(lengths[row] for row in rows) for lengths, plan in plans for rows in plan)
        print(f"Packing 80 sequences, {name}: {ratio:.4f} of the lower bound, fullest micro-batch {fullest}")
    check("packing", ratio <= 1.015 and fullest <= BUDGET)
    lengths = lengths_of(1024, 0, median=6000)
    (_, theirs), (_, ours) = timed(verls_micro_batches, lengths), timed(pack, lengths, BUDGET, repeats=3)
    print(f"Packing 1024 sequences: verl {theirs * 1e3:.0f} ms, rlpatch {ours * 1e3:.1f} ms")
    check("packing speed", theirs / ours >= 50)


if __name__ == "__main__":
    balance_quality()
    balance_speed()
    packing()
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
