"""Describe a launch's usual passes as the batch pipeline would plan them, and price them by `rlpatch.planning.cost`."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

from rlpatch.batching.prefix_tree import LEAST_COMMON, TokenMemory
from rlpatch.batching.sizing import GROWTH
from rlpatch.planning import cost
from rlpatch.tools.forecast.inputs import Logged, Training

FULLEST = 1.15  # assumed: stock's fullest micro-batch of a set number of samples, over the mean one
USUAL_ROOM = 2.5  # assumed without an estimate of the memory: how many times stock's micro-batch would fit
USUAL_KEPT = 0.75  # and the share of the layers that could be kept at stock's size
FORWARD_ROOM = 4  # a forward pass keeps no activations, so its micro-batches can grow this many times more
SAME_PROMPT = 0.3  # assumed: the correlation of the lengths of two responses to one prompt
IN_FLIGHT = 4  # micro-batches for each pipeline stage, below which the bubble outweighs having fewer


@dataclass(frozen=True)
class Case:
    """One set of guesses for what no log shows."""

    # Of a pass's time, what does not follow its work: the optimizer, offloading and the driver. `LIKELY` has a CPU's.
    fixed_share: float
    zero_advantage: int  # an index into `Logged.zero_advantage`
    room: float  # times `USUAL_ROOM` and `USUAL_KEPT`
    device: float  # times the device's memory, for the error of an estimate


WORST, LIKELY, BEST = Case(0.3, 0, 0.4, 0.93), Case(0.1, 1, 1.0, 1.0), Case(0.0, 2, 2.0, 1.07)


def saved_seconds(training: Training, logged: Logged, case: Case) -> Counter[str]:
    """Return the seconds that each patch would save in a step."""
    planner, saved = _Planner(training, logged, case), Counter[str]()
    if logged.is_patched:
        return saved
    variable = 1 - case.fixed_share
    old_s, reference_s = variable * logged.old_log_probs_s, variable * logged.reference_s
    if training.reuses_forward:
        saved["skip"] += old_s / training.mini_batches  # type: ignore[assignment]
        old_s -= old_s / training.mini_batches
    for seconds, plans in (
        (variable * logged.update_s, planner.updates()),
        (old_s + reference_s, planner.log_prob_passes()),
    ):
        speedups = max((plan.speedups() for plan in plans), key=lambda factors: math.prod(factors.values()))
        saved.update(cost.savings(seconds / math.prod(speedups.values()), speedups))
    return saved


class _Planner:
    """Makes the plans among which the batch pipeline would choose, for samples of the mean length."""

    def __init__(self, training: Training, logged: Logged, case: Case) -> None:
        self._training, self._logged, self._case = training, logged, case
        self._length = logged.prompt + logged.response
        by_samples = training.micro_batch_samples * self._length * FULLEST
        self._stock_size = min(training.token_budget or by_samples, training.samples_per_rank * self._length * FULLEST)

    def updates(self) -> Iterator[cost.PassWork]:
        """Yield an optimizer step's pass at each size of micro-batch that fits."""
        training, groups = self._training, self._training.samples_per_prompt
        if training.scatters_groups:  # into this many of the mini-batches, as a mean
            groups_meet = training.mini_batches * (1 - (1 - 1 / training.mini_batches) ** groups)
        else:
            groups_meet = 1
        dropped = self._logged.zero_advantage[self._case.zero_advantage] if training.drops_zero_advantage else 0.0
        for size in self._sizes():
            if size > self._stock_size and self._kept_at(size) is None:
                return
            yield self._pass(training.samples_per_rank, groups / groups_meet, size, dropped, is_training=True)

    def log_prob_passes(self) -> Iterator[cost.PassWork]:
        """Yield a log-prob pass over the whole batch at each size of micro-batch that fits."""
        training = self._training
        for size in self._sizes():
            if size > self._stock_size and self._kept_at(size / FORWARD_ROOM) is None:
                return
            samples = training.samples_per_rank * training.mini_batches
            yield self._pass(samples, training.samples_per_prompt, size, 0.0, is_training=False)

    def _sizes(self) -> Iterator[float]:
        size, training = self._stock_size, self._training
        yield size
        largest = max(cost.LARGE_ENOUGH, training.samples_per_prompt * self._length)
        while training.grows and training.repacks and size < largest:
            size *= GROWTH
            yield size

    def _kept_at(self, size: float) -> float | None:
        if self._training.kept_at:
            return self._training.kept_at(size, self._case.device)
        growth, room = size / self._stock_size, self._case.room
        return min(room * USUAL_KEPT / growth, 1.0) if growth <= room * USUAL_ROOM else None

    def _pass(self, samples: float, group: float, size: float, dropped: float, *, is_training: bool) -> cost.PassWork:
        training, logged, memory = self._training, self._logged, TokenMemory()
        prompt_work, sample_work = cost.work((round(logged.prompt), round(self._length)), training.crossover)
        shared = 1 - 1 / self._together(group, size)  # of the prompts
        sample_size = memory.of(round(self._length), round(shared * logged.prompt)) if shared else self._length
        per_micro_batch = (
            training.token_budget / self._length if training.token_budget else training.micro_batch_samples
        )
        stock_count = math.ceil(samples / max(per_micro_batch, 1))

        def count(share: float) -> float:
            if not training.repacks:
                return share * stock_count
            fewest = min(IN_FLIGHT * training.stages if training.stages > 1 else 1, stock_count)
            return min(max(math.ceil(share * samples * sample_size / size), fewest), stock_count) if share else 0

        filled = min((1 - dropped) * samples * sample_size / max(count(1 - dropped), 1), size)  # a mean micro-batch
        avoided = self._kept_at(max(filled, self._length)) if is_training and training.keeps_layers else None
        return cost.PassWork(
            main=(1 - dropped) * samples * sample_work,
            forward_only=dropped * samples * sample_work,
            stock=samples * sample_work,
            shared=shared * prompt_work / sample_work,
            micro_batches=(count(1 - dropped), count(dropped)),
            stock_micro_batches=stock_count,
            token_s=logged.update_s / (training.samples_per_rank * training.mini_batches * sample_work),
            recomputes=is_training and training.recomputes,
            avoided=avoided or 0.0,
            balancing=self._imbalance(samples) if training.rebalances else 1.0,
        )

    def _together(self, group: float, size: float) -> float:
        """Return how many samples of a prompt share one computation of it."""
        training, logged, memory = self._training, self._logged, TokenMemory()
        if not training.shares_prefixes:
            return 1
        if not training.repacks or logged.prompt <= LEAST_COMMON * self._length:  # only neighbours then share
            return 1 if training.is_balanced or training.token_budget else min(group, training.micro_batch_samples)
        further = memory.of(round(self._length), round(logged.prompt))
        fitting = 1 + max((size - memory.computed * self._length) // further, 0)
        return group / math.ceil(group / fitting)

    def _imbalance(self, samples: float) -> float:
        """Return the expected load of stock's slowest rank over the mean, where each gets whole groups as they come."""
        training, logged = self._training, self._logged
        if training.is_balanced or training.dp < 2:
            return 1.0
        spread = logged.length_spread * logged.response / self._length
        slowest = NormalDist().inv_cdf((training.dp - 0.375) / (training.dp + 0.25))  # Blom's expected maximum
        alike = 1 + (training.samples_per_prompt - 1) * SAME_PROMPT  # a group's variance over that of unrelated samples
        return 1 + slowest * spread * math.sqrt(min(alike / samples, 1))
