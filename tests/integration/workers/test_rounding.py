"""`skip`, `prefix` and `verify` in bf16 under GSPO's narrow clip, where rounding depends on the micro-batch's shape."""

import pytest
import torch

from rlpatch.batching.old_log_probs import OldLogProbs
from rlpatch.tools.rehearsal.cpu.kernels import gemm
from tests.harness.rollouts import make_groups
from tests.integration.workers import planted
from tests.integration.workers.checks import BF16, FROZEN, by_rows, gradient_gap, layout, setting
from tests.integration.workers.grpo_groups import (
    HALF_ZERO_ADVANTAGE,
    NO_KL,
    ONE_OPTIMIZER_STEP,
    count_tokens,
    fraction_computed,
    outcome_of,
    train_stock_and_patched,
    transformer_settings,
)
from tests.support import NEWEST, TRAINER

pytestmark = pytest.mark.skipif(not NEWEST, reason="older releases lack some of GSPO's settings")
GSPO = {
    "verl": ("policy_loss.loss_mode=gspo", "clip_ratio_low=3e-4", "clip_ratio_high=4e-4"),
    "skyrl": ("policy_loss_type=gspo", "eps_clip_low=3e-4", "eps_clip_high=4e-4", "loss_reduction=sequence_mean"),
}[TRAINER]
CLIPPED = "actor/pg_clipfrac" if TRAINER == "verl" else "policy/loss_metrics/clip_ratio"
# Stock's log-prob pass then has the micro-batches of its training pass, so its first ratio is exactly 1.
SAME_MICRO_BATCHES = ("rollout.log_prob_use_dynamic_bsz=False", "rollout.log_prob_micro_batch_size_per_gpu=8")
JOB = (
    *(FROZEN, NO_KL, ONE_OPTIMIZER_STEP, *by_rows(8), *BF16),
    *(setting(f"actor.{option}", f"algorithm.{option}") for option in GSPO),
    *(setting(option, "") for option in SAME_MICRO_BATCHES if TRAINER == "verl"),
)
ROUNDING = 0.05  # of the largest gradient


@pytest.fixture(autouse=True)
def _rounds_by_shape(monkeypatch):
    monkeypatch.setenv(gemm.ROUNDS_BY_SHAPE_VARIABLE, "1")


def most_clipped(run):
    return max(step.metrics[CLIPPED] for step in run.ranks[0].steps)


@pytest.mark.parametrize("skips_old_log_probs", [False, True])
def test_no_sample_is_clipped_that_stock_leaves_alone(train, skips_old_log_probs):
    flags = {"skip": {"old_log_probs": skips_old_log_probs}}
    stock, patched = train_stock_and_patched(train, layout(*JOB), flags)

    assert most_clipped(stock) == most_clipped(patched) == 0
    assert gradient_gap(stock, patched) < ROUNDING
    assert fraction_computed(stock, patched, "training") < 0.4  # so both `skip` and `prefix` have acted


def test_repacking_alone_would_clip_samples(train):
    def forget_the_log_probs():
        OldLogProbs.remember = lambda *_: None
        count_tokens()

    flags = {"skip": {"old_log_probs": False}}
    stock, patched = train_stock_and_patched(train, layout(*JOB), flags, before=forget_the_log_probs)

    print(f"{most_clipped(patched):.2f} clipped, and a gap of {gradient_gap(stock, patched):.2f}")
    assert most_clipped(patched) > 0.05
    assert gradient_gap(stock, patched) > 2 * ROUNDING


@pytest.mark.parametrize("response", [2, 12])
def test_verify_and_the_probe_pass_a_sound_model_even_on_short_answers(train, response):
    batches = [make_groups(seed, prompt=40, response=response, dead=0.5) for seed in range(2)]
    run = train(layout(*JOB, dp=2), {}, batches=batches)

    assert run.report["verify"]["verdict"] == "equal"
    assert {outcome_of(run, name).state for name in ("skip", "prefix")} == {"applied"}
    print(run.report["verify"])


def test_slight_dropout_is_not_taken_for_rounding(train):
    job = layout(*JOB, *transformer_settings("hidden_dropout=0.002"))
    stock, patched = train_stock_and_patched(train, job, before=lambda: torch.manual_seed(0))

    assert most_clipped(stock) == most_clipped(patched) > 0
    assert gradient_gap(stock, patched) < ROUNDING


def test_verify_still_finds_a_fault(train):
    run = train(layout(*JOB, dp=2), {}, batches=HALF_ZERO_ADVANTAGE, before=planted.overstate_prefixes)

    assert (run.report["verify"]["verdict"], run.report["verify"]["patches"]) == ("differs", ["prefix"])
