"""What the tests of `skip` and `prefix` share: GRPO groups, common settings, and a count of the tokens computed."""

import functools

import torch

from tests.harness import forcing
from tests.harness.rollouts import make_groups
from tests.integration.workers.checks import (
    UNVERIFIED,
    setting,
    token_budget,
)
from tests.integration.workers.micro_batches import is_real_pass

HALF_ZERO_ADVANTAGE = [make_groups(seed, prompt=40, response=12, dead=0.5) for seed in range(2)]
NO_KL = setting("actor.use_kl_loss=False", "algorithm.use_kl_loss=false")
WITH_KL = (
    setting("actor.use_kl_loss=True", "algorithm.use_kl_loss=true"),
    setting("actor.kl_loss_coef=1", "algorithm.kl_loss_coef=1"),
)
ONE_OPTIMIZER_STEP = setting("actor.ppo_mini_batch_size=8", "policy_mini_batch_size=8")
LARGE_BUDGET = token_budget(600)  # a micro-batch holds several samples of one prompt
tokens = {"training": 0, "forward_only": 0, "head": 0}
expert_biases = []


def transformer_settings(*assignments):
    """Return the overrides that set these fields of Megatron's TransformerConfig."""
    return tuple(
        setting(
            f"actor.megatron.override_transformer_config.{assignment}",
            f"policy.megatron_config.transformer_config_kwargs.{assignment}",
        )
        for assignment in assignments
    )


def router_settings(*assignments):
    """Return the overrides for MoE router fields, which SkyRL keeps outside `transformer_config_kwargs`."""
    return tuple(
        setting(f"actor.megatron.override_transformer_config.{assignment}", f"policy.megatron_config.{assignment}")
        for assignment in assignments
    )


BALANCING = router_settings("moe_router_load_balancing_type=aux_loss", "moe_aux_loss_coeff=1.0")
Z_LOSS, CAPACITY = transformer_settings("moe_z_loss_coeff=0.1"), transformer_settings("moe_expert_capacity_factor=0.5")
RECOMPUTE = transformer_settings("recompute_granularity=full", "recompute_method=uniform", "recompute_num_layers=1")


def count_tokens():
    """Count in `tokens` those that reach the first layer's MLP, and the head. Call it before the model is built."""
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


def train_stock_and_patched(train, shape, flags=None, **options):
    """Train on the same batches without rlpatch, and then with every patch but `verify`. Both count their tokens."""
    options = {"batches": HALF_ZERO_ADVANTAGE, "before": count_tokens, "after": lambda *_: tokens} | options
    return train(shape, **options), train(shape, UNVERIFIED | (flags or {}), **options)


def fraction_computed(stock, patched, kind):
    """Return the patched run's tokens of one kind, as a fraction of stock's."""
    before, after = (sum(rank.extra[kind] for rank in run.ranks) for run in (stock, patched))
    return after / before


def outcome_of(training, name):
    """Return the status of a patch on rank 0."""
    return training.ranks[0].patches[name]


def allowing(*shortcuts):
    """Return a `before` hook that counts tokens, and makes rlpatch take these shortcuts whatever it finds."""
    return lambda: (forcing.allow(*shortcuts), count_tokens())


force_dropping = allowing("rebalance", "repack", "drop_masked", "drop_zero_advantage")
force_sharing = allowing("share_prefixes", "rebalance")


def add_expert_bias():
    """Give each router a bias, after the bridge has read the config: the checkpoint has no such weight."""
    from megatron.core.transformer.moe.router import TopKRouter

    init = TopKRouter.__init__

    def with_bias(self, config, *args, **kwargs):
        vars(config).update(moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid")
        init(self, config, *args, **kwargs)
        self.expert_bias = self._buffers.pop("expert_bias")
        expert_biases.append(self.expert_bias)

    TopKRouter.__init__ = with_bias
