from collections import Counter
from types import SimpleNamespace

import pytest

from rlpatch.planning.regrouping import Arrangement, Pipeline
from rlpatch.regrouping.gains import count_savings
from rlpatch.regrouping.wishes import Report, Request, Wish
from rlpatch.telemetry import recorder
from rlpatch.telemetry.run import Process, Step, Usage
from rlpatch.telemetry.savings import OPEN_STEPS, Ledger


def arranged(*ranks):
    return Arrangement([[[0]] * len(each) for each in ranks], [], list(ranks), True, sum(map(sum, ranks)))


@pytest.fixture
def counted(monkeypatch):
    def count(stock, chosen, patches, training=True):
        """In seconds, for a pass of one second on the first rank."""
        counts = Counter()
        timeline = SimpleNamespace(count=lambda name, amount: counts.update({name.removesuffix("_us"): amount / 1e6}))
        monkeypatch.setattr(recorder, "current", lambda: SimpleNamespace(timeline=timeline))
        report = Report(0, [], stock, chosen, Pipeline(), training, chosen.loads()[0])
        count_savings(Request(None, dict.fromkeys(patches, Wish()), report=report), 1.0)
        return +counts

    return count


def test_balance_saves_nothing_of_what_micro_batches_themselves_cost(counted):
    counts = counted(arranged([384, 384], [128, 128]), arranged([384, 128], [384, 128]), ["balance"])
    # The slowest rank had 768 tokens and now has 512. Its two micro-batches cost 512 more either way.
    assert counts == pytest.approx({"saved_balance": 0.25, "stock_training": 1.25, "training_work": 0.625})


def test_a_log_prob_pass_is_counted_apart_from_training(counted):
    even = arranged([768], [768])
    assert counted(even, even, ["balance"], training=False) == pytest.approx({"log_prob_work": 0.75})


def test_the_patches_savings_add_up_to_the_whole_difference(counted):
    counts = counted(arranged([1280, 1280], [256, 256]), arranged([768], [768]), ["balance", "skip"])
    assert counts["stock_training"] == pytest.approx((2560 + 512) / (768 + 256))
    assert counts["saved_balance"] + counts["saved_skip"] == pytest.approx(counts["stock_training"] - 1)


def test_a_rank_with_less_work_says_how_long_it_should_wait(counted):
    uneven = arranged([256], [768])
    assert counted(uneven, uneven, ["balance"])["ahead"] == pytest.approx(0.5)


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
