"""`prefix`: the same gradients from fewer tokens, and no sharing where it would change them."""

import os

import pytest
import torch

from tests.harness.rollouts import make_conversations
from tests.integration.workers.checks import (
    BASE,
    FROZEN,
    LEGACY,
    OLDEST,
    SMOOTH,
    TOLERANCE,
    UNVERIFIED,
    assert_same_learning,
    by_rows,
    exporter,
    for_actor_and_ref,
    gradient_gap,
    layout,
    setting,
)
from tests.integration.workers.grpo_groups import (
    BALANCING,
    CAPACITY,
    HALF_ZERO_ADVANTAGE,
    LARGE_BUDGET,
    ONE_OPTIMIZER_STEP,
    RECOMPUTE,
    WITH_KL,
    Z_LOSS,
    count_tokens,
    force_sharing,
    fraction_computed,
    outcome_of,
    tokens,
    train_stock_and_patched,
    transformer_settings,
)
from tests.integration.workers.micro_batches import is_real_pass
from tests.support import TRAINER, claimed

pytestmark = claimed("`skip` and `prefix`")
slow = pytest.mark.slow
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="a setting of verl's")


@slow
@pytest.mark.parametrize(
    ("overrides", "experts", "reason"),
    [
        (BALANCING, 4, "balancing"),
        (Z_LOSS, 4, "z-loss"),
        (CAPACITY, 4, "capacity"),
        (transformer_settings("hidden_dropout=0.1"), 0, "dropout"),
    ],
    ids=["balancing", "z-loss", "capacity", "dropout"],
)
def test_prefixes_are_not_shared_where_that_changes_the_gradient(train, overrides, experts, reason):
    def seeded(then):
        return lambda: (torch.manual_seed(0), then())

    job, flags = (
        layout(FROZEN, *by_rows(16), *exporter(experts), *overrides),
        UNVERIFIED | {"skip": False, "pack": False},
    )
    stock, guarded = train_stock_and_patched(train, job, flags, experts=experts, before=seeded(count_tokens))
    forced = train(job, flags, batches=HALF_ZERO_ADVANTAGE, experts=experts, before=seeded(force_sharing))
    assert gradient_gap(stock, guarded) < TOLERANCE
    assert gradient_gap(stock, forced) > max(TOLERANCE, 1e-4)
    assert reason in outcome_of(guarded, "prefix").reason


VIRTUAL = for_actor_and_ref("megatron.virtual_pipeline_model_parallel_size=2")
FEATURES = [
    pytest.param(RECOMPUTE, {"tp": 2}, 0, id="recomputation"),
    pytest.param(RECOMPUTE, {"pp": 2}, 0, id="recomputation in a pipeline"),
    pytest.param((), {}, 4, id="experts"),
    pytest.param(
        VIRTUAL, {"pp": 2}, 0, marks=pytest.mark.skipif(TRAINER != "verl" or LEGACY, reason="verl"), id="virtual"
    ),
]


@slow
@pytest.mark.parametrize(("overrides", "shape", "experts"), FEATURES)
def test_prefix_is_exact_beside_other_features(train, overrides, shape, experts):
    stock, patched = train_stock_and_patched(
        train,
        layout(SMOOTH, *WITH_KL, LARGE_BUDGET, *exporter(experts), *overrides, **shape),
        {"skip": False},
        experts=experts,
    )
    assert_same_learning(stock, patched)
    assert fraction_computed(stock, patched, "training") < 0.8


def test_the_turns_of_a_conversation_are_computed_once(train):
    job = layout(FROZEN, *WITH_KL, ONE_OPTIMIZER_STEP, LARGE_BUDGET, *BASE)
    stock, patched = train_stock_and_patched(train, job, {"skip": False}, batches=[make_conversations(0, turn=8)])
    assert_same_learning(stock, patched)
    assert fraction_computed(stock, patched, "training") == pytest.approx(0.4, abs=0.03)  # 8 of 2 + 4 + 6 + 8


