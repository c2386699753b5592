"""Settings in each trainer's words, and the comparisons of a stock run with a patched one."""

import textwrap

import pytest
import torch

from rlpatch.tools.rehearsal import metrics
from tests.harness.layout import Layout
from tests.support import RELEASE, TRAINER

LEGACY = TRAINER == "verl" and RELEASE.version.release < (0, 8)
TOLERANCE = 3e-2 if str(RELEASE) == "verl 0.5.0" else 1e-5  # 0.5.0 can only train in bf16
# Adam turns rounding in a gradient near zero into a whole step, which later gradients would then show.
FROZEN = {"verl": "++actor_rollout_ref.actor.optim.lr=1e-12", "skyrl": "trainer.policy.optimizer_config.lr=1e-12"}[
    TRAINER
]
# The other patches leave every bit as it is.
EXACT = dict.fromkeys(("balance", "pack", "logits", "skip", "prefix", "autotune", "recompute", "verify"), False)
STRICT = {"strict": True, "overlap": False} | EXACT
ALL_THE_WORK = {"skip": False, "prefix": False}  # so that every token is computed
NO_SPENDING = {"recompute": False, "autotune": {"grow": False}}  # so that the peak may not pass stock's
UNVERIFIED = {"verify": False}  # so that the other guards must hold alone
ONLY_LOGITS = STRICT | {"logits": True}
# With a second optimizer step in each batch, the loss depends on what the first one learned.
TWO_MINI_BATCHES = {
    "verl": "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "skyrl": "trainer.policy_mini_batch_size=4",
}[TRAINER]


# After a weight sync, verl 0.7's engine workers always offload, and load again only if they were told to.
ENGINE_WORKERS_OF_0_7 = [
    "trainer.use_legacy_worker_impl=disable",
    "++actor_rollout_ref.actor.megatron.param_offload=True",
]


def own_code(source):
    """Run the source as a job's own module, which the probe watches. Code in the `tests` package is trusted."""
    exec(textwrap.dedent(source), {"__name__": "plugin"})


def layout(*overrides, **shape):
    """Return a job with two optimizer steps in each batch, these overrides, and parallel sizes such as `dp=2`."""
    return Layout(**shape, overrides=(TWO_MINI_BATCHES, *overrides))


def for_actor_and_ref(setting):
    """Return verl's overrides that make one setting for both the actor and the reference model."""
    return [f"++actor_rollout_ref.{role}.{setting}" for role in ("actor", "ref")]


def assert_identical(stock, patched):
    """Assert that the losses, gradients and weights are equal bit for bit, and that no gradient is zero."""
    assert patched.losses == stock.losses
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert all(gradient.abs().max() > 0 for gradient in before.gradients)
        assert before.gradients
        torch.testing.assert_close(after.gradients, before.gradients, rtol=0, atol=0)
        torch.testing.assert_close(after.weights, before.weights, rtol=0, atol=0)


def assert_every_patch_ran(patched):
    """Assert that no patch had trouble on any rank, and that each one that was applied was also called."""
    for rank in patched.ranks:
        for name, outcome in rank.patches.items():
            assert outcome.state in ("applied", "not_needed", "disabled"), (name, outcome)
            if outcome.state == "applied":
                assert outcome.calls > 0, name


def assert_leak_is_fixed(stock, patched):
    """Assert that autograd hooks pile up in stock, and that the patched run leaves none."""
    for before, after in zip(stock.ranks, patched.ranks, strict=True):
        assert before.hooks[-1] > before.hooks[0]
        assert after.hooks == [0] * len(before.hooks)


GATHERS_ITSELF = TRAINER == "skyrl" and RELEASE.version.release >= (0, 5)  # before exports and checkpoints
OLDEST = str(RELEASE) == "verl 0.5.0"
BASE = for_actor_and_ref("megatron.use_mbridge=False") if OLDEST else ()  # under mbridge it ignores DDP settings
has_entropy = pytest.mark.skipif(OLDEST, reason="stock 0.5.0 fails with an entropy bonus")


