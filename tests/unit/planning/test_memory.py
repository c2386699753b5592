"""The forecast of a pass's memory, against a made-up device whose true costs it never sees."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlpatch.batching import sizing
from rlpatch.batching.budget.device_memory import Account
from rlpatch.planning.memory import SHARES_EVERY, SIZES, Forecast, Kept, Load
from rlpatch.telemetry import device

LAYERS, LOGITS = 8, 300
COSTS = st.fixed_dictionaries(
    {name: st.integers(0, most) for name, most in {"fixed": 10**6, "size": 100, "logits": LOGITS, "layer": 200}.items()}
)


def draw_load(rng):
    computed = rng.choice([100, 1000, 5000]) + rng.randrange(2000)
    return Load(computed + rng.choice([0, 3 * computed]), computed, with_logits=rng.randrange(computed))


def layer_of(load, costs):
    return costs["fixed"] // 50 + (1 + costs["layer"]) * load.computed


def peak_of(load, kept, costs):
    """The peak comes at the logits, or in a layer's backward pass, which first recomputes a layer that is not kept."""
    held = 1 + costs["fixed"] + costs["size"] * load.size
    layer = layer_of(load, costs)
    return held + max(kept * layer + costs["logits"] * load.with_logits, (max(kept, 1) + 0.5) * layer)


def run_pass(forecast, loads, costs, available):
    counts, expected = forecast.layers_to_keep(loads, 1, forecast.room(available))
    peak = max(peak_of(load, count, costs) for load, count in zip(loads, counts, strict=True))
    kept = {
        index: Kept(count * layer_of(loads[index], costs), layer_of(loads[index], costs))
        for index, count in enumerate(counts)
        if count
    }
    forecast.add_pass(loads, peak, kept, expected if expected < float("inf") else None)
    forecast.add_layers(max(loads), [layer_of(max(loads), costs)] * LAYERS)
    return counts


@given(COSTS, st.integers(10**6, 3 * 10**7), st.integers(0, 999))
def test_whatever_is_spent_fits(costs, available, seed):
    rng, forecast = random.Random(seed), Forecast(LOGITS)
    for _ in range(12):
        loads = [draw_load(rng) for _ in range(3)]
        for load, count in zip(loads, run_pass(forecast, loads, costs, available), strict=True):
            assert count == 0 or peak_of(load, count, costs) <= available
        size, _ = forecast.capacity([Load(size, size, with_logits=size) for size in SIZES], forecast.room(available))
        assert size == 0 or peak_of(Load(size, size, with_logits=size), 0, costs) <= available


@given(COSTS, st.integers(2, LAYERS))
def test_a_steady_job_starts_with_nothing_and_comes_to_keep_what_fits(costs, best):
    load, forecast = Load(4000, 4000, with_logits=3000), Forecast(LOGITS)
    available = peak_of(load, best, costs) + layer_of(load, costs) / 2
    counts = [run_pass(forecast, [load], costs, available)[0] for _ in range(8)]
    assert counts == sorted(counts)
    assert counts[0] == 0
    assert counts[1] <= (best + 1) / 2 + 1
    assert counts[-1] == best


def measured_once(load, held=1):
    forecast = Forecast(LOGITS, held, highest=10**9)
    forecast.add_pass([load], 1000, {}, None)
    forecast.add_layers(load, [100] * LAYERS)
    return forecast


@pytest.mark.parametrize(
    ("load", "held", "kept"),
    [(Load(10, 10), 1, 6), (Load(10, 10), 3, 2), (Load(10, 10, largest_peer=10), 1, 4)],
    ids=["alone", "three in flight", "uneven routing"],
)
def test_it_allows_for_a_pipeline_and_for_experts(load, held, kept):
    assert measured_once(load, held).layers_to_keep([load] * 4, 1, 1600)[0] == [kept] * 4


def test_images_are_not_forecast_from_text():
    assert measured_once(Load(10, 10)).layers_to_keep([Load(10, 10, image_patches=1)], 1, 10**6) == ([0], float("inf"))


def test_a_peak_above_the_forecast_is_held_back_from_later_passes():
    forecast = measured_once(Load(10, 10))
    forecast.add_pass([Load(10, 10)], 2000, {}, expected=1000)
    assert forecast.room(5000) == 2500


def test_the_room_leaves_out_fragmentation_and_the_most_that_others_have_held(monkeypatch):
    monkeypatch.setattr(
        device, "counted", lambda: {"device_total": 10_000, "device_allocated": 1000, "device_reserved": 0}
    )
    held_by_others = iter([3000, 500])
    monkeypatch.setattr(device, "outside", lambda _: next(held_by_others))
    account = Account("train", measured_once(Load(10, 10)), None, is_frozen=False)
    assert account.room(0.9) == 5000
    account.fragmented.append(700)
    assert account.room(0.9) == 4300


KEEPS_UP_TO_4000 = [float(size <= 4100) for size in SIZES[::SHARES_EVERY]]


@pytest.mark.parametrize(("saved_work", "is_larger"), [(0, False), (4000, False), (50_000, True)])
def test_micro_batches_grow_at_the_cost_of_kept_layers_only_where_sharing_saves_more(saved_work, is_larger):
    families = [sizing.SharedFamily(8, 64_000 - saved_work // 2, 64_000, saved_work)] * 16
    batch = sizing.Batch(16 * (64_000 - saved_work), sum(family.size for family in families), families, ranks=2)
    assert (sizing.best_size(batch, 4000, 60_000, KEEPS_UP_TO_4000) > 4000) == is_larger


def test_forward_only_micro_batches_grow_only_while_that_saves_time():
    assert 8000 < sizing.best_size(sizing.Batch(10**7, 10**7, [], ranks=2), 1000, 10**6, ()) < 20_000
