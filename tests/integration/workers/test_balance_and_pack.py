import re
from dataclasses import replace

import pytest

from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import (
    BASE,
    FROZEN,
    INDEPENDENT_LOSS,
    LEGACY,
    OLDEST,
    TOLERANCE,
    assert_every_patch_ran,
    assert_same_learning,
    differing_metrics,
    for_actor_and_ref,
    gradient_gap,
    layout,
    setting,
    token_budget,
)
from tests.integration.workers.micro_batches import both, micro_batches, trained_on, watch_micro_batches
from tests.integration.workers.test_repacking import as_they_come
from tests.support import RELEASE, TRAINER, claimed

pytestmark = claimed("`balance`, `pack` and `overlap`")
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="a setting of verl's")
only_skyrl = pytest.mark.skipif(TRAINER != "skyrl", reason="a setting of SkyRL's")
not_legacy = pytest.mark.skipif(LEGACY, reason="the legacy workers' loss depends on the packing")
BUDGET = 135
# Before 0.9, verl's own partition of so few samples is already even.
WATCH_UNEVEN = as_they_come if TRAINER == "verl" and RELEASE.version.release < (0, 9) else watch_micro_batches


@pytest.mark.parametrize(
    "shape",
    [{"dp": 2}, *(pytest.param(s, marks=pytest.mark.slow) for s in ({"pp": 2}, {"tp": 2}, {"dp": 2, "pp": 2}))],
    ids=str,
)
def test_with_every_default_the_gradients_are_the_same(train, shape):
    stock, patched = both(
        train, layout(FROZEN, token_budget(BUDGET), *BASE, *INDEPENDENT_LOSS, **shape), before=WATCH_UNEVEN
    )
    print("gradient gap", gradient_gap(stock, patched))
    assert_same_learning(stock, patched)
    assert_every_patch_ran(patched)
    if "dp" in shape:
        assert trained_on(patched.ranks[0]) != trained_on(stock.ranks[0])
    assert patched.ranks[0].patches["balance"].state == ("applied" if "dp" in shape else "not_needed")


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "skyrl" or RELEASE.version.release < (0, 5), reason="a loss of SkyRL 0.5's")
def test_the_reinforce_loss_is_regrouped(train):
    stock, patched = both(
        train, layout(FROZEN, token_budget(BUDGET), "trainer.algorithm.policy_loss_type=reinforce", dp=2)
    )
    assert_same_learning(stock, patched)
    assert [patched.ranks[0].patches[name].state for name in ("balance", "pack")] == ["applied"] * 2


def imbalance(training):
    after, before = map(float, re.findall(r"\d\.\d+", training.ranks[0].patches["balance"].reason))
    return before, after


def slowest_ranks_tokens(training):
    """With one micro-batch in each optimizer step."""
    by_step = zip(*([sum(lengths) for lengths in trained_on(rank)] for rank in training.ranks), strict=True)
    return sum(map(max, by_step))


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((), id="plain"),
        pytest.param(
            (setting("actor.shuffle=True", ""), setting("actor.data_loader_seed=3", "")), marks=only_verl, id="shuffled"
        ),
        pytest.param(
            tuple(
                setting(text, "") for text in ("actor.shuffle=True", "actor.data_loader_seed=3", "actor.ppo_epochs=2")
            ),
            marks=[only_verl, pytest.mark.slow],
            id="shuffled epochs",
        ),
        pytest.param(("trainer.algorithm.use_kl_loss=true",), marks=only_skyrl, id="kl"),
    ],
)
def test_each_step_keeps_its_rows_and_the_slowest_rank_gets_less(train, overrides):
    whole = (setting("actor.use_dynamic_bsz=False", "micro_train_batch_size_per_gpu=8"),)
    whole += (setting("actor.ppo_micro_batch_size_per_gpu=8", ""),) * (TRAINER == "verl")
    shape = layout(FROZEN, *INDEPENDENT_LOSS, *whole, *overrides, dp=2)
    batches = [make_rollouts(2 if WATCH_UNEVEN is as_they_come else 1)]  # uneven in both optimizer steps
    stock, patched = both(train, shape, {"balance": {"cost": "tokens"}}, batches=batches, before=WATCH_UNEVEN)
    assert_same_learning(stock, patched)
    before, after = imbalance(patched)
    assert slowest_ranks_tokens(patched) < slowest_ranks_tokens(stock)
    assert after < min(before, 1.03)


@only_skyrl
def test_a_mini_batch_that_does_not_divide_is_balanced_around_its_padding(train):
    def cut_unevenly():
        from tests.harness.skyrl import workers

        as_batch = workers._as_batch
        workers._as_batch = lambda rollouts, _: as_batch(rollouts, 15)

    shape = layout(FROZEN, "trainer.recompute_old_logprobs_per_minibatch=false", dp=2)
    stock, patched = both(train, shape, batches=[make_rollouts(1, rows=30)], before=cut_unevenly)
    assert_same_learning(stock, patched)
    before, after = imbalance(patched)
    assert after < before


def test_only_stock_overflows_the_budget_once_padding_counts(train):
    shape = layout(FROZEN, token_budget(113), tp=2)
    rows = make_rollouts(0)
    sevens = replace(rows, prompts=[row[:4] for row in rows.prompts], responses=[row[:3] for row in rows.prompts])
    stock, patched = both(train, shape, {}, batches=[sevens])  # 16 rows of 7, or of 8

    def fullest(training):
        return max(map(sum, trained_on(training.ranks[0])))

    assert fullest(patched) <= 113 < fullest(stock)


