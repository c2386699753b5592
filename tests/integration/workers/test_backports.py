"""Each backport on real workers: the fault where the release has it, and its absence with the patch on."""

import dataclasses
import os
from typing import NamedTuple

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rlpatch.patches.backports import kl_estimators, master_weights, per_token_loss, router_graph
from rlpatch.telemetry import device
from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.layout import Layout
from tests.harness.rollouts import Rollouts, make_rollouts
from tests.integration.workers.checks import (
    BF16,
    FROZEN,
    OLDEST,
    STRICT,
    TOLERANCE,
    assert_identical,
    by_rows,
    for_actor_and_ref,
    gradient_gap,
    own_code,
    setting,
)
from tests.integration.workers.grpo_groups import (
    BALANCING,
    HALF_ZERO_ADVANTAGE,
    LARGE_BUDGET,
    NO_KL,
    RECOMPUTE,
    count_tokens,
    fraction_computed,
    tokens,
    transformer_settings,
)
from tests.support import RELEASE, TRAINER

VERSION = RELEASE.version.release
LACKS_FIXES_OF_0_9 = TRAINER == "verl" and VERSION < (0, 9)
LEAVES_MASTER_WEIGHTS = LACKS_FIXES_OF_0_9 or TRAINER == "skyrl"
KEEPS_ROUTER_GRAPH = TRAINER == "verl" or VERSION < (0, 5)  # verl's own fix is only for CUDA
ONLY_BACKPORTS, WITHOUT_BACKPORTS = STRICT, STRICT | {"backports": False}
PER_TOKEN = transformer_settings("calculate_per_token_loss=True")
PRECISION_AWARE = setting(
    "actor.optim.override_optimizer_config.use_precision_aware_optimizer=True",
    "policy.megatron_config.optimizer_config_kwargs.use_precision_aware_optimizer=true",
)
DEVICE = 1 << 40
MASTER_BYTES = 2  # Transformer Engine keeps only the half of each master weight that the bf16 weight lacks
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="the fix is verl's")


def has_acted(training, fix):
    return any(fix.DONE in rank.patches["backports"].reason for rank in training.ranks)


def grad_norm(training):
    return training.ranks[0].steps[0].grad_norm


def with_settings(layout, *overrides):
    return dataclasses.replace(layout, overrides=(*layout.overrides, *overrides))


def equally_long():
    """Return a batch in which a mean over micro-batches is also a mean over tokens."""
    generator = torch.Generator().manual_seed(0)
    prompts, responses = (list(torch.randint(1, 257, (32, length), generator=generator)) for length in (8, 16))
    return Rollouts(prompts, responses, torch.randn(32, generator=generator))


@only_verl
@pytest.mark.parametrize("split", ["dp", pytest.param("pp", marks=pytest.mark.slow)])
def test_the_routers_loss_keeps_its_weight_under_a_per_token_loss(train, capfd, split):
    plain = Layout(**{split: 2}, overrides=(NO_KL, *BALANCING, *by_rows(4)))
    options = {"experts": 4, "batches": [equally_long()]}
    expected, stock = train(plain, **options), train(with_settings(plain, *PER_TOKEN), **options)
    patched = train(with_settings(plain, *PER_TOKEN), {}, **options)

    assert (grad_norm(stock) > 100 * grad_norm(expected)) == LACKS_FIXES_OF_0_9
    assert grad_norm(patched) == pytest.approx(grad_norm(expected), rel=TOLERANCE)
    assert gradient_gap(expected, patched) < TOLERANCE
    assert patched.report["verify"]["verdict"] == "equal"
    assert has_acted(patched, per_token_loss) == LACKS_FIXES_OF_0_9
    assert capfd.readouterr().err.count(per_token_loss.WARNING) == LACKS_FIXES_OF_0_9
    print(f"gradient norm: {grad_norm(expected):.4g} without the setting, {grad_norm(stock):.4g} with it")