def exporter(experts):
    """Return the overrides that choose how verl 0.5 loads and exports this model. Other releases need none."""
    return () if experts else BASE  # verl 0.5 loads experts only through mbridge


def setting(verl, skyrl):
    """Return one setting as an override in the words of the trainer under test."""
    return f"++actor_rollout_ref.{verl}" if TRAINER == "verl" else f"trainer.{skyrl}"


# Adam with this epsilon does not magnify rounding, yet moves the weights enough to show stale ones.
SMOOTH = setting(
    "actor.optim.override_optimizer_config.adam_eps=0.01",
    "policy.megatron_config.optimizer_config_kwargs.adam_eps=0.01",
)
SMOOTH = FROZEN if OLDEST else SMOOTH  # 0.5.0 has no such setting


if TRAINER == "verl":
    BF16 = () if OLDEST else tuple(for_actor_and_ref("megatron.dtype=bfloat16"))
else:
    BF16 = ("trainer.bf16=true", "trainer.policy.megatron_config.optimizer_config_kwargs.bf16=true")


def token_budget(tokens):
    """Return the override that gives training's micro-batches this token budget."""
    return setting(f"actor.ppo_max_token_len_per_gpu={tokens}", f"max_tokens_per_microbatch={tokens}")


def by_rows(samples):
    """Return the overrides that give each micro-batch a set number of samples."""
    if TRAINER == "skyrl":
        return tuple(f"trainer.micro_{kind}_batch_size_per_gpu={samples}" for kind in ("train", "forward"))
    return tuple(
        setting(f"actor.{assignment}", "")
        for assignment in ("use_dynamic_bsz=False", f"ppo_micro_batch_size_per_gpu={samples}")
    )


def ddp(option):
    """Return the override that sets one field of Megatron's DDP config."""
    return setting(f"actor.megatron.override_ddp_config.{option}", f"policy.megatron_config.ddp_config.{option}")


# The legacy workers' default loss depends on the micro-batches, and this one does not.
INDEPENDENT_LOSS = (
    tuple(
        f"++actor_rollout_ref.actor.{assignment}"
        for assignment in (
            "loss_agg_mode=seq-mean-token-mean",
            "use_dynamic_bsz=False",
            "ppo_micro_batch_size_per_gpu=2",
        )
    )
    if LEGACY
    else ()
)


def largest(values):
    """Return the largest value, or NaN if there is one. Python's own `max` may pass over a NaN."""
    return torch.tensor([float(value) for value in values], dtype=torch.float64).max().item()


def gradient_gap(stock, patched):
    """Return the largest difference in any gradient, on any rank and in any step, over that step's largest gradient."""
    return largest(
        0 if torch.equal(before, after) else (before - after).abs().max() / before.abs().max()
        for stock_rank, patched_rank in zip(stock.ranks, patched.ranks, strict=True)
        for before, after in zip(stock_rank.gradients, patched_rank.gradients, strict=True)
    )


def differing_metrics(stock, patched):
    """Return the logged metrics that differ in any step by more than the tolerance."""
    differences = {}
    for steps in zip(stock.ranks[0].steps, patched.ranks[0].steps, strict=True):
        differences |= metrics.differences(*(metrics.comparable(step.metrics) for step in steps), TOLERANCE)
    return differences


def assert_same_learning(stock, patched):
    """Assert that the gradients, the log-probs and the logged metrics are stock's, within the tolerance."""
    assert gradient_gap(stock, patched) < TOLERANCE
    for before, after in zip(stock.ranks[0].steps, patched.ranks[0].steps, strict=True):
        torch.testing.assert_close(after.log_probs, before.log_probs, rtol=TOLERANCE, atol=0)
    assert differing_metrics(stock, patched) == {}
