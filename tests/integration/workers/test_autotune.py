"""Real workers on a rehearsed device, which counts live tensors and refuses to pass its size."""

import functools
import itertools
import os

import pytest
import torch

from rlpatch.core.hook import running
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.layout import Layout
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import (
    FROZEN,
    OLDEST,
    STRICT,
    assert_same_learning,
    for_actor_and_ref,
    setting,
    token_budget,
)
from tests.support import RELEASE, TRAINER, claimed, events, slow_unless_newest

pytestmark = claimed("`logits`, `gc`, `allocator` and `autotune`")
MIB = 1 << 20
VOCABULARY = 16_384
TRIAL_BUDGET = 260  # tokens; the device is sized so that this just fits
MANY_SAMPLES = 128  # enough micro-batches that the fullest comes close to the budget
ONE_MINI_BATCH = {
    "verl": ("data.train_batch_size=32", "actor_rollout_ref.actor.ppo_mini_batch_size=32"),
    "skyrl": ("trainer.train_batch_size=32", "trainer.policy_mini_batch_size=32"),
}[TRAINER]
TUNING = STRICT | {"pack": True, "logits": True, "autotune": {"grow": False}}
GROWING = TUNING | {"autotune": {"grow": True}}
TRAINING_BUDGET = token_budget(0).lstrip("+").partition("=")[0]


def training_budget():
    return next(kind.budget for (name, _), kind in running["autotune"].state.kinds.items() if name == "train")


def training_passes(run):
    passes = sorted(events(run.folder, "pass"), key=lambda event: event["began"])
    return [event["figures"] for event in passes if event["label"] == "train"]


def peak(*_):
    return torch.cuda.max_memory_allocated()


@pytest.fixture(scope="module")
def job(train):
    def job(tokens, flags, device=1 << 40, steps=2, overrides=(), after=peak, before=None, samples=32, **shape):
        sizes = ONE_MINI_BATCH if samples == MANY_SAMPLES else ()
        layout = Layout(**shape, overrides=(FROZEN, token_budget(tokens), *sizes, *overrides))
        options = {
            "vocabulary": VOCABULARY if samples == MANY_SAMPLES else VOCABULARY // 4,
            "device": device,
            "before": before,
            "after": after,
        }
        return train(layout, flags, batches=[make_rollouts(seed, samples) for seed in range(steps)], **options)

    return job


@pytest.fixture(scope="module")
def device_for(job):
    """Return a function that sizes a device so that a trial run fills it to the target, and gives that run's tokens."""

    @functools.cache
    def device_for(**shape):
        run = job(TRIAL_BUDGET, TUNING, **shape)
        fullest = max(training_passes(run), key=lambda figures: figures["peak"])
        return fullest["peak"] / 0.9, fullest["tokens"]

    return device_for


@pytest.mark.slow
@pytest.mark.parametrize(("start", "steps"), [(0.5, 8), (2, 5)])  # it grows more slowly than it shrinks
def test_it_comes_within_a_tenth_of_the_target(job, device_for, start, steps):
    shape = {"dp": 2, "samples": MANY_SAMPLES}
    size, best = device_for(steps=5, **shape)
    tokens = int(start * best)
    run = job(tokens, GROWING, size, steps=steps, **shape)
    budget = max(figures["tokens"] for figures in training_passes(run)[-2:])
    fullest = max(figures["peak"] for figures in training_passes(run)[-2:]) / size
    print(f"{RELEASE}: from {tokens} to {budget}, where {best} is best; the last step filled {fullest:.1%}")
    assert best * (0.9 if start > 1 else 0.7) < budget < 1.1 * best
    assert 0.81 < fullest < 0.91


@slow_unless_newest
def test_a_budget_that_passes_the_target_is_lowered_and_the_same_is_learned(job, capfd):
    stock = job(600, None)
    size = stock.ranks[0].extra * 1.01
    flags = TUNING | {"logits": False, "autotune": {"target": 0.7}}
    patched = job(600, flags, size, after=lambda *_: training_budget())
    (change, *_) = (event["figures"] for event in events(patched.folder, "budget") if event["label"] == "train")
    last = training_passes(patched)[-1]
    assert change["old"] == 600 > patched.ranks[0].extra >= last["tokens"]
    assert last["peak"] < 0.72 * size
    assert_same_learning(stock, patched)
    said = capfd.readouterr().err
    assert f"the train budget goes from 600 to {change['new']} tokens" in said
    assert f"to keep its budgets, add {TRAINING_BUDGET}={patched.ranks[0].extra}" in said


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "skyrl", reason="a setting of SkyRL's")
@pytest.mark.parametrize("flags", [TUNING, GROWING], ids=["lowering", "growing"])
def test_a_budget_chosen_while_the_optimizer_is_offloaded_leaves_room_for_it(job, flags):
    paired = ("trainer.recompute_old_logprobs_per_minibatch=true",)
    shape = {"overrides": paired, "offload": True, "steps": 5}
    size = job(600, TUNING, **shape).ranks[0].extra / 0.98
    tokens = 600 if flags is TUNING else 200
    run = job(tokens, flags, size, **shape)
    first, *later = (figures["peak"] / size for figures in training_passes(run))
    print(f"{RELEASE}: the passes fill {first:.0%}, and then {[f'{fraction:.0%}' for fraction in later]}")
    if RELEASE.version.release < (0, 4):  # stock keeps a model's worth more after one step, which nothing predicts
        assert later.pop(0) < 0.95
    assert 0.75 < max(later) < 0.91