@pytest.mark.skipif(not LACKS_FIXES_OF_0_9, reason="this release has no such fault")
@pytest.mark.parametrize("context_ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_policy_gradient_keeps_its_scale_when_samples_are_dropped_and_repacked(train, context_ranks):
    split = for_actor_and_ref(f"megatron.context_parallel_size={context_ranks}")
    plain = Layout(dp=2, overrides=(FROZEN, NO_KL, LARGE_BUDGET, *split))
    options = {"batches": HALF_ZERO_ADVANTAGE[:1], "before": count_tokens, "after": lambda *_: tokens}
    expected, stock = train(plain, **options), train(with_settings(plain, *PER_TOKEN), **options)
    patched = train(with_settings(plain, *PER_TOKEN), {}, **options)

    assert grad_norm(stock) == pytest.approx(2 * grad_norm(expected), rel=TOLERANCE)
    assert grad_norm(patched) == pytest.approx(grad_norm(expected), rel=TOLERANCE)
    assert gradient_gap(expected, patched) < TOLERANCE
    assert fraction_computed(stock, patched, "training") < 0.6
    assert patched.report["verify"]["verdict"] == "equal"


@pytest.mark.skipif(not LACKS_FIXES_OF_0_9, reason="this release has no such fault")
def test_a_fork_that_already_scales_its_loss_is_not_corrected_twice(train, capfd):
    source = """
        from verl.trainer.ppo import core_algos

        def halved(*args, stock=core_algos.agg_loss, **kwargs):
            return stock(*args, **kwargs) / 2

        core_algos.agg_loss = halved
    """
    plain = Layout(dp=2, overrides=(NO_KL,))
    forked = train(with_settings(plain, *PER_TOKEN), ONLY_BACKPORTS, steps=1, before=lambda: own_code(source))

    assert grad_norm(forked) == pytest.approx(grad_norm(train(plain, steps=1)), rel=TOLERANCE)
    assert not has_acted(forked, per_token_loss)
    assert capfd.readouterr().err.count("halved is edited") == 1


@pytest.mark.skipif(not LACKS_FIXES_OF_0_9, reason="this release has no such fault")
@pytest.mark.slow
def test_a_fault_on_one_rank_leaves_every_rank_with_stocks_per_token_loss(train):
    def break_the_second_rank():
        if os.environ["RANK"] == "1":
            per_token_loss._needs_count = None

    layout = Layout(dp=2, overrides=(NO_KL, *PER_TOKEN))
    patched = train(layout, ONLY_BACKPORTS, steps=1, before=break_the_second_rank)

    assert [rank.patches["backports"].state for rank in patched.ranks] == ["failed"] * 2
    assert_identical(train(layout, steps=1), patched)


def held_after_a_step(trainer, _):
    """Return the device's bytes in use, without the exported weights, which are the rollout engine's."""
    for holder in ("rollout", "_weight_transfer_sender"):
        getattr(getattr(trainer.worker, holder, None), "weights", {}).clear()
    return torch.cuda.memory_allocated()


class Held(NamedTuple):
    in_step: int  # bytes on the device, in the last optimizer step
    offloaded: int
    parameters: int


def offloading(train, flags, before=lambda: None):
    """Train and save with the precision-aware optimizer. The rank's `extra` is a `Held`."""
    in_steps = []

    def watch():
        before()
        register_optimizer_step_post_hook(lambda *_: in_steps.append(torch.cuda.memory_allocated()))

    def finish(trainer, folder):
        held = held_after_a_step(trainer, folder)
        trainer.save(folder / "saved")
        return Held(in_steps[-1], held, sum(tensor.numel() for tensor in trainer.sync_weights().values()))

    layout = Layout(offload=True, overrides=(*BF16, NO_KL, PRECISION_AWARE))
    batches = [make_rollouts(seed, longest=8) for seed in range(3)]  # the third sees weights that went and came back
    return train(layout, flags, batches=batches, device=DEVICE, before=watch, after=finish)


@pytest.mark.skipif(OLDEST, reason="0.5.0 cannot turn that optimizer on")
def test_master_weights_leave_the_device_with_the_rest_of_the_optimizer(train):
    stock, patched = offloading(train, WITHOUT_BACKPORTS), offloading(train, ONLY_BACKPORTS)
    before, after = stock.ranks[0].extra, patched.ranks[0].extra

    print(f"bytes after an offload: {before.offloaded} without the patch, {after.offloaded} with it")
    assert before.offloaded - after.offloaded == pytest.approx(
        MASTER_BYTES * before.parameters * LEAVES_MASTER_WEIGHTS, rel=0.02
    )
    assert after.in_step == before.in_step
    assert has_acted(patched, master_weights) == LEAVES_MASTER_WEIGHTS
    assert [step.grad_norm for step in patched.ranks[0].steps] == [step.grad_norm for step in stock.ranks[0].steps]


@pytest.mark.skipif(OLDEST or not LEAVES_MASTER_WEIGHTS, reason="this release has no such fault")
@pytest.mark.slow
def test_master_weights_stay_on_the_device_if_the_host_is_full(train, capfd):
    def fill_the_host():
        device.host_available = lambda: 1

    training = offloading(train, ONLY_BACKPORTS, fill_the_host)

    assert training.ranks[0].extra.offloaded >= MASTER_BYTES * training.ranks[0].extra.parameters
    assert not has_acted(training, master_weights)
    assert capfd.readouterr().err.count(master_weights.NO_ROOM) == 1


def test_recomputed_moe_layers_keep_no_hidden_states(train):
    layout = Layout(overrides=(NO_KL, *RECOMPUTE, *by_rows(16)))
    options = {"experts": 4, "batches": [equally_long()], "device": DEVICE, "after": held_after_a_step}
    stock, patched = train(layout, WITHOUT_BACKPORTS, **options), train(layout, ONLY_BACKPORTS, **options)
    layers, micro_batch, width = 4, 16 * 24, 64
    inputs_and_gradients = 2 * layers * micro_batch * width * (2 if OLDEST else 4)
    freed = stock.ranks[0].extra - patched.ranks[0].extra

    print(f"bytes on the device: {stock.ranks[0].extra} without the patch, {patched.ranks[0].extra} with it")
    assert freed >= inputs_and_gradients if KEEPS_ROUTER_GRAPH else freed == 0
    assert has_acted(patched, router_graph) == KEEPS_ROUTER_GRAPH
    assert_identical(stock, patched)


@pytest.mark.skipif(OLDEST, reason="0.5.0 cannot turn that optimizer on")
@pytest.mark.slow
def test_the_fixes_of_memory_work_with_every_other_patch(train):
    layout = Layout(offload=True, overrides=(*BF16, NO_KL, PRECISION_AWARE, *RECOMPUTE))
    without, patched = (
        train(layout, {"backports": on}, experts=4, batches=HALF_ZERO_ADVANTAGE) for on in (False, True)
    )

    # In bf16, rounding changes a small model's routes, so `verify` may be unable to tell.
    assert patched.report["verify"]["verdict"] == without.report["verify"]["verdict"] != "differs"
    assert has_acted(patched, master_weights) == LEAVES_MASTER_WEIGHTS
    assert has_acted(patched, router_graph) == KEEPS_ROUTER_GRAPH
    assert [step.grad_norm for step in patched.ranks[0].steps] == [step.grad_norm for step in without.ranks[0].steps]


@only_verl
@pytest.mark.skipif(OLDEST, reason="0.5.0 has no such estimators")
def test_k3_plus_has_the_value_of_k3_and_the_gradient_of_k2(train):
    def with_estimator(name, flags):
        settings = (f"actor_rollout_ref.actor.kl_loss_type='{name}'", "actor_rollout_ref.actor.kl_loss_coef=1")
        batches = [make_rollouts(seed, longest=8) for seed in range(2)]
        return train(Layout(overrides=settings, learning_rate=1e-2), flags, batches=batches)

    def logged_kl(training):
        metrics = training.ranks[0].steps[1].metrics
        return metrics.get("actor/kl_loss", metrics.get("kl_loss"))

    has_fault = VERSION < (0, 8)
    if has_fault:
        with pytest.raises(RankFailedError, match="NotImplementedError"):
            with_estimator("k3+", WITHOUT_BACKPORTS)
    patched, k2, k3 = with_estimator("k3+", {}), with_estimator("k2", {}), with_estimator("k3", {})

    assert gradient_gap(k2, patched) < TOLERANCE < gradient_gap(k3, patched)
    assert logged_kl(patched) == pytest.approx(logged_kl(k3), rel=TOLERANCE)
    assert has_acted(patched, kl_estimators) == has_fault
