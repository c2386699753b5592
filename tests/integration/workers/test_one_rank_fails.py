"""An error in a patch on one rank: the job goes on with stock's results, or stops with that error. It never hangs."""

import functools
import importlib
import os
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch

from rlpatch.core import votes
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness import collectives
from tests.harness.layout import Layout
from tests.harness.rollouts import make_rollouts
from tests.integration.workers import injection
from tests.integration.workers.checks import SMOOTH, TOLERANCE, ddp, gradient_gap, token_budget
from tests.integration.workers.injection import CULPRIT, MOMENTS, PATCHES, InjectedError, Injector, places_of, rounds
from tests.support import NEWEST, TRAINER

pytestmark = pytest.mark.skipif(not NEWEST, reason="the newest release of each trainer is enough")
slow = pytest.mark.slow
SHAPES = ["dp", "tp", "pp"]
OVERLAP = (ddp("overlap_grad_reduce=true"), ddp("overlap_param_gather=true"))
# Megatron makes this group in every job, and using it costs no device memory.
ON_THE_HOST = "DATA_PARALLEL_GROUP_GLOO "
# Only a whole job under Ray, another backend or another training loop comes to these.
OUT_OF_REACH = {
    *("BEGIN_LOOP", "END_LOOP_STEP", "LOG_METRICS", "MICRO_BATCH", "ROLLOUT", "TRAINER_TIMER"),
    *("BUILD_TRAINER", "TRAINING_LOOP", "REQUEST_SAVE"),
    *("START_ENGINE", "SPAWN_ENGINE", "DECODE_STEP", "PREEMPT"),
    *("run_entry_point", "start_logger", "CONNECT", "SUBMIT_JOB"),
    *("pad_single_sample", "shard_without_padding"),  # a vision model, and another format of checkpoint
    "detach_probabilities",  # an MoE model
}
if TRAINER == "skyrl":
    OUT_OF_REACH |= {"register_training_hooks", "plan_on_plain_numbers", "make_tokens_ragged"}
    OUT_OF_REACH |= {"BEGIN_BATCH", "SPLIT", "PARTITION", "REQUEST_LOG_PROBS", "WRITE_CHECKPOINT"}
    OUT_OF_REACH |= {"estimate_without_suffix"}


@dataclass
class Seen:
    injector: Injector
    collectives: dict
    groups: list
    drivers_patches: dict


@pytest.fixture(scope="module")
def job(train):
    """Two steps with offload and a token budget, then a checkpoint. Overlap is on unless the job is stock."""

    def job(shape, flags, injector=None, before=lambda: None):
        def prepare():
            # autotune acts only where there is a device. Counting its bytes would only slow these jobs down.
            os.environ.update({memory.SIZE_VARIABLE: str(1 << 32), memory.UNCOUNTED_VARIABLE: "1"})
            collectives.record()
            before()
            if injector:
                injector.install()

        def finish(trainer, folder):
            trainer.save(folder / "saved")
            trainer.load(folder / "saved")
            in_driver = {name: live.installed() for name, live in injection.drivers_patches.items()}
            return Seen(injector, collectives.sequences(), collectives.used_groups(), in_driver)

        overrides = (SMOOTH, token_budget(135), *(() if flags is None else OVERLAP))
        layout = Layout(**{shape: 2}, offload=True, overrides=overrides)
        batches = [make_rollouts(seed, longest=24) for seed in range(2)]
        return train(layout, flags, batches=batches, before=prepare, after=finish)

    return job


@pytest.fixture(scope="module")
def stock(job):
    return functools.cache(lambda shape: job(shape, None))


@pytest.fixture(scope="module")
def unharmed(job):
    return functools.cache(lambda shape: job(shape, {}, Injector()))


def assert_as_stock(stock, patched):
    assert collectives.mismatches([rank.extra.collectives for rank in patched.ranks]) == []
    assert gradient_gap(stock, patched) < TOLERANCE
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        on_devices = {group for group in after.extra.groups if not group.startswith(ON_THE_HOST)}
        assert on_devices <= set(before.extra.groups)
        assert len(after.weights) == 2
        torch.testing.assert_close(after.weights, before.weights, rtol=0, atol=1e-5)


@slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_patched_job_uses_no_group_of_devices_that_stock_does_not(stock, unharmed, shape):
    assert_as_stock(stock(shape), unharmed(shape))
    assert all(outcome.state != "failed" for rank in unharmed(shape).ranks for outcome in rank.patches.values())


@slow
def test_the_faults_can_reach_every_handler(unharmed):
    reached = {place for shape in SHAPES for place in unharmed(shape).ranks[int(CULPRIT)].extra.injector.calls}
    every = {(patch.name, place) for patch in PATCHES if patch.is_on_by_default for place in places_of(patch)}
    assert {place for _, place in every - reached} <= OUT_OF_REACH


