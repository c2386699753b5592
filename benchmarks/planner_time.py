"""CPU time that one rank spends planning a pass at cluster sizes, and the bytes that the plan moves between ranks.

Usage: planner_time.py [RANKS]

Each rank has 64 samples. A prompt has 1k to 2k tokens and 16 responses of 512 to 4k, and two groups in five have no
advantage. Stock's micro-batches are of 16k tokens. The bytes are a count: 32 for each token of a sample that moves, and
12 for each that comes back.
"""

import itertools
import random
import sys
import time
from dataclasses import replace

import numpy

from rlpatch.batching import prefix_tree
from rlpatch.batching.interfaces import Pipeline, SampleInfo
from rlpatch.batching.planner import PlanOptions, plan_pass
from rlpatch.planning.padding import PaddedRows

PER_RANK, RESPONSES, PROMPT, RESPONSE, BUDGET, DEAD = 64, 16, 2048, 4096, 16_384, 0.4
BYTES_OUT, BYTES_BACK = 32, 12  # ids, positions, masks, advantages and old log-probs; outputs and their gradient
TARGET_S, REPEATS = 0.3, 3


def batch(ranks: int) -> list[SampleInfo]:
    dice, tokens, samples = random.Random(0), numpy.random.default_rng(0), []
    for _ in range(ranks * PER_RANK // RESPONSES):
        prompt, is_dead = tokens.integers(150_000, size=dice.randint(PROMPT // 2, PROMPT)), dice.random() < DEAD
        for _ in range(RESPONSES):
            response = tokens.integers(150_000, size=dice.randint(RESPONSE // 8, RESPONSE))
            hashes = prefix_tree.prefix_hashes(numpy.concatenate([prompt, response]))
            samples.append(SampleInfo(len(prompt) + len(response), len(response), False, is_dead, prefix_hashes=hashes))
    return samples


def stock_micro_batches(samples: list[SampleInfo]) -> list[list[list[int]]]:
    """Longest first to the lightest micro-batch, with the same number of them on every rank."""
    shards = [range(start, start + PER_RANK) for start in range(0, len(samples), PER_RANK)]
    count = max(-(-sum(samples[number].length for number in shard) // int(0.9 * BUDGET)) for shard in shards)
    ranks = []
    for shard in shards:
        micro_batches, sizes = [[] for _ in range(count)], [0] * count
        for number in sorted(shard, key=lambda number: -samples[number].length):
            lightest = sizes.index(min(sizes))
            micro_batches[lightest].append(number)
            sizes[lightest] += samples[number].length
        ranks.append(micro_batches)
    return ranks


def measure(samples: list[SampleInfo], options: PlanOptions) -> tuple[float, str]:
    stock = stock_micro_batches(samples)
    dead = [number for number, sample in enumerate(samples) if sample.is_zero_advantage]
    times = []
    for _ in range(REPEATS):
        began = time.process_time()
        plan = plan_pass(samples, stock, options, dead)
        times.append(time.process_time() - began)
    places = itertools.chain(*(layout.rank_of.items() for layout in plan.layouts))
    moved = [samples[number].length for number, rank in places if rank != plan.stock.rank_of[number]]
    megabytes = sum(moved) * (BYTES_OUT + BYTES_BACK) / len(stock) / 1e6
    speed = plan.stock.duration(options.pipeline) / plan.duration(options.pipeline)
    text = f"{len(moved) / len(samples):.0%} of the samples move, {megabytes:.1f} MB a rank; modelled speed {speed:.2f}"
    return min(times), text


def main(ranks: int) -> int:
    in_order = batch(ranks)
    everything = dict.fromkeys(("rebalance", "repack", "minimize_count", "share_prefixes", "may_add_fillers"), True)
    options = PlanOptions(
        PaddedRows((), alignment=2),
        token_memory=prefix_tree.TokenMemory(),
        budget=BUDGET,
        configured_budget=BUDGET,
        **everything,
    )
    slowest = 0.0
    orders = {"groups together": in_order, "shuffled": random.Random(0).sample(in_order, len(in_order))}
    for (order, samples), stages in itertools.product(orders.items(), (1, 4)):
        seconds, text = measure(samples, replace(options, pipeline=Pipeline(stages)))
        slowest = max(slowest, seconds)
        print(f"{len(samples):,} samples, {order}, {ranks} ranks, {stages} stages: {seconds:.3f} s; {text}")
    return int(not slowest < TARGET_S)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 256))
