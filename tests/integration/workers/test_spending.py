"""`recompute` and `autotune.grow`: free memory buys less work, with stock's gradients, and never too much of it."""

import functools
import itertools
import os
import random
import time

import pytest
import torch

from rlpatch.tools.rehearsal.cpu import flops, memory
from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.rollouts import make_groups, make_rollouts
from tests.integration.workers.checks import (
    EXACT,
    FROZEN,
    INDEPENDENT_LOSS,
    LEGACY,
    UNVERIFIED,
    assert_identical,
    assert_same_learning,
    by_rows,
    exporter,
    for_actor_and_ref,
    layout,
    own_code,
    setting,
)
from tests.integration.workers.grpo_groups import (
    BALANCING,
    RECOMPUTE,
    WITH_KL,
    outcome_of,
    transformer_settings,
)
from tests.support import TRAINER, claimed, events

pytestmark = claimed("`recompute`")
slow = pytest.mark.slow
LARGE = 1 << 40  # bytes
ONLY_RECOMPUTE = EXACT | {"recompute": True, "overlap": False, "strict": True}
EXPERT_PARALLEL = setting(
    "actor.megatron.expert_model_parallel_size=2", "policy.megatron_config.expert_model_parallel_size=2"
)
VIRTUAL = for_actor_and_ref("megatron.virtual_pipeline_model_parallel_size=2")
layer_runs = []  # with a gradient, in the backward pass or not


def count_layers():
    """Note for each training run of a layer whether it is a recomputation. Call it before the model is built."""
    from megatron.core.transformer.transformer_layer import TransformerLayer

    forward = TransformerLayer.forward

    @functools.wraps(forward)
    def counted(*args, **kwargs):
        if torch.is_grad_enabled():
            layer_runs.append(torch._C._current_graph_task_id() >= 0)
        return forward(*args, **kwargs)

    TransformerLayer.forward = counted
    torch.manual_seed(0)


def readings(*_):
    from megatron.core import tensor_parallel

    tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {
        "recomputed": layer_runs,
        "random": [torch.get_rng_state(), *tracked.values()],
        "peak": memory.counter().training_peak,
        "flops": flops.count.total,
    }


@pytest.fixture(scope="module")
def job(train):
    def job(flags, *overrides, device=LARGE, experts=0, batches=None, before=count_layers, **shape):
        options = {
            "batches": batches or [make_rollouts(seed) for seed in range(2)],
            "before": before,
            "after": readings,
        }
        settings = layout(*RECOMPUTE, *exporter(experts), *overrides, **shape)
        return train(settings, flags, experts=experts, device=device, **options)

    return job


