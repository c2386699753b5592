from collections import Counter
from types import SimpleNamespace

import pytest

from rlpatch.planning.regrouping import Arrangement, Pipeline
from rlpatch.regrouping.gains import count_savings
from rlpatch.regrouping.wishes import Report, Request, Wish
from rlpatch.telemetry import recorder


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
        return counts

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
