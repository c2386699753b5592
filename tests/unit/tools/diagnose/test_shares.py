"""Where a run's time goes, and what rlpatch would save of it."""

import pytest

from tests.unit.tools.diagnose.browser import opened
from tests.unit.tools.diagnose.simulated import logged_rows, record, skyrl_console, skyrl_lines, verl_log, write_record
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


def found(result, kind):
    return next((finding for finding in result["findings"] if finding["kind"] == kind), None)


def saving(seconds_at, steps=20, first=1):
    """Return a log of steps of 100 s, some of which also save."""
    row = {f"timing_s/{name}": seconds for name, seconds in USUAL.items()}
    saves = (seconds_at.get(number, 0) for number in range(first, first + steps))
    rows = (
        row | {"timing_s/step": 100 + save} | ({"timing_s/save_checkpoint": save} if save else {}) for save in saves
    )
    return verl_log(rows, first)


def test_slow_checkpoints_are_a_fault_in_a_log_and_in_a_record(diagnosed, tmp_path):
    finding = found(diagnosed(saving(dict.fromkeys((5, 10, 15, 20), 500))), "slow_checkpoint")
    assert (finding["fault"], finding["share"]) == (True, 0.5)
    assert "save_freq" in finding["fix"]
    rows = logged_rows(12, phases=lambda number: {} if number % 4 else {"save_checkpoints": 60.0})
    result = diagnosed(write_record(tmp_path / "run", rows))
    assert found(result, "slow_checkpoint")["share"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    "seconds_at",
    [dict.fromkeys((5, 10, 15, 20), 60), {20: 2000}, {5: 20, 10: 3000, 15: 20, 20: 20}],
    ids=["quick", "only at the end", "one stall"],
)
def test_other_saves_are_not_slow_checkpoints(diagnosed, seconds_at):
    assert not found(diagnosed(saving(seconds_at)), "slow_checkpoint")


def test_one_save_is_no_fault_since_the_next_may_be_far_off(diagnosed):
    assert not found(diagnosed(saving({500: 2000}, first=499)), "slow_checkpoint")["fault"]


@pytest.mark.parametrize("fault", [{"update_weights": 200}, {"reward": 200}])
def test_another_fault_does_not_hide_validation(diagnosed, fault):
    finding = found(diagnosed(run_of(fault, validation=60)), "validation")
    assert (finding["fault"], finding["share"]) == (False, pytest.approx(1 / 11))
    assert not found(diagnosed(run_of(fault, validation=20)), "validation")


def test_a_run_that_learns_nothing_does_not_make_validation_large(diagnosed):
    result = diagnosed(run_of((), {"actor/grad_norm": 0.0}, validation=20))
    assert [finding["kind"] for finding in result["findings"]] == ["no_gradient"]


def test_the_only_validation_counts_if_the_job_died_after_it(diagnosed):
    text = run_of(steps=2, validation=200)
    assert found(diagnosed(text + death(UPDATE, NO_ROOM)), "validation")["share"] == 0.5
    assert not found(diagnosed(text), "validation")


def test_a_log_prob_pass_as_slow_as_the_update_is_named(diagnosed):
    finding = found(diagnosed(run_of({"gen": 10, "old_log_prob": 45}, {"perf/mfu/actor": 0.03})), "slow_log_probs")
    assert (finding["fault"], finding["phase"], finding["share"]) == (True, "old_log_prob", pytest.approx(0.3))
    assert "3.0%" in finding["message"]
    assert not found(diagnosed(run_of({"old_log_prob": 25})), "slow_log_probs")


def test_a_slow_reference_may_be_a_teacher(diagnosed):
    assert not found(diagnosed(run_of({"ref": 60})), "slow_log_probs")
    assert not found(diagnosed(run_of({"ref": 60}, {"actor/kl_loss": 0.01})), "slow_log_probs")["fault"]


@pytest.mark.parametrize(("kl", "seconds", "is_slow"), [(0, 36, True), (0.01, 36, False), (0.01, 72, True)])
def test_skyrl_times_the_reference_with_the_policy(diagnosed, kl, seconds, is_slow):
    timers = {"generate": 20, "fwd_logprobs_values_reward": seconds, "policy_train": 40, "step": 60 + seconds}
    row = {f"timing/{name}": value for name, value in timers.items()} | {
        "policy/policy_loss": 1,
        "policy/policy_kl": kl,
    }
    assert bool(found(diagnosed(skyrl_console([row] * 5)), "slow_log_probs")) == is_slow


