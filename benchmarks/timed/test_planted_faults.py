"""Real two-rank training with one fault planted in each run, diagnosed from its record."""

import gc
import os
import time

import pytest

import rlpatch
from rlpatch.tools.diagnose.readers.any_file import read_steps
from rlpatch.tools.diagnose.verdict import diagnose
from tests.harness.layout import Layout
from tests.harness.rollouts import Rollouts, make_rollouts
from tests.integration.workers.checks import FROZEN, setting
from tests.support import RELEASE, with_model

pytestmark = pytest.mark.skipif(str(RELEASE) != "verl 0.9.1", reason="records are alike, so one release will do")
TWO_RANKS = Layout(dp=2, overrides=(FROZEN,))


def make_rank_1_slow():
    from transformer_engine.pytorch import DotProductAttention

    attend = DotProductAttention.forward
    if os.environ["RANK"] == "1":
        DotProductAttention.forward = lambda *args, **kwargs: time.sleep(0.1) or attend(*args, **kwargs)


def share_a_core():
    """Then whatever else the machine does slows both ranks alike."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


@pytest.fixture(scope="module")
def faults(train):
    def faults(steps, flags=None, before=None, each_step=None, batch=None, shape=TWO_RANKS, syncs=1):
        def loop(trainer, _):
            rlpatch.step()
            for number in range(1, steps + 1):
                trainer.step((batch or make_rollouts)(number))
                for _ in range(syncs):
                    trainer.sync_weights()
                if each_step:
                    each_step(number)
                rlpatch.step()

        def prepare():
            share_a_core()
            if before:
                before()

        diagnosis = diagnose(read_steps(train(shape, flags or {}, steps=0, before=prepare, after=loop).folder))
        assert diagnosis.steps.timed >= steps
        return {finding.kind: finding for finding in diagnosis.findings if finding.fault}

    return faults


def short(seed):
    return make_rollouts(seed, longest=16)


def test_the_leak_is_a_creep_in_backward_alone(faults):
    creep = faults(24, {"autograd_leak": False}, batch=short, syncs=10)["creep"]
    assert (creep.phase, creep.cause) == ("backward", "autograd hooks leaked by weight syncs")
    assert creep.evidence["growth"] > 0.3
    assert "RLPATCH_AUTOGRAD_LEAK=1" in creep.fix


def test_the_patched_run_has_no_fault(faults):
    assert faults(24, batch=short, syncs=10) == {}


def test_a_sleeping_rank_is_a_slow_device(faults):
    straggler = faults(5, before=make_rank_1_slow, batch=short)["straggler"]
    assert (straggler.rank, straggler.cause, straggler.likely) == (1, "a slow device", True)
    assert straggler.phase == "log_prob"  # it sleeps in every forward pass, and two of the three are these


def test_the_rank_that_waits_is_told_from_the_slow_one(train):
    quick, slow = with_model(train(TWO_RANKS, {}, steps=1, before=make_rank_1_slow).report)
    slept_in_training = 0.1 * 4 * slow["micro_batches"]  # four layers
    assert slow["phases"]["forward"] > slept_in_training
    assert quick["wait_s"] > slept_in_training, (quick["wait"], quick["phases"])


def long_rows_last(seed):
    few, many = make_rollouts(seed, longest=8), make_rollouts(seed, longest=1000)
    half = len(few) // 2
    longest = sorted(many.responses, key=len)[half:]
    return Rollouts(few.prompts, few.responses[:half] + longest, few.advantages)


def test_skewed_lengths_are_more_tokens(faults):
    budget = Layout(dp=2, overrides=(FROZEN, setting("actor.ppo_max_token_len_per_gpu=2048", "")))

    def partition_in_order():
        from tests.harness.verl.workers import Trainer

        Trainer._balance = lambda *_: {}  # what `trainer.balance_batch=False` does

    straggler = faults(8, {"balance": False}, partition_in_order, batch=long_rows_last, shape=budget)["straggler"]
    assert (straggler.rank, straggler.cause) == (1, "more tokens")
    assert "RLPATCH_BALANCE=1" in straggler.fix


def test_collections_on_one_rank_are_a_periodic_stall(faults):
    ends = []

    def collect(number):
        """For as long as two steps take, however busy the machine is."""
        ends.append(time.perf_counter())
        if os.environ["RANK"] == "1" and number % 5 == 0:
            gc.unfreeze()
            while time.perf_counter() - ends[-1] < ends[-1] - ends[-3]:
                gc.collect()

    stall = faults(32, each_step=collect, batch=short)["periodic_stall"]
    assert (stall.period, stall.rank, stall.cause, stall.likely) == (5, 1, "garbage collections (gc)", False)