@not_legacy
def test_a_sequence_over_the_budget_is_alone_and_warned_about_once(train, capfd):
    stock = train(layout(FROZEN), steps=1)
    patched = train(
        layout(FROZEN, token_budget(60)), {}, steps=1, before=watch_micro_batches, after=lambda *_: micro_batches
    )
    assert gradient_gap(stock, patched) < TOLERANCE  # stock's metrics are those of another budget
    over = [
        [length for length in lengths if length > 1] for lengths in trained_on(patched.ranks[0]) if sum(lengths) > 75
    ]
    assert {len(lengths) for lengths in over} == {1}
    assert capfd.readouterr().err.count("exceeds the budget of 60") == 1


@pytest.mark.slow
@pytest.mark.skipif(str(RELEASE) != "verl 0.9.1", reason="one release is enough")
def test_a_virtual_pipeline_gets_a_multiple_of_its_stages(train):
    virtual = for_actor_and_ref("megatron.virtual_pipeline_model_parallel_size=2")
    stock, patched = both(train, layout(FROZEN, token_budget(BUDGET), *virtual, pp=2))
    assert_same_learning(stock, patched)
    assert len(trained_on(patched.ranks[0])) % 4 == 0
    assert max(map(sum, trained_on(patched.ranks[0]))) <= BUDGET


@pytest.mark.slow
@claimed("FSDP and FSDP2 workers")
def test_fsdp_logs_what_stock_logs_unless_it_is_forced_to_balance_and_pack(train):
    loss = "++actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean"
    shape = layout(*for_actor_and_ref("strategy=fsdp2"), FROZEN, loss, token_budget(BUDGET), dp=2)
    forced = {name: {"force": True} for name in ("balance", "pack")}
    stock, careful, patched = (train(shape, flags, steps=1) for flags in (None, {"logits": False}, forced))
    assert differing_metrics(stock, careful) == {} != differing_metrics(stock, patched)
    assert gradient_gap(stock, patched) < 3e-2  # verl runs FSDP's forward pass in bf16
    assert [patched.ranks[0].patches[name].state for name in ("balance", "pack")] == ["applied"] * 2


def mask_some_rows():
    from tests.harness.verl import workers

    def masked(rollouts, as_batch=workers._as_batch):
        batch = as_batch(rollouts)
        batch.batch["response_mask"][MASKED] = 0
        return batch

    workers._as_batch = masked


MASKED = [1]  # a short row, which shares its micro-batch. Only one rank's rows show it
FSDP_BY_TOKENS = (
    *for_actor_and_ref("strategy=fsdp2"),
    setting("actor.use_dynamic_bsz=True", ""),
    token_budget(200),
    # verl runs FSDP in bf16, where packing the log-prob passes would round differently.
    *(setting(f"{role}.log_prob_use_dynamic_bsz=False", "") for role in ("rollout", "ref")),
)


@pytest.mark.slow
@pytest.mark.skipif(not LEGACY or OLDEST, reason="only the legacy workers from 0.6 leave such rows out")
def test_under_fsdp_a_batch_with_a_fully_masked_row_is_left_alone_unless_forced(train):
    name, shape = "pack", layout(FROZEN, *INDEPENDENT_LOSS, *FSDP_BY_TOKENS, dp=2)
    flags = (None, {"logits": False}, {"logits": False, name: {"force": True}})
    stock, careful, forced = (
        train(shape, chosen, batches=[make_rollouts(1)], before=mask_some_rows) for chosen in flags
    )
    assert gradient_gap(stock, careful) < TOLERANCE
    assert gradient_gap(stock, forced) > 5e-3  # rounding in bf16 alone gives 2e-3
    assert [rank.patches[name].state for rank in careful.ranks] == ["unsupported"] * 2
    assert any("fully masked rows" in rank.patches[name].reason for rank in careful.ranks)


@pytest.mark.slow
@pytest.mark.skipif(not LEGACY or OLDEST, reason="only the legacy workers from 0.6 leave such rows out")
def test_on_megatron_the_rows_beside_a_fully_masked_one_keep_their_weights(train):
    shape = layout(FROZEN, *INDEPENDENT_LOSS, dp=2)
    stock, careful = (train(shape, chosen, batches=[make_rollouts(1)], before=mask_some_rows) for chosen in (None, {}))
    assert_same_learning(stock, careful)
    assert [careful.ranks[0].patches[name].state for name in ("balance", "pack")] == ["applied"] * 2


@only_verl
def test_verls_own_planner_gives_the_same_plan_on_plain_numbers(workers):
    import torch
    from verl.utils import seqlen_balancing

    import rlpatch

    costs = torch.randint(1, 10**9, (64,), generator=torch.Generator().manual_seed(0))
    stock = seqlen_balancing.get_seqlen_balanced_partitions(costs, 8, True)
    seen, plan = [], seqlen_balancing.karmarkar_karp
    rlpatch.apply(timing=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seqlen_balancing, "karmarkar_karp", lambda **k: seen.append(k["seqlen_list"]) or plan(**k))
        assert seqlen_balancing.get_seqlen_balanced_partitions(costs, 8, True) == stock
    assert {type(cost) for cost in seen[0]} == {int}
