"""`skip` and `prefix`: the same gradients from fewer tokens, and no shortcut where it would change them."""

import functools
import gc
import inspect
import math
import os

import pytest
import torch

from rlpatch.tools.rehearsal import metrics
from tests.harness import forcing
from tests.harness.rollouts import make_conversations, make_groups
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
    has_entropy,
    layout,
    setting,
    token_budget,
)
from tests.integration.workers.micro_batches import is_real_pass
from tests.integration.workers.teacher import TEACHER, learn_from_a_teacher
from tests.support import RELEASE, TRAINER, claimed

pytestmark = claimed("`skip` and `prefix`")
slow = pytest.mark.slow
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="a setting of verl's")
defers = pytest.mark.skipif(OLDEST, reason="verl 0.5 reads the old log-probs in its loop")
HALF_DEAD = [make_groups(seed, prompt=40, response=12, dead=0.5) for seed in range(2)]
NO_KL = setting("actor.use_kl_loss=False", "algorithm.use_kl_loss=false")
KL = (
    setting("actor.use_kl_loss=True", "algorithm.use_kl_loss=true"),
    setting("actor.kl_loss_coef=1", "algorithm.kl_loss_coef=1"),
)
ONE_STEP = setting("actor.ppo_mini_batch_size=8", "policy_mini_batch_size=8")
ROOMY = token_budget(600)
tokens = {"training": 0, "forward_only": 0, "head": 0}


def model(*settings):
    return tuple(
        setting(
            f"actor.megatron.override_transformer_config.{each}",
            f"policy.megatron_config.transformer_config_kwargs.{each}",
        )
        for each in settings
    )


def router(*settings):
    return tuple(
        setting(f"actor.megatron.override_transformer_config.{each}", f"policy.megatron_config.{each}")
        for each in settings
    )


