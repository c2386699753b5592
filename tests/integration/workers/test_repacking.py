"""`balance` and `pack` where the loss depends on the micro-batches, and where those have a set number of samples."""

import contextlib
import importlib

import pytest
import torch

from rlpatch.batching import state
from tests.harness import forcing
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import (
    ALL_THE_WORK,
    BASE,
    FROZEN,
    LEGACY,
    TOLERANCE,
    UNVERIFIED,
    assert_same_learning,
    by_rows,
    exporter,
    for_actor_and_ref,
    gradient_gap,
    has_entropy,
    layout,
    setting,
    token_budget,
)
from tests.integration.workers.grpo_groups import BALANCING
from tests.integration.workers.micro_batches import UNEVEN, as_they_come, both, trained_on
from tests.support import RELEASE, TRAINER, claimed

pytestmark = claimed("`balance`, `pack` and `overlap`")
slow = pytest.mark.slow
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="a setting of verl's")
only_skyrl = pytest.mark.skipif(TRAINER != "skyrl", reason="a setting of SkyRL's")
only_legacy = pytest.mark.skipif(not LEGACY, reason="verl's workers before 0.8")


SKYRL_KL = ("trainer.algorithm.use_kl_loss=true", "trainer.algorithm.kl_loss_coef=1")
SKYRL_ENTROPY = ("trainer.algorithm.use_entropy_loss=true", "trainer.algorithm.entropy_loss_coef=1")


def actor(*assignments):
    return tuple(setting(f"actor.{assignment}", "") for assignment in assignments)


def without_weights():
    as_they_come()
    formats = importlib.import_module(f"rlpatch.trainers.{TRAINER}.micro_batches")
    (formats.Padded if LEGACY else formats.Dicts).stock_weights = lambda *_: contextlib.nullcontext()
    forcing.allow("repack")


