"""Runs that keep their speed and learn nothing, or the wrong thing."""

import pytest

from tests.unit.tools.diagnose.simulated import logged_rows, skyrl_console, skyrl_lines, verl_log, write_record
from tests.unit.tools.diagnose.test_shares import found, run_of

PROBABILITY, LOG_PROB = "training/rollout_probs_diff_mean", "policy/rollout_train_logprobs_abs_diff_mean"


def verl(rows):
    return verl_log({"timing_s/step": 60} | row for row in rows)


def skyrl(rows):
    return skyrl_console({"timing/step": 60} | row for row in rows)


def gaps(metric, *values):
    return [{metric: value} for value in values]


@pytest.mark.parametrize(
    ("log", "metric", "usual", "odd", "broken"),
    [
        (verl, PROBABILITY, 0.004, 0.015, 0.12),
        (verl, "rollout_corr/kl", 0.001, 0.02, 0.8),
        (skyrl, LOG_PROB, 0.03, 0.07, 0.6),
        (skyrl, "policy/minibatch_rollout_logprobs_abs_diff_mean", 0.07, 0.15, 0.6),
    ],
)
def test_a_gap_between_engine_and_trainer_is_judged_by_its_own_measure(diagnosed, log, metric, usual, odd, broken):
    quiet, note, fault = (
        found(diagnosed(log(gaps(metric, *[gap] * 6))), "rollout_mismatch") for gap in (usual, odd, broken)
    )
    assert (quiet, note["fault"], fault["fault"], fault["evidence"]["gap"]) == (None, False, True, broken)
    assert "same model" in fault["fix"]


def test_a_gap_that_opens_later_points_to_the_weight_sync_and_a_spike_is_quiet(diagnosed):
    finding = found(diagnosed(verl(gaps(PROBABILITY, *[0.004] * 20, 0.1, 0.1, 0.1))), "rollout_mismatch")
    assert (finding["fault"], finding["at"]) == (True, [21])
    assert "stopped getting" in finding["fix"]
    for values in ((0.004, 0.3, 0.004, 0.004), (0.004, 0.3), (0.004, "nan", "nan", "nan")):
        assert not found(diagnosed(verl(gaps(PROBABILITY, *values))), "rollout_mismatch")


@pytest.mark.parametrize("sign", ["fully_async/trainer/idle_ratio", "training/off_policy/trajectory_staleness/mean"])
def test_stale_samples_are_allowed_a_wider_gap(diagnosed, sign):
    assert not found(diagnosed(verl([{PROBABILITY: 0.025, sign: 0.1}] * 6)), "rollout_mismatch")
    assert found(diagnosed(verl([{PROBABILITY: 0.2, sign: 0.1}] * 6)), "rollout_mismatch")["fault"]


def test_a_mismatch_comes_before_a_fault_that_only_costs_time(diagnosed):
    kinds = [finding["kind"] for finding in diagnosed(run_of({"reward": 300}, {PROBABILITY: 0.2}))["findings"]]
    assert kinds == ["rollout_mismatch", "reward_time"]


def step(norm, advantage, **more):
    return {"actor/grad_norm": norm, "critic/advantages/max": advantage, "critic/advantages/min": -advantage} | more


LEARNS, EMPTY = step(0.3, 1.5), step(0.0, 0.0)
CUT_OFF = {"generate/min_num_tokens": 512, "generate/max_num_tokens": 512, "loss/avg_raw_advantages_abs": 0}


@pytest.mark.parametrize(
    ("text", "first", "advice"),
    [
        (verl([EMPTY | {"response_length/clip_ratio": 1.0}] * 8), 1, "max_response_length"),
        (skyrl([CUT_OFF | {"policy/grad_norm": 0}] * 8), 1, "max_generate_length"),
        (verl([LEARNS] * 12 + [EMPTY] * 6), 13, "reward function"),
        (verl([EMPTY] * 18 + [LEARNS, EMPTY]), 1, "reward function"),
        (verl([step(0.01, 0.0) | {"actor/kl_loss": 0.02}] * 8), 1, "reward function"),
        (verl([step(0.0, 1.5)] * 8), 1, "loss mask"),
        (verl([{"critic/score/min": 0.0, "critic/score/max": 0.0}] * 8), 1, "reward function"),
        (8 * skyrl_lines(("policy_train", 5), ("step", 5), "{'policy_loss': 0.0, 'grad_norm': 0.0}"), 1, "loss mask"),
    ],
    ids=["cut off", "cut off on SkyRL", "later", "nearly all", "only KL", "masked", "only scores", "SkyRL's timers"],
)
def test_a_run_without_a_gradient_is_a_fault(diagnosed, text, first, advice):
    finding = found(diagnosed(text), "no_gradient")
    assert (finding["fault"], finding["at"]) == (True, [first])
    assert advice in finding["fix"]


@pytest.mark.parametrize(
    "rows",
    [
        [EMPTY] * 8 + [LEARNS] * 8,
        [LEARNS] * 12 + [EMPTY] * 2,
        [LEARNS, EMPTY, EMPTY] * 8 + [EMPTY] * 4,
        [step(0.7, 0.0)] * 8,
        [step(0.001, 1.5)] * 8 + [step(0.0, 1.5)] * 8,
        [LEARNS | {"response_length/clip_ratio": 1.0}] * 8,
    ],
    ids=["recovers", "two steps", "small batches", "distillation", "rounded", "cut off but learning"],
)
def test_steps_without_a_gradient_can_be_harmless(diagnosed, rows):
    assert not found(diagnosed(verl(rows)), "no_gradient")


def test_a_record_holds_both(diagnosed, tmp_path):
    result = diagnosed(write_record(tmp_path / "run", logged_rows(8, lambda _: EMPTY | {LOG_PROB: 0.9})))
    assert [finding["kind"] for finding in result["findings"]] == ["no_gradient", "rollout_mismatch"]