def count_tokens():
    """That reach the first layer's MLP, and the head."""
    from megatron.core.models.gpt import GPTModel

    def count(kind, hidden):
        tokens[kind] += len(hidden) * is_real_pass()

    def counted_head(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        count("head", output[0])
        return output

    def count_mlp(_, given):
        if torch.is_grad_enabled():
            count("training", given[0])
        elif not has_backward[-1]:  # otherwise it is about to be recomputed
            count("forward_only", given[0])

    init, has_backward = GPTModel.__init__, []

    def counting(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.decoder.register_forward_pre_hook(lambda *_: has_backward.append(torch.is_grad_enabled()))
        self.decoder.layers[0].mlp.register_forward_pre_hook(count_mlp)
        if self.post_process:
            self.output_layer.forward = functools.partial(counted_head, self.output_layer.forward)

    GPTModel.__init__ = counting


def both(train, shape, flags=None, **options):
    options = {"batches": HALF_DEAD, "before": count_tokens, "after": lambda *_: tokens} | options
    return train(shape, **options), train(shape, UNVERIFIED | (flags or {}), **options)


def share_computed(stock, patched, kind):
    before, after = (sum(rank.extra[kind] for rank in run.ranks) for run in (stock, patched))
    return after / before


def state(training, name):
    return training.ranks[0].patches[name]


SHAPES = [{"dp": 2}, *(pytest.param(each, marks=slow) for each in ({"tp": 2}, {"pp": 2}, {"dp": 2, "pp": 2}))]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_together_they_compute_a_fraction_of_the_tokens_for_the_same_gradients(train, shape):
    stock, patched = both(train, layout(SMOOTH, NO_KL, ROOMY, *BASE, **shape))
    assert_same_learning(stock, patched)
    assert share_computed(stock, patched, "training") < 0.45
    # SkyRL's log-prob pass is told only the width of the longest response, which here covers the prompts too.
    assert share_computed(stock, patched, "head") < (1 / 3 if TRAINER == "verl" else 0.55)
    assert OLDEST or share_computed(stock, patched, "forward_only") < 0.8
    assert [state(patched, name).state for name in ("skip", "prefix")] == ["applied"] * 2


@defers
@pytest.mark.parametrize("batching", [(ROOMY,), pytest.param(by_rows(2), marks=slow)], ids=["by tokens", "by rows"])
def test_skip_alone_drops_the_dead_rows_backward_pass_and_the_old_log_prob_pass(train, batching):
    stock, patched = both(train, layout(SMOOTH, NO_KL, ONE_STEP, *batching, dp=2), {"prefix": False})
    assert_same_learning(stock, patched)
    assert 0.4 < share_computed(stock, patched, "training") < 0.6
    # The first batch's log-prob pass, and the dead half of each batch. Stock has two log-prob passes.
    assert share_computed(stock, patched, "forward_only") == pytest.approx((1 + 0.5 + 0.5) / 2, abs=0.07)
    assert "old log-prob pass" in state(patched, "skip").reason


@defers
def test_with_a_lower_sample_the_other_dead_rows_get_no_forward_pass(train):
    stock, patched = both(train, layout(SMOOTH, NO_KL, ONE_STEP, ROOMY), {"prefix": False, "skip": {"sample": 0.25}})
    assert gradient_gap(stock, patched) < TOLERANCE
    assert share_computed(stock, patched, "forward_only") == pytest.approx((1 + 0.125 + 0.125) / 2, abs=0.05)
    for before, after in zip(stock.ranks[0].steps, patched.ranks[0].steps, strict=True):
        name = "actor/entropy" if TRAINER == "verl" else "policy/policy_entropy"
        assert after.metrics[name] == pytest.approx(before.metrics[name], rel=0.02)
        assert all(map(math.isfinite, metrics.comparable(after.metrics).values()))


@slow
@pytest.mark.parametrize("flags", [{}, {"balance": False, "skip": {"sample": 0}}], ids=["traded", "alone"])
def test_the_optimizer_still_steps_when_every_row_is_dead(train, flags):
    batches = [HALF_DEAD[0], make_groups(2, 40, 12, dead=1), HALF_DEAD[1]]
    stock, patched = both(train, layout(SMOOTH, NO_KL, ROOMY, *BASE, dp=2), flags, batches=batches)
    assert len(patched.ranks[0].gradients) == 6
    assert not patched.ranks[0].gradients[2].any()
    first, second, _ = (next(iter(each.values())) for each in patched.ranks[0].weights)
    assert OLDEST or not torch.equal(first, second)  # momentum, which bf16 rounds away
    torch.testing.assert_close(patched.ranks[0].weights, stock.ranks[0].weights, rtol=0, atol=TOLERANCE)


@slow
@defers
def test_several_shuffled_epochs_get_every_old_log_prob_that_they_read(train):
    epochs = ["trainer.update_epochs_per_batch=2"]
    if TRAINER == "verl":
        epochs = [setting(f"actor.{each}", "") for each in ("ppo_epochs=2", "shuffle=True", "data_loader_seed=3")]
    stock, patched = both(train, layout(SMOOTH, *KL, ROOMY, *epochs, dp=2), {"prefix": False})
    assert_same_learning(stock, patched)


def test_a_kl_term_with_no_weight_is_logged_unless_the_user_turns_it_off(train):
    shape = layout(FROZEN, KL[0], setting("actor.kl_loss_coef=0", "algorithm.kl_loss_coef=0"), *BASE)
    stock, default = both(train, shape, {"prefix": False})
    assert_same_learning(stock, default)
    assert share_computed(stock, default, "training") < 0.6
    chosen = train(shape, {"skip": {"reference": True}}, batches=HALF_DEAD)
    assert gradient_gap(stock, chosen) < TOLERANCE
    assert "the reference pass" in state(chosen, "skip").reason


def allowing(*shortcuts):
    return lambda: (forcing.allow(*shortcuts), count_tokens())


DROPS = allowing("rebalance", "repack", "drop_masked", "drop_zero_advantage")
SHARES = allowing("share_prefixes", "rebalance")


biases = []


def add_bias():
    """To a model whose weights have none, so the bridges must not see it."""
    from megatron.core.transformer.moe.router import TopKRouter

    init = TopKRouter.__init__

    def with_bias(self, config, *args, **kwargs):
        vars(config).update(moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid")
        init(self, config, *args, **kwargs)
        self.expert_bias = self._buffers.pop("expert_bias")
        biases.append(self.expert_bias)

    TopKRouter.__init__ = with_bias


ENTROPY = {
    "verl": ("++actor_rollout_ref.actor.entropy_coeff=1",),
    "skyrl": ("trainer.algorithm.use_entropy_loss=true", "trainer.algorithm.entropy_loss_coef=1"),
}[TRAINER]
BALANCING = router("moe_router_load_balancing_type=aux_loss", "moe_aux_loss_coeff=1.0")
Z_LOSS, CAPACITY = model("moe_z_loss_coeff=0.1"), model("moe_expert_capacity_factor=0.5")
DEAD_ROWS_MATTER = [
    pytest.param(KL, 0, "KL loss", marks=pytest.mark.skipif(OLDEST, reason="bf16 hides so small a KL"), id="kl"),
    pytest.param((NO_KL, *ENTROPY), 0, "entropy bonus", marks=[slow, has_entropy], id="entropy"),
    pytest.param((NO_KL, *BALANCING), 4, "balancing", marks=slow, id="balancing"),
    pytest.param((NO_KL, *Z_LOSS), 4, "z-loss", marks=slow, id="z-loss"),
    # A prompt's copies tie for an expert's last places, so once the weights move, rounding picks the ones to drop.
    pytest.param((NO_KL, FROZEN, *CAPACITY), 4, "capacity", marks=slow, id="capacity"),
    *(
        pytest.param(
            (NO_KL, *(setting(f"actor.policy_loss.{each}", "") for each in (f"loss_mode={name}", option))),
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


@pytest.mark.parametrize(("overrides", "experts", "reason"), DEAD_ROWS_MATTER)
def test_dead_rows_are_kept_where_dropping_them_changes_the_gradient(train, overrides, experts, reason):
    shape, flags = layout(SMOOTH, *by_rows(8), *exporter(experts), *overrides), UNVERIFIED | {"prefix": False}
    stock, careful = both(train, shape, flags, experts=experts)
    forced = train(shape, flags, batches=HALF_DEAD, experts=experts, before=DROPS)
    assert_same_learning(stock, careful)
    assert gradient_gap(stock, forced) > max(TOLERANCE, 1e-4)
    assert reason in state(careful, "skip").reason


@slow
@pytest.mark.skipif(str(RELEASE) != "verl 0.9.1", reason="a feature of the newest verl's")
def test_dead_rows_are_kept_for_distillation(train):
    def run(flags, then=lambda: None):
        shape = layout(FROZEN, NO_KL, *by_rows(8), *TEACHER)
        return train(shape, flags, batches=HALF_DEAD[:1], before=lambda: (learn_from_a_teacher(), then()))

    flags = UNVERIFIED | {"prefix": False}
    stock, careful, forced = run(None), run(flags), run(flags, DROPS)
    assert gradient_gap(stock, careful) < TOLERANCE < 1e-2 < gradient_gap(stock, forced)
    assert "distillation_ppo_loss has a gradient" in state(careful, "skip").reason


@slow
@pytest.mark.parametrize(
    ("overrides", "experts", "reason"),
    [
        (BALANCING, 4, "balancing"),
        (Z_LOSS, 4, "z-loss"),
        (CAPACITY, 4, "capacity"),
        (model("hidden_dropout=0.1"), 0, "dropout"),
    ],
    ids=["balancing", "z-loss", "capacity", "dropout"],
)
def test_prefixes_are_not_shared_where_that_changes_the_gradient(train, overrides, experts, reason):
    def seeded(then):
        return lambda: (torch.manual_seed(0), then())

    shape, flags = (
        layout(FROZEN, *by_rows(16), *exporter(experts), *overrides),
        UNVERIFIED | {"skip": False, "pack": False},
    )
    stock, careful = both(train, shape, flags, experts=experts, before=seeded(count_tokens))
    forced = train(shape, flags, batches=HALF_DEAD, experts=experts, before=seeded(SHARES))
    assert gradient_gap(stock, careful) < TOLERANCE
    assert gradient_gap(stock, forced) > max(TOLERANCE, 1e-4)
    assert reason in state(careful, "prefix").reason


@slow
@pytest.mark.parametrize(("name", "force"), [("skip", DROPS), ("prefix", SHARES)], ids=["skip", "prefix"])
def test_neither_changes_the_counts_that_update_an_expert_bias(train, name, force):
    shape, flags = layout(FROZEN, NO_KL, *by_rows(8)), UNVERIFIED | {"skip": False, "prefix": False, name: True}

    def run(flags, before=lambda: None):
        return train(
            shape,
            flags,
            experts=4,
            batches=HALF_DEAD[:1],
            before=lambda: (add_bias(), before()),
            after=lambda *_: biases,
        )

    stock, careful, forced = run(None), run(flags), run(flags, force)
    before, after, changed = (torch.stack(run.ranks[0].extra) for run in (stock, careful, forced))
    assert before.any()
    assert torch.equal(after, before)
    assert not torch.equal(changed, before)
    assert "bias" in state(careful, name).reason


@slow
@defers
def test_old_log_probs_are_computed_under_dropout(train):
    shape, flags = (
        layout(FROZEN, NO_KL, ONE_STEP, *model("hidden_dropout=0.3")),
        UNVERIFIED | {"pack": False, "skip": {"rows": False}},
    )
    stock, careful = both(train, shape, flags)
    forced = train(shape, flags, batches=HALF_DEAD, before=allowing("reuse_forward"))
    assert gradient_gap(stock, careful) < TOLERANCE < 1e-2 < gradient_gap(stock, forced)
    assert "dropout" in state(careful, "skip").reason


@slow
@defers
def test_a_live_row_that_meets_later_weights_without_its_old_log_probs_stops_the_job(train):
    from rlpatch.tools.rehearsal.ranks import RankFailedError

    def foresee_wrongly():
        import importlib

        importlib.import_module(f"rlpatch.trainers.{TRAINER}.old_log_probs")._Batch.optimizer_steps = lambda self: [
            list(range(len(self.lengths)))
        ]

    with pytest.raises(RankFailedError, match="later optimizer step than foreseen"):
        train(layout(NO_KL), {}, batches=HALF_DEAD, before=foresee_wrongly)


@pytest.mark.skipif(TRAINER != "verl" or RELEASE.version.release < (0, 8), reason="verl's nested rows")
@pytest.mark.usefixtures("workers")
@pytest.mark.parametrize("count", [1, 3])
def test_a_vision_models_rows_may_all_be_equally_long(count):
    from tensordict import TensorDict
    from verl.utils import tensordict_utils

    import rlpatch

    def positions_of_each_row():
        fields = {"input_ids": [torch.arange(7)] * count, "position_ids": rows}
        data = TensorDict({k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in fields.items()}, count)
        tensordict_utils.maybe_fix_3d_position_ids(data)
        return list(data["position_ids"].unbind())

    rows = list(torch.arange(count * 28).view(count, 4, 7))
    with pytest.raises((RuntimeError, AssertionError)):
        torch.testing.assert_close(positions_of_each_row(), rows)
    rlpatch.apply(timing=False)
    torch.testing.assert_close(positions_of_each_row(), rows)


RECOMPUTE = model("recompute_granularity=full", "recompute_method=uniform", "recompute_num_layers=1")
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
    stock, patched = both(
        train, layout(SMOOTH, *KL, ROOMY, *exporter(experts), *overrides, **shape), {"skip": False}, experts=experts
    )
    assert_same_learning(stock, patched)
    assert share_computed(stock, patched, "training") < 0.8


def test_the_turns_of_a_conversation_are_computed_once(train):
    shape = layout(FROZEN, *KL, ONE_STEP, ROOMY, *BASE)
    stock, patched = both(train, shape, {"skip": False}, batches=[make_conversations(0, turn=8)])
    assert_same_learning(stock, patched)
    assert share_computed(stock, patched, "training") == pytest.approx(0.4, abs=0.03)  # 8 of 2 + 4 + 6 + 8


@slow
def test_a_mixer_that_is_not_plain_attention_gets_the_rows_whole(train):
    def as_if_latent():
        from rlpatch.trainers.megatron import sharing

        sharing._is_plain_attention = lambda _: False
        count_tokens()

    stock, patched = both(
        train, layout(SMOOTH, *KL, ONE_STEP, ROOMY, *BASE, tp=2), {"skip": False}, before=as_if_latent
    )
    assert_same_learning(stock, patched)
    assert share_computed(stock, patched, "training") < 0.6


@pytest.mark.parametrize("shape", [{"dp": 2}, pytest.param({"pp": 2}, marks=slow)], ids=str)
def test_a_mismatch_on_first_use_turns_prefix_off_on_every_rank(train, shape):
    def break_rank_1():
        from rlpatch.trainers.megatron import sharing

        if os.environ["RANK"] == "1":
            take = sharing._take  # in bf16, so small a model hides a mere shift within the tolerance
            sharing._take = lambda tokens, places: take(tokens, places.roll(1)) * (-1 if OLDEST else 1)
        count_tokens()

    stock, patched = both(train, layout(FROZEN, *KL, ROOMY, *BASE, **shape), before=break_rank_1)
    assert_same_learning(stock, patched)
    for rank in patched.ranks:
        assert rank.patches["prefix"].state == "unsupported"
        assert "check on first use changed the log-probs" in rank.patches["prefix"].reason


@slow
@pytest.mark.parametrize("shape", [{}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("overrides", [(), RECOMPUTE], ids=["stored", "recomputed"])
def test_no_stages_peak_is_higher(train, shape, overrides):
    batches = [make_groups(seed, prompt=200, response=50, dead=0.25) for seed in range(2)]
    options = {
        "batches": batches,
        "device": 1 << 32,
        "after": lambda *_: torch.cuda.max_memory_allocated(),
        "before": None,
    }
    stock, patched = both(train, layout(FROZEN, NO_KL, token_budget(700), *BASE, *overrides, **shape), **options)
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert after.extra <= before.extra


def left_in_cycles(*_):
    """A frame keeps its callers' frames, and so their tensors."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    return {each.f_code.co_name if inspect.isframe(each) else type(each).__name__ for each in gc.garbage}


def test_no_rows_wait_for_a_collection_to_be_freed(train):
    options = {"before": lambda: (gc.collect(), gc.disable()), "after": left_in_cycles}
    run = train(layout(NO_KL, ROOMY, *BASE, dp=2), {"gc": False}, batches=HALF_DEAD[:1], **options)
    assert not run.ranks[0].extra & {"Sample", "Execution", "forward_backward", "ask"}


@slow
@only_verl
def test_regroup_keeps_each_prompts_rows_in_one_optimizer_step(train):
    shape = layout(FROZEN, *KL, ROOMY, *BASE, setting("actor.ppo_mini_batch_size=2", ""), dp=2)
    scattered, together = (both(train, shape, {"prefix": {"regroup": each}}) for each in (False, True))
    assert gradient_gap(*scattered) < TOLERANCE < gradient_gap(*together)
    assert share_computed(*together, "training") < 0.9 * share_computed(*scattered, "training")
