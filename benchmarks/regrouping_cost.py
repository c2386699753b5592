"""CPU time that one rank spends planning a pass with `skip` and `prefix`, against a modelled step.

Usage: regrouping_cost.py [ROWS]

Rows have 16k tokens, a quarter of them a prompt that eight rows share, and half the groups are dead. The modelled step
is a 7B model's forward and backward passes over what is left, at 400 TFLOP/s on each GPU.
"""

import sys
import time

import numpy

from rlpatch.planning import prefixes
from rlpatch.planning.padding import PaddedRows
from rlpatch.planning.regrouping import Outline, Rules, rearrange

LENGTH, PROMPT, SAMPLES, RANKS, ROWS_PER_MICRO_BATCH = 16_384, 4096, 8, 64, 2
SECONDS_PER_TOKEN = 6 * 7e9 / 400e12
TARGET, LINEAR = 0.01, 1.5


def row(number: int) -> numpy.ndarray:
    prompt = numpy.random.default_rng([number // SAMPLES]).integers(150_000, size=PROMPT)
    own = numpy.random.default_rng([number, 1])
    return numpy.concatenate([prompt, own.integers(150_000, size=LENGTH - PROMPT - own.integers(2048))])


def measure(count: int) -> tuple[float, float]:
    """Each rank marks its own rows, plans for all, and finds the shared tokens of those that it runs."""
    outlines, marking = [], 0.0
    for number in range(count):
        tokens, began = row(number), time.process_time()
        marks = prefixes.marks_of(tokens)
        marking += (time.process_time() - began) / RANKS
        is_live = number // SAMPLES % 2 == 0
        outlines.append(Outline(len(tokens), len(tokens) - PROMPT, is_wanted=is_live, marks=marks))
    stock = numpy.random.default_rng(0).permutation(count).reshape(RANKS, -1, ROWS_PER_MICRO_BATCH).tolist()
    allowed = dict.fromkeys(("trades", "regroups", "recounts", "shares"), True)
    rules, began = Rules(PaddedRows(()), shared_memory=prefixes.MEMORY_IF_SHARED, **allowed), time.process_time()
    _, chosen = rearrange(outlines, stock, rules)
    seconds = marking + time.process_time() - began
    for numbers in chosen.plans[0]:
        rows, began = list(map(row, numbers)), time.process_time()
        prefixes.sharing_of(rows, list(map(len, rows)), [len(each) - PROMPT for each in rows])
        seconds += time.process_time() - began
    return seconds, chosen.duration(rules.pipeline) * SECONDS_PER_TOKEN


def main(rows: int) -> int:
    results = {count: measure(count) for count in (rows // 2, rows, 4 * rows)}
    for count, (seconds, step) in results.items():
        print(
            f"{count:,} rows on {RANKS} ranks: {seconds * 1e3:,.0f} ms, {seconds / step:.2%} of a step of {step:.0f} s"
        )
    return int(results[rows][0] > TARGET * results[rows][1] or results[4 * rows][0] > LINEAR * 4 * results[rows][0])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 8192))