def count_queries():
    """Count the queries that reach the attention kernel, beside `count_tokens`."""
    from rlpatch.tools.rehearsal.cpu.kernels import attention

    def counted(query, *args, forward=attention.forward):
        tokens["queries"] = tokens.get("queries", 0) + len(query) * is_real_pass()
        return forward(query, *args)

    attention.forward = counted
    count_tokens()


def refuse_the_mask():
    from transformer_engine.pytorch import DotProductAttention

    def forward(*args, original=DotProductAttention.forward, **kwargs):
        if "bottom_right" in kwargs["attn_mask_type"]:
            raise ValueError("No dot product attention backend is available for the provided inputs.")
        return original(*args, **kwargs)

    DotProductAttention.forward = forward
    count_queries()


SELECTIVE = transformer_settings(
    "recompute_granularity=selective", "recompute_method=null", "recompute_num_layers=null"
)


@pytest.mark.parametrize(
    ("overrides", "before", "is_shared"),
    [
        pytest.param((), count_queries, True, id="FlashAttention"),
        pytest.param(transformer_settings("attention_backend=fused"), count_queries, True, marks=slow, id="cuDNN"),
        pytest.param(transformer_settings("window_size=[16,0]"), count_queries, True, marks=slow, id="a window"),
        pytest.param(SELECTIVE, count_queries, True, marks=slow, id="selective recomputation"),
        pytest.param((), refuse_the_mask, False, marks=slow, id="refused"),
    ],
)
def test_a_shared_tokens_query_is_computed_once_unless_the_backend_refuses(train, overrides, before, is_shared):
    job = layout(FROZEN, *WITH_KL, ONE_OPTIMIZER_STEP, LARGE_BUDGET, *BASE, *overrides)
    stock, patched = train_stock_and_patched(
        train, job, {"skip": False}, before=before, batches=HALF_ZERO_ADVANTAGE[:1]
    )
    assert_same_learning(stock, patched)
    assert fraction_computed(stock, patched, "training") < 0.55
    assert (fraction_computed(stock, patched, "queries") < 0.7) == is_shared


@slow
def test_a_mixer_that_is_not_plain_attention_gets_the_samples_whole(train):
    def as_if_latent():
        from rlpatch.trainers.megatron import sharing

        sharing._is_plain_attention = lambda _: False
        count_tokens()

    stock, patched = train_stock_and_patched(
        train,
        layout(SMOOTH, *WITH_KL, ONE_OPTIMIZER_STEP, LARGE_BUDGET, *BASE, tp=2),
        {"skip": False},
        before=as_if_latent,
    )
    assert_same_learning(stock, patched)
    assert fraction_computed(stock, patched, "training") < 0.6


@pytest.mark.parametrize("shape", [{"dp": 2}, pytest.param({"pp": 2}, marks=slow)], ids=str)
def test_a_mismatch_on_first_use_turns_prefix_off_on_every_rank(train, shape):
    def break_rank_1():
        from rlpatch.trainers.megatron import sharing

        if os.environ["RANK"] == "1":
            take = sharing._take  # in bf16, so small a model hides a mere shift within the tolerance
            sharing._take = lambda tokens, positions: take(tokens, positions.roll(1)) * (-1 if OLDEST else 1)
        count_tokens()

    stock, patched = train_stock_and_patched(
        train, layout(FROZEN, *WITH_KL, LARGE_BUDGET, *BASE, **shape), before=break_rank_1
    )
    assert_same_learning(stock, patched)
    for rank in patched.ranks:
        assert rank.patches["prefix"].state == "unsupported"
        assert "check on first use changed the log-probs" in rank.patches["prefix"].reason


@slow
@only_verl
def test_regroup_keeps_each_prompts_samples_in_one_optimizer_step(train):
    job = layout(FROZEN, *WITH_KL, LARGE_BUDGET, *BASE, setting("actor.ppo_mini_batch_size=2", ""), dp=2)
    scattered, together = (
        train_stock_and_patched(train, job, {"prefix": {"regroup": regroup}}) for regroup in (False, True)
    )
    assert gradient_gap(*scattered) < TOLERANCE < gradient_gap(*together)
    assert fraction_computed(*together, "training") < 0.9 * fraction_computed(*scattered, "training")