NEED_WEIGHTS = [
    pytest.param((token_budget(250),), marks=only_legacy, id="token-mean"),
    pytest.param(
        (*by_rows(2), *actor("entropy_coeff=1", "kl_loss_coef=1")),
        marks=[only_legacy, has_entropy],
        id="kl and entropy",
    ),
    pytest.param((token_budget(250), *actor("policy_loss.loss_mode=gpg")), marks=[only_legacy, slow], id="gpg"),
    *(
        pytest.param((token_budget(250), *actor(f"loss_agg_mode={mode}")), marks=[only_legacy, slow], id=mode)
        for mode in ("seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
    ),
    pytest.param((token_budget(135), *SKYRL_KL), marks=only_skyrl, id="kl by tokens"),
    pytest.param((*by_rows(1), *SKYRL_KL), marks=[only_skyrl, slow], id="kl by samples"),
    pytest.param((*by_rows(2), *SKYRL_ENTROPY), marks=only_skyrl, id="entropy"),
]


@pytest.mark.parametrize("overrides", NEED_WEIGHTS)
def test_samples_that_move_keep_the_weights_that_stock_gave_them(train, overrides):
    shape = layout(FROZEN, *BASE, *overrides, dp=2)
    stock, patched = both(train, shape, batches=UNEVEN, before=as_they_come)
    assert_same_learning(stock, patched)
    assert [patched.ranks[0].patches[name].state for name in ("balance", "pack")] == ["applied"] * 2
    assert trained_on(patched.ranks[0]) != trained_on(stock.ranks[0])
    unweighted = gradient_gap(stock, train(shape, ALL_THE_WORK | UNVERIFIED, batches=UNEVEN, before=without_weights))
    is_a_plain_sum = overrides[-1].endswith("sum-norm") and RELEASE.version.release < (0, 7)
    if is_a_plain_sum:
        assert unweighted < TOLERANCE
    else:
        assert unweighted > max(2e-3, TOLERANCE)


MOVE_WHOLE = [
    pytest.param(
        actor("policy_loss.loss_mode=kl_cov", "policy_loss.kl_cov_ratio=0.2"),
        0,
        "depends on the others",
        marks=only_verl,
    ),
    pytest.param(BALANCING, 4, "MoE router"),
]


@slow
@pytest.mark.parametrize("batching", [by_rows(2), (token_budget(115),)], ids=["by samples", "by tokens"])
@pytest.mark.parametrize(("overrides", "experts", "reason"), MOVE_WHOLE, ids=["kl_cov", "moe"])
def test_where_no_weight_would_do_micro_batches_move_whole(train, overrides, experts, reason, batching):
    if experts:
        overrides = (*overrides, FROZEN)
    shape = layout(*exporter(experts), *batching, *overrides, dp=2)
    options = {"experts": experts, "batches": UNEVEN, "before": as_they_come}
    stock, patched = both(train, shape, {"logits": False, "overlap": False}, **options)
    assert gradient_gap(stock, patched) < (TOLERANCE if experts else max(TOLERANCE, 1e-3))  # kl_cov needs a real step
    before, after = (sorted(lengths for rank in run.ranks for lengths in trained_on(rank)) for run in (stock, patched))
    assert after == before
    assert patched.ranks[0].patches["balance"].state == "applied"
    if batching == by_rows(2):
        assert sorted(trained_on(patched.ranks[0])) != sorted(trained_on(stock.ranks[0]))
    assert reason in patched.ranks[0].patches["pack"].reason
    forced = train(shape, UNVERIFIED | {"balance": {"force": True}, "pack": {"force": True}}, **options)
    assert gradient_gap(stock, forced) > max(TOLERANCE, 2e-3)


def note_peak(*_):
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(
    "shape",
    [{"dp": 2}, *(pytest.param(shape, marks=slow) for shape in ({"pp": 2}, {"tp": 2}, {"dp": 2, "pp": 2}))],
    ids=str,
)
def test_single_samples_are_packed_within_the_tokens_that_stock_held_at_once(train, shape):
    stock, patched = both(train, layout(FROZEN, *BASE, *by_rows(1), **shape), batches=[make_rollouts(1)])
    assert_same_learning(stock, patched)
    assert len(trained_on(patched.ranks[0])) < (0.9 if "pp" in shape else 0.7) * len(trained_on(stock.ranks[0]))

    def most_at_once(training, held):
        sizes = [list(map(sum, trained_on(rank))) for rank in training.ranks]
        return max(sum(tokens[start : start + held]) for tokens in sizes for start in range(len(tokens)))

    assert most_at_once(patched, 1) <= most_at_once(stock, 1)
    assert patched.ranks[0].patches["pack"].state == "applied"
    assert " ran as " in patched.ranks[0].patches["pack"].reason


@slow
@pytest.mark.parametrize("shape", [{}, {"pp": 2}], ids=str)
def test_packing_single_samples_raises_no_stages_peak(train, shape):
    options = {"batches": [make_rollouts(1, longest=400)], "device": 1 << 32, "after": note_peak}
    stock, patched = (
        train(layout(FROZEN, *by_rows(1), **shape), flags, **options) for flags in (None, ALL_THE_WORK | UNVERIFIED)
    )
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert after.extra <= before.extra


@slow
@pytest.mark.skipif(str(RELEASE) != "verl 0.9.1", reason="one release is enough")
def test_single_samples_are_packed_for_a_virtual_pipeline(train):
    virtual = for_actor_and_ref("megatron.virtual_pipeline_model_parallel_size=2")
    stock, patched = both(train, layout(FROZEN, *by_rows(1), *virtual, pp=2), batches=[make_rollouts(1)])
    assert_same_learning(stock, patched)
    assert len(trained_on(patched.ranks[0])) < len(trained_on(stock.ranks[0]))


@slow
@only_verl
def test_balance_alone_evens_out_the_ranks(train):
    shape = layout(FROZEN, *BASE, *by_rows(2), dp=2)
    options = {"batches": UNEVEN, "before": as_they_come}
    stock = train(shape, **options)
    patched = train(
        shape, ALL_THE_WORK | {"pack": False}, after=lambda *_: state.current().histories["train"].imbalance, **options
    )
    assert_same_learning(stock, patched)
    before, after = patched.ranks[0].extra
    assert after < before


@slow
@pytest.mark.skipif(TRAINER != "verl" or LEGACY, reason="the engines have this loss")
def test_bypass_mode_is_balanced_and_packed(train):
    bypass = actor("policy_loss.loss_mode=bypass_mode", "policy_loss.rollout_correction.rollout_is=token")
    stock, patched = both(train, layout(FROZEN, token_budget(135), *bypass, dp=2), batches=UNEVEN)
    assert_same_learning(stock, patched)
    assert [patched.ranks[0].patches[name].state for name in ("balance", "pack")] == ["applied"] * 2
