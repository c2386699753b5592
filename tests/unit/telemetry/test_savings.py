from collections import Counter
from types import SimpleNamespace

import pytest

from rlpatch.batching.accounting import History, PassReport
from rlpatch.batching.interfaces import SampleInfo
from rlpatch.batching.planner import Layout, Plan, PlanOptions
from rlpatch.planning.budget import UNLIMITED
from rlpatch.planning.padding import PaddedRows
from rlpatch.telemetry import recorder
from rlpatch.telemetry.run import Process, Step, Usage
from rlpatch.telemetry.savings import OPEN_STEPS, Ledger


@pytest.fixture
def counted(monkeypatch):
    def count(lengths, *layouts, training=True, keeper=None):
        """Return the seconds counted for a one-second pass on rank 0. A layout lists each rank's samples."""
        counts = Counter()
        timeline = SimpleNamespace(count=lambda name, amount: counts.update({name: amount / 1e6}))
        monkeypatch.setattr(recorder, "current", lambda: SimpleNamespace(timeline=timeline))
        sizes = [[[lengths[number] for number in numbers] for numbers in layout] for layout in layouts]
        ranks = [[[[number] for number in numbers] for numbers in layout] for layout in layouts]
        plan = Plan(*map(Layout, ranks, sizes, sizes))
        options = PlanOptions(PaddedRows(()), training=training, rebalance=True, crossover=UNLIMITED)
        PassReport(plan, options, list(map(SampleInfo, lengths)), 0, None, 0, keeper, 1.0, 0.0).add_to(History())
        return {name.removesuffix("_us"): amount for name, amount in counts.items() if name.endswith("_us")}

    return count


def test_balance_saves_nothing_of_what_micro_batches_themselves_cost(counted):
    counts = counted([384, 384, 128, 128], [[0, 1], [2, 3]], [[0, 2], [1, 3]])
    # The slowest rank had 768 tokens and now has 512. Its two micro-batches cost 512 more either way.
    assert counts == pytest.approx({"saved_balance": 0.25, "stock_training": 1.25})


def test_keeping_every_layer_saves_a_quarter_of_stocks_time(counted):
    keeper = SimpleNamespace(checkpoints=8, avoided=8, kept={})
    counts = counted([256, 256], [[0], [1]], [[0], [1]], keeper=keeper)
    assert counts == pytest.approx({"saved_recompute": 1 / 3, "stock_training": 4 / 3}, rel=1e-5)


def test_a_log_prob_pass_is_not_counted_as_training(counted):
    counts = counted([384, 384, 128, 128], [[0, 1], [2, 3]], [[0, 2], [1, 3]], training=False)
    assert counts == pytest.approx({"saved_balance": 0.25})


def test_the_patches_savings_add_up_to_the_whole_difference(counted):
    counts = counted([1280, 1280, 256, 256], [[0, 1], [2, 3]], [[0], [1]], [[2], [3]])
    assert counts["stock_training"] == pytest.approx((2560 + 512) / (1280 + 256 + (256 + 256) / 3), rel=0.1)
    assert counts["saved_balance"] + counts["saved_skip"] == pytest.approx(counts["stock_training"] - 1, rel=1e-4)


def test_a_rank_with_less_work_says_how_long_it_should_wait(counted):
    assert counted([256, 768], [[0], [1]], [[0], [1]])["ahead"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("busy", "ahead", "stages", "saved"),
    [
        ((4, 4), 0, (0, 0), 1),
        ((3.6, 4), 0, (0, 0), 0.75),
        ((3.6, 4), 0.4, (0, 0), 1),
        ((3.6, 4), 0, (0, 1), 1),
        ((1, 4), 0, (0, 0), 0),
    ],
    ids=["even", "one is slower", "as modelled", "two stages", "far slower"],
)
def test_waiting_that_balance_left_is_not_counted_as_saved(busy, ahead, stages, saved):
    """Stock's slowest rank had 1.25 of the mean work. With a mean of 3.8 s, that is 4.75 s against today's 4."""
    processes = {f"{rank}": Process(position={"pp": stage}) for rank, stage in enumerate(stages)}
    usage = {
        name: Usage({"backward": seconds}, counts={"stock_training_us": 4e6, "ahead_us": 1e6 * ahead * (name == "0")})
        for name, seconds in zip(processes, busy, strict=True)
    }
    metrics = {"rlpatch/imbalance/before": 1.25, "rlpatch/imbalance/after": 1.0}
    steps = [Step(number, 0, 0, 4, metrics, usage) for number in range(2 * OPEN_STEPS)]
    assert Ledger(processes, steps).seconds() == {"balance": pytest.approx(saved * len(steps))}