@pytest.mark.parametrize("metric", ["rlpatch/skipped/tokens", "rlpatch/shared/tokens"])
def test_an_update_that_a_patch_shortened_does_not_make_log_probs_slow(diagnosed, metric):
    assert not found(diagnosed(run_of({"old_log_prob": 45}, {metric: 0.6})), "slow_log_probs")
    assert found(diagnosed(run_of({"old_log_prob": 45}, {metric: 0.05})), "slow_log_probs")


def test_a_patched_log_without_counts_does_not_judge_log_probs(diagnosed):
    assert not found(diagnosed("rlpatch:   skip: it acts\n" + run_of({"old_log_prob": 45})), "slow_log_probs")


@pytest.mark.parametrize("count", ["skipped_tokens", "shared_tokens"])
@pytest.mark.parametrize(("tokens", "is_slow"), [(0, True), (3000, False)])
def test_a_record_has_what_the_patches_left_out_from_its_ranks(diagnosed, tmp_path, count, tokens, is_slow):
    rows = logged_rows(8, phases=lambda _: {"old_log_prob": 8.0}, counts={count: tokens})
    assert bool(found(diagnosed(write_record(tmp_path / "run", rows)), "slow_log_probs")) == is_slow


@pytest.mark.parametrize(
    ("settings", "metrics"),
    [
        ("algorithm.use_kl_in_reward=True", {}),
        ("", {"actor/reward_kl_penalty": -0.002}),
        ("", {"critic/rewards/mean": 0.93}),
    ],
)
def test_a_kl_reward_leaves_no_dead_rows(diagnosed, settings, metrics):
    result = diagnosed(run_of((), scores(0.95) | metrics, settings=f"{ON_MEGATRON} {settings}"))
    assert result["findings"] == []
    assert result["could_save"]["patches"]["skip"]["high"] == 0
    without = run_of((), scores(0.95) | {"critic/rewards/mean": 0.95}, settings="algorithm.use_kl_in_reward=False")
    assert found(diagnosed(without), "dead_rows")


def passing(rewards, *timers):
    """Return SkyRL's timer lines for steps that log these rewards: pass@8, the mean and the mean positive reward."""
    names = ("avg_pass_at_8", "avg_raw_reward", "mean_positive_reward")
    line = ", ".join(f"reward/{name}: {value}" for name, value in zip(names, rewards, strict=False))
    return 4 * skyrl_lines("Started: 'step'", ("generate", 50), line, *timers, ("policy_train", 50), ("step", 100))


@pytest.mark.parametrize(
    ("rewards", "is_certain"),
    [
        ((0.2, 0.05, 0.05), True),
        ((0.2, -0.9, 0.05), True),
        ((0.2, -0.4, 0.05), False),
        ((0.2, 0.5), False),
        ((0.2,), False),
    ],
    ids=["0 or 1", "-1 or 1", "penalties", "above 1", "no mean"],
)
def test_a_low_pass_at_k_shows_dead_rows_whatever_the_rewards(diagnosed, rewards, is_certain):
    finding = found(diagnosed(passing(rewards)), "dead_rows")
    assert finding["share"] == pytest.approx(0.4)
    assert "80% of the groups" in finding["message"]
    assert ("It is less if" not in finding["message"]) == is_certain


def test_a_high_pass_at_k_or_a_kl_reward_shows_none(diagnosed):
    assert diagnosed(passing((0.9, -0.2, 0.4)))["findings"] == []
    assert diagnosed(passing((0.2, 0.05, 0.05), ("apply_reward_kl_penalty", 0.1)))["findings"] == []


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
    savings = could_save(diagnosed, ON_MEGATRON)
    for end in (0, 1):
        assert sum(saving[end] or 0 for name, saving in savings.items() if name) == pytest.approx(savings[""][end])
    assert savings["skip"][0] > savings["prefix"][1] > 0.05
    assert (savings["overlap"], savings["balance"], savings["recompute"]) == ((0, None), (0, 0), (0, 0))
    assert 0.4 < savings[""][0] < savings[""][1] < 0.6
    for ruled_out in ("a.use_kl_loss=True", "algorithm.filter_groups.enable=True"):
        assert could_save(diagnosed, f"{ON_MEGATRON} {ruled_out}")["skip"] == pytest.approx((0.14, 0.14), abs=0.02)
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