def inject(job, stock, unharmed, shape, moment, faults):
    reached = unharmed(shape).ranks[int(CULPRIT)].extra.injector.calls
    # A failure elsewhere changes how often a place is reached, so the later call is not the last.
    due = {place: max(reached[place] // 2, 2) if moment == "later call" else 1 for place in faults}
    patched = job(shape, {}, Injector(due, on_the_way_out=moment == "on the way out"))
    culprit = patched.ranks[int(CULPRIT)]
    assert_as_stock(stock(shape), patched)
    for name, place in culprit.extra.injector.fired:
        outcomes = culprit.extra.drivers_patches if injection.is_in_driver((name, place)) else culprit.patches
        assert outcomes["balance" if name == "batching" else name].state == "failed"  # the pipeline has no status
    return culprit.extra.injector.fired


@slow
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_an_error_in_any_handler_leaves_the_job_as_stock(job, stock, unharmed, shape, moment):
    every = rounds(moment, unharmed(shape).ranks[int(CULPRIT)].extra.injector.calls)
    jobs = len(every)
    for faults in every:
        fired = inject(job, stock, unharmed, shape, moment, faults)
        if hidden := set(faults) - fired:  # another patch's failure kept the job from coming there
            assert inject(job, stock, unharmed, shape, moment, hidden) == hidden
            jobs += 1
    print(f"{shape} 2, {moment}: {sum(map(len, every))} faults in {jobs} jobs")


def test_the_first_job_of_the_sweep_is_as_stock(job, stock, unharmed):
    faults = rounds("first call", unharmed("tp").ranks[int(CULPRIT)].extra.injector.calls)[0]
    fired = inject(job, stock, unharmed, "tp", "first call", faults)
    assert {injection.is_in_driver(fault) for fault in fired} == {True, False}


def test_errors_in_every_patch_that_ranks_share_leave_the_job_as_stock(job, stock, unharmed):
    faults = {
        ("batching", "MICRO_BATCHES"),
        ("overlap", "OPTIMIZER"),
        ("logits", "COMPUTE_LOG_PROBS"),
    }
    assert inject(job, stock, unharmed, "tp", "later call", faults) == faults


def breaking(target):
    def fail(*_, **__):
        raise InjectedError(f"injected at {target}")

    def before():
        module, _, path = target.partition(":")
        *owners, name = path.split(".")
        if os.environ["RANK"] == CULPRIT:
            setattr(functools.reduce(getattr, owners, importlib.import_module(f"rlpatch.{module}")), name, fail)

    return before


@slow
@pytest.mark.parametrize(
    ("name", "target", "shape"),
    [
        ("pack", "planning.packing:tightest", "pp"),
        ("pack", "planning.packing:even_out", "dp"),
        ("prefix", "batching.prefix_tree:prefix_hashes", "tp"),
        ("balance", "batching.exchange:Exchange.pack", "dp"),
        ("skip", "batching.execution:Execution.collate", "dp"),
        ("autotune", "batching.budget.tuning:choose", "dp"),
        ("recompute", "planning.memory:Forecast.layers_to_keep", "pp"),
        ("overlap", "trainers.megatron.ddp:MegatronReplicas.reduce_only_after_last_micro_batch", "dp"),
        ("overlap", "trainers.megatron.ddp:MegatronReplicas.checksums", "dp"),
        ("logits", "ops.deferred:check", "tp"),
    ],
)
def test_an_error_before_the_last_vote_turns_the_patch_off_on_all_ranks(job, stock, name, target, shape):
    patched = job(shape, {}, before=breaking(target))
    assert_as_stock(stock(shape), patched)
    for rank in patched.ranks:
        assert rank.patches[name].state == "failed"
        assert f"injected at {target}" in rank.patches[name].reason


@slow
@pytest.mark.parametrize("target", ["ops.deferred:Source.softmax_stats", "ops.notes:view"])
def test_a_bug_in_one_ranks_lazy_logits_changes_no_collective(job, stock, target):
    def before():
        from rlpatch.ops import deferred

        check = deferred.check
        deferred.check = lambda device: (check(device), breaking(target)())

    patched = job("tp", {}, before=before)
    assert_as_stock(stock("tp"), patched)
    assert patched.ranks[0].patches["logits"].state == "applied"
    assert patched.ranks[0].patches["logits"].reason != patched.ranks[int(CULPRIT)].patches["logits"].reason


@slow
@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("trainers.megatron.ddp:MegatronReplicas.gather_parameters", "dp"),
        ("trainers.megatron.ddp:MegatronReplicas.agree", "dp"),
        ("ops.softmax:SoftmaxStats.join", "tp"),
    ],
)
def test_an_error_in_a_collective_that_other_ranks_have_entered_stops_the_job(job, monkeypatch, target, shape):
    monkeypatch.setattr(votes, "LONGEST_WAIT", timedelta(seconds=10))  # for the others, if the error is in the probe
    with pytest.raises(RankFailedError, match=f"injected at {target}"):
        job(shape, {}, before=breaking(target))
