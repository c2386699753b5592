"""Faults that the `fixed-later` rule names, on the real trainer."""

import pytest
import torch

from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.layout import Layout
from tests.harness.rollouts import make_rollouts
from tests.integration.workers.checks import OLDEST, ONLY_LOGITS, TOLERANCE, setting
from tests.support import RELEASE, TRAINER

pytestmark = [pytest.mark.slow, pytest.mark.skipif(TRAINER != "verl", reason="the faults are verl's")]


def one_step(train, assignment, flags=None):
    layout = Layout(overrides=(setting(assignment, ""),))
    return train(layout, flags, batches=[make_rollouts(0, longest=8)]).ranks[0].steps[0]


def test_only_the_oldest_release_ignores_the_temperature(train):
    hot, cold = (one_step(train, f"rollout.temperature={value}").log_probs for value in (1.0, 0.5))
    assert torch.equal(hot, cold) == OLDEST


@pytest.mark.skipif(not OLDEST, reason="later releases have the fix")
def test_an_entropy_bonus_trains_only_with_the_logits_patch(train):
    with pytest.raises(RankFailedError, match="modified by an inplace operation"):
        one_step(train, "actor.entropy_coeff=100")
    with_bonus, without = (one_step(train, f"actor.entropy_coeff={value}", ONLY_LOGITS) for value in (100, 0))
    assert with_bonus.grad_norm > (1 + TOLERANCE) * without.grad_norm


@pytest.mark.skipif(RELEASE.version.release[:2] != (0, 8), reason="the rule is for verl 0.8")
def test_a_save_without_the_distributed_optimizer_raises(train):
    layout = Layout(overrides=(setting("actor.megatron.use_distributed_optimizer=False", ""),))
    with pytest.raises(RankFailedError, match="'NoneType' object has no attribute 'storage'"):
        train(layout, None, steps=1, after=lambda trainer, folder: trainer.save(folder / "saved"))


@pytest.mark.skipif(not OLDEST, reason="later releases have the fix")
def test_a_checkpoint_that_mbridge_saved_cannot_be_loaded(train):
    def save_and_load(trainer, folder):
        trainer.save(folder / "saved")
        trainer.load(folder / "saved")

    with pytest.raises(RankFailedError, match="is not a distributed checkpoint"):
        train(Layout(), None, steps=1, after=save_and_load)