def recomputed_lately(rank):
    """Return the share of the layers that were recomputed in the last fifth of the run."""
    runs = rank.extra["recomputed"]
    return sum(runs[-len(runs) // 5 :]) / len(runs[-len(runs) // 5 :])


def failed_in(run):
    return [outcome.reason for rank in run.ranks for outcome in rank.patches.values() if outcome.state == "failed"]


def peak_of(run):
    return max(rank.extra["peak"] for rank in run.ranks)


FEATURES = [
    pytest.param(transformer_settings("hidden_dropout=0.1"), {"pp": 2}, 0, id="dropout in a pipeline"),
    pytest.param((*BALANCING, EXPERT_PARALLEL), {"dp": 2}, 4, id="experts with a balancing loss"),
    pytest.param(transformer_settings("hidden_dropout=0.1"), {"tp": 2}, 0, marks=slow, id="dropout under TP"),
    pytest.param(transformer_settings("recompute_num_layers=2"), {}, 0, marks=slow, id="two layers at a time"),
    pytest.param(
        transformer_settings("recompute_method=block", "recompute_num_layers=3"), {}, 0, marks=slow, id="block"
    ),
    pytest.param(
        VIRTUAL,
        {"pp": 2},
        0,
        marks=[slow, pytest.mark.skipif(TRAINER != "verl" or LEGACY, reason="verl")],
        id="virtual",
    ),
]


@pytest.mark.parametrize(("overrides", "shape", "experts"), FEATURES)
def test_with_room_nothing_is_recomputed_and_every_bit_is_stocks(job, overrides, shape, experts):
    stock, patched = (job(flags, *overrides, experts=experts, **shape) for flags in (None, ONLY_RECOMPUTE))
    assert_identical(stock, patched)
    assert_same_learning(stock, patched)
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert recomputed_lately(before) > 0.5
        assert recomputed_lately(after) == 0
        torch.testing.assert_close(after.extra["random"], before.extra["random"], rtol=0, atol=0)
    assert "of the recomputation" in outcome_of(patched, "recompute").reason


@slow
def test_each_stage_keeps_what_its_own_memory_holds_and_its_ranks_agree(job):
    def crowd_one_rank_of_the_first_stage():
        count_layers()
        if os.environ["RANK"] == "1":
            memory.counter().size = int(1.02 * peak_of(stock))

    stock = job(None, pp=2, tp=2)
    patched = job(ONLY_RECOMPUTE, before=crowd_one_rank_of_the_first_stage, pp=2, tp=2)
    assert_identical(stock, patched)
    first, crowded, *last = map(recomputed_lately, patched.ranks)
    assert first == crowded > 0.5
    assert last == [0, 0]


@slow
def test_some_room_keeps_some_layers(job):
    batches = [make_rollouts(0)] * 4
    stock, roomy = (job(flags, FROZEN, batches=batches) for flags in (None, ONLY_RECOMPUTE))
    device = (peak_of(stock) + peak_of(roomy)) / 2 / 0.9
    patched = job(ONLY_RECOMPUTE, FROZEN, batches=batches, device=device)
    assert_identical(stock, patched)
    assert 0.2 < recomputed_lately(patched.ranks[0]) < 0.9
    assert peak_of(stock) < peak_of(patched) <= 0.9 * device


@slow
def test_a_hook_that_counts_the_layers_runs_sees_what_it_sees_in_stock(job):
    def with_a_hook():
        count_layers()
        own_code(
            """
            from megatron.core.transformer.mlp import MLP

            def watch(module, inputs):
                pass

            def init(self, *args, init=MLP.__init__, **kwargs):
                init(self, *args, **kwargs)
                self.register_forward_pre_hook(watch)

            MLP.__init__ = init
            """
        )

    patched = job(ONLY_RECOMPUTE, before=with_a_hook)
    assert all(patched.ranks[0].extra["recomputed"])
    assert "watch" in outcome_of(patched, "recompute").reason


@slow
def test_where_nothing_is_measured_nothing_is_spent(job):
    def uncounted():
        count_layers()
        os.environ[memory.UNCOUNTED_VARIABLE] = "1"
        memory.counter().__exit__(None, None, None)

    assert all(job(UNVERIFIED, before=uncounted).ranks[0].extra["recomputed"])


@pytest.mark.parametrize("shape", [{}, pytest.param({"pp": 2}, marks=slow)], ids=str)
def test_samples_that_stock_runs_alone_come_to_share_their_prompt(job, workers, shape):
    def count_the_last_step_alone():
        step = workers.Trainer.step

        def counted_afresh(*args):
            flops.count.total = 0
            return step(*args)

        workers.Trainer.step = counted_afresh

    batches = [make_groups(seed, prompt=64, response=8, groups=2) for seed in range(3)]
    settings = (FROZEN, *INDEPENDENT_LOSS, *SMALL_BATCH, *WITH_KL, *by_rows(1))
    stock, patched, kept_small = (
        job(flags, *settings, batches=batches, before=count_the_last_step_alone, **shape)
        for flags in (None, UNVERIFIED, UNVERIFIED | {"autotune": {"grow": False}})
    )
    assert_same_learning(stock, patched)
    work, grown, small = (run.ranks[0].extra["flops"] for run in (stock, patched, kept_small))
    assert grown < 0.3 * work < 0.55 * work < small
    assert "free memory gave train passes micro-batches" in outcome_of(patched, "autotune").reason


@slow
def test_after_running_out_of_memory_a_restart_keeps_to_the_users_settings(job, workers, tmp_path, capfd):
    def lose_the_free_memory_unnoticed():
        from rlpatch.batching.execution import Execution

        run = Execution.run

        def crowded(execution):
            keeps_layers = os.environ["RANK"] == "0" and bool(execution.keeper and any(execution.keeper.counts))
            memory.counter().foreign = (LARGE - stock.ranks[0].extra["peak"]) * keeps_layers
            return run(execution)

        Execution.run = crowded
        count_layers()

    job = functools.partial(job, pp=2)
    stock, flags = job(None, FROZEN, *INDEPENDENT_LOSS), UNVERIFIED | {"dir": tmp_path}
    with pytest.raises(RankFailedError, match="out of memory"):
        job(flags, FROZEN, *INDEPENDENT_LOSS, before=lose_the_free_memory_unnoticed)
    assert "A restart will keep to your own settings" in capfd.readouterr().err
    began = time.time()
    restarted = job(flags, FROZEN, *INDEPENDENT_LOSS, before=lose_the_free_memory_unnoticed)
    assert all(all(rank.extra["recomputed"]) for rank in restarted.ranks)
    assert not any("spent" in event["figures"] for event in events(tmp_path, "pass") if event["began"] > began)
    assert "no free memory is spent; delete" in capfd.readouterr().err


def test_a_step_in_which_no_sample_has_an_advantage_leaves_every_patch_on(job):
    batches = [make_groups(seed, prompt=8, response=8, dead=dead, groups=2) for seed, dead in enumerate((0, 0, 1, 0))]
    patched = job(UNVERIFIED, FROZEN, *INDEPENDENT_LOSS, *SMALL_BATCH, batches=batches)
    assert failed_in(patched) == []
    assert recomputed_lately(patched.ranks[0]) == 0


def drifting_batches(steps):
    """Return batches whose responses grow fourfold, and whose lengths, sharing and zero advantages jump at random."""
    rng = random.Random(0)
    return [
        make_groups(
            step,
            prompt=rng.choice([4, 4, 12, 60]),
            response=int((4 + 12 * step / steps) * rng.choice([1, 1, 1, 0.5, 4])),
            dead=rng.choice([0, 0, 0, 0.5, 0.5, 1]),
            groups=2,
        )
        for step in range(steps)
    ]


SMALL_BATCH = (
    f"{'data' if TRAINER == 'verl' else 'trainer'}.train_batch_size=2",
    setting("actor.ppo_mini_batch_size=2", "policy_mini_batch_size=2"),
    setting("actor.use_kl_loss=False", "algorithm.use_kl_loss=false"),
)
LONG_RUNS = {
    "dense": ((), {}, 0),
    "pipeline": ((), {"pp": 2}, 0),
    "offload": ((), {"offload": True}, 0),
    "experts": ((EXPERT_PARALLEL,), {"dp": 2}, 4),
}


@slow
@pytest.mark.parametrize("name", LONG_RUNS)
def test_it_never_runs_out_of_memory_where_stock_fits(train, workers, name):
    def without_weight_syncs():  # they take most of the time, and the passes should set the peak
        count_layers()
        if not shape.get("offload"):
            workers.Trainer.sync_weights = lambda _: {}

    overrides, shape, experts = LONG_RUNS[name]
    settings = layout(
        FROZEN, *RECOMPUTE, *exporter(experts), *INDEPENDENT_LOSS, *SMALL_BATCH, *by_rows(2), *overrides, **shape
    )
    options = {"batches": drifting_batches(200), "before": without_weight_syncs, "after": readings, "experts": experts}
    run = functools.partial(train, settings, vocabulary=2048, **options)
    stock = run(None, device=LARGE)
    for headroom in (1.02, 1.3, 4):
        patched = run({}, device=headroom * peak_of(stock))
        assert_same_learning(stock, patched)
        assert failed_in(patched) == []
        work = sum(rank.extra["flops"] for rank in patched.ranks) / sum(rank.extra["flops"] for rank in stock.ranks)
        print(f"{name}, headroom {headroom}: peak x{peak_of(patched) / peak_of(stock):.3f}, FLOPs x{work:.2f}")
        assert peak_of(patched) <= max(1, 0.92 * headroom) * peak_of(stock)
        assert not all(itertools.chain(*(rank.extra["recomputed"] for rank in patched.ranks))) or headroom < 1.1
