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
EXACT = dict.fromkeys(("balance", "pack", "logits", "skip", "prefix", "autotune", "verify"), False)
STRICT = {"strict": True, "overlap": False} | EXACT
ALL_THE_WORK = {"skip": False, "prefix": False}
UNVERIFIED = {"verify": False}  # so that the other guards must hold alone
ONLY_LOGITS = STRICT | {"logits": True}
# With a second optimizer step in each batch, the loss depends on what the first one learned.
TWO_MINI_BATCHES = {
    "verl": "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "skyrl": "trainer.policy_mini_batch_size=4",
}[TRAINER]


# After a weight sync they always offload, and load again only if they were told to offload.
ENGINE_WORKERS_OF_0_7 = [
    "trainer.use_legacy_worker_impl=disable",
    "++actor_rollout_ref.actor.megatron.param_offload=True",
]


def own_code(source):
    """Run the source as a job's own module. What is in the `tests` package is taken for an instrument, and trusted."""
    exec(textwrap.dedent(source), {"__name__": "plugin"})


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


GATHERS_ITSELF = TRAINER == "skyrl" and RELEASE.version.release >= (0, 5)  # before exports and checkpoints
OLDEST = str(RELEASE) == "verl 0.5.0"
BASE = for_actor_and_ref("megatron.use_mbridge=False") if OLDEST else ()  # under mbridge it ignores DDP settings
has_entropy = pytest.mark.skipif(OLDEST, reason="stock 0.5.0 fails with an entropy bonus")


def exporter(experts):
    return () if experts else BASE  # verl 0.5 loads experts only through mbridge


def setting(verl, skyrl):
    """One setting in each trainer's words."""
    return f"++actor_rollout_ref.{verl}" if TRAINER == "verl" else f"trainer.{skyrl}"


# Adam with this epsilon does not magnify rounding, yet moves the weights enough to show stale ones.
SMOOTH = setting(
    "actor.optim.override_optimizer_config.adam_eps=0.01",
    "policy.megatron_config.optimizer_config_kwargs.adam_eps=0.01",
)
SMOOTH = FROZEN if OLDEST else SMOOTH  # 0.5.0 has no such setting


BF16 = (
    tuple(for_actor_and_ref("megatron.dtype=bfloat16")) * (not OLDEST)
    if TRAINER == "verl"
    else ("trainer.bf16=true", "trainer.policy.megatron_config.optimizer_config_kwargs.bf16=true")
)


def token_budget(tokens):
    return setting(f"actor.ppo_max_token_len_per_gpu={tokens}", f"max_tokens_per_microbatch={tokens}")


def by_rows(rows):
    if TRAINER == "skyrl":
        return tuple(f"trainer.micro_{kind}_batch_size_per_gpu={rows}" for kind in ("train", "forward"))
    return tuple(
        setting(f"actor.{each}", "") for each in ("use_dynamic_bsz=False", f"ppo_micro_batch_size_per_gpu={rows}")
    )


def ddp(option):
    return setting(f"actor.megatron.override_ddp_config.{option}", f"policy.megatron_config.ddp_config.{option}")


# The legacy workers' default loss depends on the grouping, and this one does not.
INDEPENDENT_LOSS = (
    tuple(
        f"++actor_rollout_ref.actor.{each}"
        for each in ("loss_agg_mode=seq-mean-token-mean", "use_dynamic_bsz=False", "ppo_micro_batch_size_per_gpu=2")
    )
    if LEGACY
    else ()
)


def largest(values):
    """Python's own `max` passes over a NaN, and a NaN must fail whichever way it is compared."""
    return torch.tensor([float(value) for value in values], dtype=torch.float64).max().item()


def gradient_gap(stock, patched):
    """The largest difference in any gradient, over all ranks and optimizer steps, against that step's largest."""
    return largest(
        0 if torch.equal(before, after) else (before - after).abs().max() / before.abs().max()
        for stock_rank, patched_rank in zip(stock.ranks, patched.ranks, strict=True)
        for before, after in zip(stock_rank.gradients, patched_rank.gradients, strict=True)
    )


def differing_metrics(stock, patched):
    found = {}
    for steps in zip(stock.ranks[0].steps, patched.ranks[0].steps, strict=True):
        found |= metrics.differences(*(metrics.comparable(step.metrics) for step in steps), TOLERANCE)
    return found


def assert_same_learning(stock, patched):
    assert gradient_gap(stock, patched) < TOLERANCE
    for before, after in zip(stock.ranks[0].steps, patched.ranks[0].steps, strict=True):
        torch.testing.assert_close(after.log_probs, before.log_probs, rtol=TOLERANCE, atol=0)
    assert differing_metrics(stock, patched) == {}
