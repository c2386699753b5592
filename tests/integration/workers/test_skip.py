"""`skip`: the same gradients from fewer passes, and no shortcut where it would change them."""

import math

import pytest
import torch

from rlpatch.tools.rehearsal import metrics
from tests.harness.rollouts import make_groups
from tests.integration.workers.checks import (
    BASE,
    FROZEN,
    OLDEST,
    SMOOTH,
    TOLERANCE,
    UNVERIFIED,
    assert_same_learning,
    by_rows,
    exporter,
    gradient_gap,
    has_entropy,
    layout,
    setting,
)
from tests.integration.workers.grpo_groups import (
    BALANCING,
    CAPACITY,
    HALF_ZERO_ADVANTAGE,
    LARGE_BUDGET,
    NO_KL,
    ONE_OPTIMIZER_STEP,
    WITH_KL,
    Z_LOSS,
    allowing,
    count_tokens,
    force_dropping,
    fraction_computed,
    outcome_of,
    tokens,
    train_stock_and_patched,
    transformer_settings,
)
from tests.integration.workers.teacher import TEACHER, learn_from_a_teacher
from tests.support import RELEASE, TRAINER, claimed

pytestmark = claimed("`skip` and `prefix`")
slow = pytest.mark.slow
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="a setting of verl's")
needs_placeholders = pytest.mark.skipif(OLDEST, reason="verl 0.5 reads the old log-probs in its loop")


@needs_placeholders
@pytest.mark.parametrize(
    "batching", [(LARGE_BUDGET,), pytest.param(by_rows(2), marks=slow)], ids=["by tokens", "by samples"]
)
def test_it_drops_the_backward_pass_of_zero_advantage_samples_and_the_old_log_prob_pass(train, batching):
    stock, patched = train_stock_and_patched(
        train, layout(SMOOTH, NO_KL, ONE_OPTIMIZER_STEP, *batching, dp=2), {"prefix": False}
    )
    assert_same_learning(stock, patched)
    assert 0.4 < fraction_computed(stock, patched, "training") < 0.6
    # The first batch's log-prob pass, and the zero-advantage half of each batch. Stock has two log-prob passes.
    assert fraction_computed(stock, patched, "forward_only") == pytest.approx((1 + 0.5 + 0.5) / 2, abs=0.07)
    assert "old log-prob pass" in outcome_of(patched, "skip").reason


@only_verl
def test_under_a_kl_loss_it_drops_only_fully_masked_samples_and_says_so(train):
    def mask_every_other_sample():
        from tests.harness.verl import workers

        def masked(rollouts, as_batch=workers._as_batch):
            batch = as_batch(rollouts)
            batch.batch["response_mask"][::2] = 0
            return batch

        workers._as_batch = masked
        count_tokens()

    shape = layout(SMOOTH, *WITH_KL, ONE_OPTIMIZER_STEP, LARGE_BUDGET)
    stock, patched = train_stock_and_patched(train, shape, {"prefix": False}, before=mask_every_other_sample)
    assert_same_learning(stock, patched)
    assert 0.4 < fraction_computed(stock, patched, "training") < 0.6
    assert "fully masked samples (50.0% of all)" in outcome_of(patched, "skip").reason


@needs_placeholders
def test_with_a_lower_sample_the_other_zero_advantage_samples_get_no_forward_pass(train):
    stock, patched = train_stock_and_patched(
        train, layout(SMOOTH, NO_KL, ONE_OPTIMIZER_STEP, LARGE_BUDGET), {"prefix": False, "skip": {"sample": 0.25}}
    )
    assert gradient_gap(stock, patched) < TOLERANCE
    assert fraction_computed(stock, patched, "forward_only") == pytest.approx((1 + 0.125 + 0.125) / 2, abs=0.05)
    for before, after in zip(stock.ranks[0].steps, patched.ranks[0].steps, strict=True):
        name = "actor/entropy" if TRAINER == "verl" else "policy/policy_entropy"
        assert after.metrics[name] == pytest.approx(before.metrics[name], rel=0.02)
        assert all(map(math.isfinite, metrics.comparable(after.metrics).values()))


