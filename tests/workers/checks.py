import torch

from rlpatch.rehearsal.layout import Layout
from tests.support import TRAINER

STRICT = {"strict": True, "balance": False, "pack": False, "overlap": False}  # the rest leave every bit as it is
# With a second optimizer step in each batch, the loss depends on what the first one learned.
TWO_MINI_BATCHES = {
    "verl": "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "skyrl": "trainer.policy_mini_batch_size=4",
}[TRAINER]


def layout(*overrides, **shape):
    return Layout(**shape, overrides=(TWO_MINI_BATCHES, *overrides))


def for_actor_and_ref(setting):
    return [f"++actor_rollout_ref.{role}.{setting}" for role in ("actor", "ref")]


def assert_identical(stock, patched):
    assert patched.losses == stock.losses
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert all(gradient.abs().max() > 0 for gradient in before.gradients)
        assert before.gradients
        torch.testing.assert_close(after.gradients, before.gradients, rtol=0, atol=0)
        torch.testing.assert_close(after.weights, before.weights, rtol=0, atol=0)


def assert_every_patch_ran(patched):
    for rank in patched.ranks:
        for name, outcome in rank.patches.items():
            assert outcome.state in ("applied", "not_needed", "disabled"), (name, outcome)
            assert outcome.calls > 0 or outcome.state != "applied", name


def assert_leak_is_fixed(stock, patched):
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert before.hooks[-1] > before.hooks[0]
        assert after.hooks == [0] * len(before.hooks)