@pytest.mark.slow
@pytest.mark.parametrize("crowded", [pytest.param({2}, id="once"), pytest.param({0, 1}, id="at first")])
def test_memory_that_another_process_holds_for_a_while_limits_only_those_passes(job, device_for, workers, crowded):
    def crowd():
        step, numbers = workers.Trainer.step, itertools.count()

        def crowded_step(*args):
            memory.counter().foreign = int(0.45 * size) * (next(numbers) in crowded)
            return step(*args)

        workers.Trainer.step = crowded_step

    size = 1.7 * device_for()[0]
    flags = TUNING | {"autotune": {"target": 0.85}}
    run = job(TRIAL_BUDGET, flags, size, steps=4, before=crowd, after=lambda *_: training_budget())
    tokens = [figures["tokens"] for figures in training_passes(run)]
    assert tokens[max(crowded)] < 0.85 * TRIAL_BUDGET < tokens[-1]
    assert run.ranks[0].extra == TRIAL_BUDGET


@pytest.mark.slow
def test_a_sleeping_engines_unmapped_memory_counts_as_free(job, device_for):
    size = 1.3 * device_for()[0]
    run = job(
        TRIAL_BUDGET,
        TUNING,
        size,
        before=lambda: memory.counter().add_unmapped(int(size)),
        after=lambda *_: training_budget(),
    )
    assert run.ranks[0].extra == TRIAL_BUDGET
    assert max(figures["peak"] for figures in training_passes(run)) < size


@pytest.mark.slow
def test_after_running_out_of_memory_a_restart_uses_less(job, device_for, tmp_path, capfd):
    size, flags = device_for()[0], TUNING | {"dir": tmp_path}
    with pytest.raises(RankFailedError, match="out of memory"):
        job(2048, flags, size)
    (file,) = tmp_path.glob("autotune/train-*.json")
    assert f"A restart will use at most {TRAINING_BUDGET}=" in capfd.readouterr().err
    assert job(2048, flags, size, after=lambda *_: training_budget()).ranks[0].extra <= 700
    assert f"delete {file} to forget that" in capfd.readouterr().err


@pytest.mark.slow
def test_all_ranks_follow_the_fullest(job, device_for):
    def crowd_the_second_rank():
        if os.environ["RANK"] == "1":
            memory.counter().size = int(0.93 * size)

    size = device_for(pp=2)[0]
    run = job(
        TRIAL_BUDGET, TUNING, size, steps=3, before=crowd_the_second_rank, after=lambda *_: training_budget(), pp=2
    )
    assert run.ranks[0].extra == run.ranks[1].extra < TRIAL_BUDGET


@pytest.mark.slow
def test_a_loss_that_depends_on_its_micro_batch_keeps_its_budget(job, capfd):
    dependent = (setting("actor.policy_loss.loss_mode=kl_cov", "algorithm.policy_loss_type=kl_cov"),)
    stock = job(600, None, overrides=dependent)
    flags = STRICT | {"autotune": {"target": 0.7}}
    patched = job(600, flags, stock.ranks[0].extra * 1.01, overrides=dependent, after=lambda *_: training_budget())
    assert patched.ranks[0].extra == 600
    assert_same_learning(stock, patched)
    assert patched.ranks[0].patches["autotune"].state == "unsupported"
    assert f"autotune would set {TRAINING_BUDGET}=" in capfd.readouterr().err


@pytest.mark.slow
def test_a_fault_on_one_rank_turns_it_off_on_all_without_a_hang(job):
    def break_the_second_rank():
        if os.environ["RANK"] == "1":
            from rlpatch.batching.budget import device_memory

            device_memory.PeakReading = None

    run = job(TRIAL_BUDGET, TUNING, before=break_the_second_rank, dp=2)
    assert [rank.patches["autotune"].state for rank in run.ranks] == ["failed"] * 2


@claimed("FSDP and FSDP2 workers")
@pytest.mark.slow
@pytest.mark.skipif(OLDEST, reason="verl 0.5 has no way to remove FSDP's padding on a CPU")
def test_a_long_response_job_that_runs_out_of_memory_when_stock_finishes_when_patched(train):
    """FSDP, a token budget of about two full responses, a KL loss, and a vocabulary far wider than the model."""
    settings = ["model.use_remove_padding=True", "model.enable_gradient_checkpointing=True"]
    settings += ["actor.kl_loss_type=low_var_kl", "actor.entropy_coeff=0.001"]
    overrides = (
        *for_actor_and_ref("strategy=fsdp"),
        token_budget(1000),
        *(setting(assignment, "") for assignment in settings),
    )
    batches = [make_rollouts(seed, longest=470) for seed in range(2)]
    run = functools.partial(
        train, Layout(dp=2, overrides=overrides), batches=batches, vocabulary=VOCABULARY, after=peak
    )
    stock, patched = (max(rank.extra for rank in run(flags, device=1 << 40).ranks) for flags in (None, {}))
    print(f"{RELEASE}: peak {stock / MIB:.0f} MiB when stock, {patched / MIB:.0f} MiB when patched")
    with pytest.raises(RankFailedError, match="out of memory"):
        run(None, device=stock / 2)
    assert len(run({}, device=stock / 2).losses) == 2