@pytest.fixture(scope="module", params=[{}, {"balance": False, "skip": {"sample": 0}}], ids=["balanced", "alone"])
def without_any_advantage(train, request):
    """Return a stock and a patched run in whose second batch every sample is zero-advantage."""
    batches = [HALF_ZERO_ADVANTAGE[0], make_groups(2, 40, 12, dead=1), HALF_ZERO_ADVANTAGE[1]]
    job = layout(SMOOTH, NO_KL, LARGE_BUDGET, *BASE, dp=2)
    return train_stock_and_patched(train, job, request.param, batches=batches)


@slow
def test_the_optimizer_still_steps_when_no_sample_has_an_advantage(without_any_advantage):
    stock, patched = without_any_advantage
    assert len(patched.ranks[0].gradients) == 6
    assert not patched.ranks[0].gradients[2].any()
    torch.testing.assert_close(patched.ranks[0].weights, stock.ranks[0].weights, rtol=0, atol=TOLERANCE)


@slow
@pytest.mark.skipif(OLDEST, reason="verl 0.5 trains in bf16, which rounds so small a step away")
def test_momentum_still_moves_the_weights_when_no_sample_has_an_advantage(without_any_advantage):
    _, patched = without_any_advantage
    first, second, _ = (next(iter(weights.values())) for weights in patched.ranks[0].weights)
    assert not torch.equal(first, second)


@slow
@needs_placeholders
def test_several_shuffled_epochs_get_every_old_log_prob_that_they_read(train):
    epochs = ["trainer.update_epochs_per_batch=2"]
    if TRAINER == "verl":
        epochs = [
            setting(f"actor.{assignment}", "") for assignment in ("ppo_epochs=2", "shuffle=True", "data_loader_seed=3")
        ]
    stock, patched = train_stock_and_patched(
        train, layout(SMOOTH, *WITH_KL, LARGE_BUDGET, *epochs, dp=2), {"prefix": False}
    )
    assert_same_learning(stock, patched)


def test_a_kl_term_with_no_weight_is_logged_unless_the_user_turns_it_off(train):
    job = layout(FROZEN, WITH_KL[0], setting("actor.kl_loss_coef=0", "algorithm.kl_loss_coef=0"), *BASE)
    stock, default = train_stock_and_patched(train, job, {"prefix": False})
    assert_same_learning(stock, default)
    assert fraction_computed(stock, default, "training") < 0.6
    flags = UNVERIFIED | {"prefix": False, "skip": {"reference": True}}
    chosen = train(job, flags, batches=HALF_ZERO_ADVANTAGE, before=count_tokens, after=lambda *_: tokens)
    assert gradient_gap(stock, chosen) < TOLERANCE
    assert "the reference pass" in outcome_of(chosen, "skip").reason
    if TRAINER == "skyrl":
        return  # its reference model has workers of its own, so `test_grpo.py` checks that in a whole job
    # The reference pass is one forward pass over every sample, as training is in stock.
    saved = default.ranks[0].extra["forward_only"] - chosen.ranks[0].extra["forward_only"]
    assert saved == pytest.approx(stock.ranks[0].extra["training"], rel=0.05)


