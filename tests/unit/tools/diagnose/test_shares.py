"""Where a run's time goes, and what rlpatch would save of it."""

import pytest

from tests.unit.tools.diagnose.browser import opened
from tests.unit.tools.diagnose.simulated import record, verl_log
from tests.unit.tools.diagnose.test_crashes import NO_ROOM, UPDATE, death
from tests.unit.tools.diagnose.test_report import MARKUP, in_a_browser, report

USUAL = {"gen": 40, "old_log_prob": 15, "update_actor": 45}
COMMAND = "+ python3 -m verl.trainer.main_ppo data.train_batch_size=50 actor_rollout_ref.rollout.n=4 "
ON_MEGATRON = "model_engine=megatron a.ppo_mini_batch_size=50 a.use_dynamic_bsz=True"  # with one mini-batch


def run_of(timers=(), metrics=(), steps=6, validation=0, settings=None):
    timers = USUAL | dict(timers)
    row = {f"timing_s/{name}": seconds for name, seconds in timers.items()} | dict(metrics)
    row["timing_s/step"] = sum(
        seconds for name, seconds in timers.items() if name in (*USUAL, "reward", "update_weights")
    )
    rows = [row | ({"timing_s/testing": validation} if validation and step % 2 else {}) for step in range(steps)]
    return ("" if settings is None else f"{COMMAND}{settings}\n") + verl_log(rows)


def requests(mean, most):
    return {"gen": most, "agent_loop/generate_sequences/mean": mean, "agent_loop/generate_sequences/max": most}


def scores(mean, advantage=1.5, low=0.0):
    figures = {
        "score/mean": mean,
        "score/max": 1.0,
        "score/min": low,
        "advantages/max": 0.5,
        "advantages/min": -advantage,
    }
    return {f"critic/{name}": value for name, value in figures.items()}


def is_async(ratio):
    return {"fully_async/trainer/idle_ratio": ratio}


KINDS = [
    ("idle_trainer", 0.8, run_of({"gen": 240}, is_async(0.8)), run_of({"gen": 5}, is_async(0.08))),
    ("idle_trainer", 0.8, run_of({"gen": 240}, is_async(0.8)), run_of({"gen": 240})),
    ("slow_weight_sync", 0.35, run_of({"generate_sequences": 5}), run_of({"generate_sequences": 36})),
    ("slow_weight_sync", 0.5, run_of({"update_weights": 100}), run_of({"update_weights": 4})),
    ("validation", 0.5, run_of(validation=200), run_of(validation=20)),
    ("rollout_tail", 0.6, run_of(requests(20, 140)), run_of(requests(110, 140))),
    ("tool_time", 0.3, run_of({"agent_loop/slowest/tool_calls": 30}), run_of({"agent_loop/slowest/tool_calls": 3})),
    ("reward_time", 0.5, run_of({"reward": 100}), run_of({"reward": 3})),
    ("dead_rows", 0.6 * 0.95**4, run_of((), scores(0.95), settings=""), run_of((), scores(0.5), settings="")),
    ("dead_rows", 0.6 * 0.95**4, run_of((), scores(0.05)), run_of((), scores(0.05, advantage=1.43))),
    ("dead_rows", 0.6 * 0.95**4, run_of((), scores(0.9, low=-1)), run_of((), scores(0.9527), settings="")),
]


@pytest.mark.parametrize(("kind", "share", "trip", "miss"), KINDS, ids=[kind for kind, *_ in KINDS])
def test_a_large_part_is_named_with_its_share_and_a_near_miss_is_not(diagnosed, kind, share, trip, miss):
    (finding,) = diagnosed(trip)["findings"]
    assert (finding["kind"], finding["share"]) == (kind, pytest.approx(share, abs=0.001))
    assert finding["cost"]["share"] == finding["share"]
    assert diagnosed(miss)["findings"] == []


def test_an_idle_rollout_changes_the_advice(diagnosed):
    text = run_of({"gen": 240}, is_async(0.8)) + "step:6 - fully_async/rollouter/idle_ratio:0.6\n"
    assert "staleness_threshold" in diagnosed(text)["findings"][0]["fix"]


@pytest.mark.parametrize("is_inside", [False, True])
def test_two_steps_give_shares_of_the_whole_run_whether_or_not_a_step_includes_its_pauses(diagnosed, is_inside):
    row = {f"timing_s/{name}": seconds for name, seconds in USUAL.items()} | {"timing_s/step": 100}
    paused = row | {"timing_s/testing": 170, "timing_s/save_checkpoint": 30, "timing_s/step": 100 + 200 * is_inside}
    shares = diagnosed(verl_log([row, paused]))["breakdown"]
    assert list(shares.items())[:3] == [("validation", 0.425), ("update_actor", 0.225), ("gen", 0.2)]
    assert (shares["checkpoint"], sum(shares.values())) == pytest.approx((0.075, 1))


def could_save(diagnosed, settings, **metrics):
    """Return each patch's least and most saving, with their sum under the empty name."""
    lengths = {"prompt_length/mean": 800, "response_length/mean": 200}
    savings = diagnosed(run_of((), scores(0.95) | lengths | metrics, settings=settings))["could_save"]
    return savings and {
        name: (saving["low"], saving["high"]) for name, saving in (savings["patches"] | {"": savings["step"]}).items()
    }


def test_what_each_patch_would_save_is_a_range_and_nothing_is_counted_twice(diagnosed):
    savings, old = could_save(diagnosed, ON_MEGATRON), 0.15
    assert savings["skip"] == pytest.approx((0.3 * 0.95**4 + old, 0.3 * 0.9 + old), abs=1e-4)
    assert savings["prefix"][1] == pytest.approx((0.6 - savings["skip"][1]) * 0.8 * 0.75 * 0.95)
    assert savings["overlap"] == savings["balance"] == (0, None)
    assert savings["skip"][0] < savings[""][0] < savings[""][1] < 0.6
    assert could_save(diagnosed, f"{ON_MEGATRON} a.use_kl_loss=True")["skip"] == pytest.approx((old, old))
    assert could_save(diagnosed, "a.strategy=fsdp2")[""] == (0, 0)
    assert could_save(diagnosed, "")[""][0] == 0


def test_a_patched_run_gets_no_such_estimate(diagnosed):
    assert could_save(diagnosed, "", **{"rlpatch/saved_s/rlpatch": -0.1}) is None
    assert diagnosed(record(patches={"skip": {"state": "applied", "calls": 1}}))["could_save"] is None
    assert diagnosed(record())["could_save"]


@in_a_browser
def test_the_report_draws_the_shares_and_quotes_an_error_as_text(tmp_path):
    error = f"KeyError: {MARKUP[:30]}"
    first = run_of(validation=200, settings=ON_MEGATRON) + death(UPDATE, error)
    with opened(report(tmp_path, first, death(UPDATE, NO_ROOM))) as page:
        assert page.locator(".breakdown meter").evaluate_all("all => all.map(m => m.value)") == [0.5, 0.225, 0.2, 0.075]
        assert page.locator(".verdict").all_inner_texts() == ["Died", "Died"]
        assert error in page.locator(".finding").first.inner_text()
        assert page.locator(".could-save td:first-child").all_inner_texts() == ["skip", "in all"]
        assert page.locator("main img").count() == 0