ENTROPY = {
    "verl": ("++actor_rollout_ref.actor.entropy_coeff=1",),
    "skyrl": ("trainer.algorithm.use_entropy_loss=true", "trainer.algorithm.entropy_loss_coef=1"),
}[TRAINER]
ZERO_ADVANTAGE_HAS_GRADIENT = [
    pytest.param(WITH_KL, 0, "KL loss", marks=pytest.mark.skipif(OLDEST, reason="bf16 hides so small a KL"), id="kl"),
    pytest.param((NO_KL, *ENTROPY), 0, "entropy bonus", marks=[slow, has_entropy], id="entropy"),
    pytest.param((NO_KL, *BALANCING), 4, "balancing", marks=slow, id="balancing"),
    pytest.param((NO_KL, *Z_LOSS), 4, "z-loss", marks=slow, id="z-loss"),
    # A prompt's copies tie for an expert's last places, so once the weights move, rounding picks the ones to drop.
    pytest.param((NO_KL, FROZEN, *CAPACITY), 4, "capacity", marks=slow, id="capacity"),
    *(
        pytest.param(
            (NO_KL, *(setting(f"actor.policy_loss.{assignment}", "") for assignment in (f"loss_mode={name}", option))),
            0,
            "random numbers" if name == "clip_cov" else "where the advantages are zero",
            marks=[slow, only_verl, pytest.mark.skipif(RELEASE.version.release < least, reason="a later loss")],
            id=name,
        )
        for name, option, least in (
            ("kl_cov", "kl_cov_ratio=0.3", (0, 6)),
            ("clip_cov", "clip_cov_ratio=0.3", (0, 6)),
            ("dro", "dro_beta=1.0", (0, 9)),
        )
    ),
]


@pytest.mark.parametrize(("overrides", "experts", "reason"), ZERO_ADVANTAGE_HAS_GRADIENT)
def test_zero_advantage_samples_are_kept_where_dropping_them_changes_the_gradient(train, overrides, experts, reason):
    job, flags = layout(SMOOTH, *by_rows(8), *exporter(experts), *overrides), UNVERIFIED | {"prefix": False}
    stock, guarded = train_stock_and_patched(train, job, flags, experts=experts)
    forced = train(job, flags, batches=HALF_ZERO_ADVANTAGE, experts=experts, before=force_dropping)
    assert_same_learning(stock, guarded)
    assert gradient_gap(stock, forced) > max(TOLERANCE, 1e-4)
    assert reason in outcome_of(guarded, "skip").reason


@slow
@pytest.mark.skipif(str(RELEASE) != "verl 0.9.1", reason="a feature of the newest verl's")
def test_zero_advantage_samples_are_kept_for_distillation(train):
    def run(flags, then=lambda: None):
        job = layout(FROZEN, NO_KL, *by_rows(8), *TEACHER)
        return train(job, flags, batches=HALF_ZERO_ADVANTAGE[:1], before=lambda: (learn_from_a_teacher(), then()))

    flags = UNVERIFIED | {"prefix": False}
    stock, guarded, forced = run(None), run(flags), run(flags, force_dropping)
    assert gradient_gap(stock, guarded) < TOLERANCE < 1e-2 < gradient_gap(stock, forced)
    assert "distillation_ppo_loss has a gradient" in outcome_of(guarded, "skip").reason


@slow
@needs_placeholders
def test_old_log_probs_are_computed_under_dropout(train):
    job, flags = (
        layout(FROZEN, NO_KL, ONE_OPTIMIZER_STEP, *transformer_settings("hidden_dropout=0.3")),
        UNVERIFIED | {"pack": False, "skip": {"rows": False}},
    )
    stock, guarded = train_stock_and_patched(train, job, flags)
    forced = train(job, flags, batches=HALF_ZERO_ADVANTAGE, before=allowing("reuse_forward"))
    assert gradient_gap(stock, guarded) < TOLERANCE < 1e-2 < gradient_gap(stock, forced)
    assert "dropout" in outcome_of(guarded, "skip").reason


@slow
@needs_placeholders
def test_a_sample_that_meets_later_weights_without_its_old_log_probs_stops_the_job(train):
    from rlpatch.tools.rehearsal.ranks import RankFailedError

    def foresee_wrongly():
        import importlib

        importlib.import_module(f"rlpatch.trainers.{TRAINER}.old_log_probs")._Batch.optimizer_steps = lambda self: [
            list(range(len(self.lengths)))
        ]

    with pytest.raises(RankFailedError, match="later optimizer step than foreseen"):
        train(layout(NO_KL), {}, batches=HALF_ZERO_ADVANTAGE, before=foresee_wrongly)
