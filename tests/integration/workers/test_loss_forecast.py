"""What `check` forecasts of verl's losses, against this release's own loss functions."""

import pytest

from rlpatch.job import Observed
from rlpatch.trainers.verl.job import WORKERS, live_job
from tests.support import RELEASE, TRAINER

pytestmark = pytest.mark.skipif(
    TRAINER != "verl" or RELEASE.version.release < (0, 7), reason="for verl's engine workers"
)
MODES = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def gradient(actor, micro_batches):
    """Return the loss's gradient, with each micro-batch padded to its longest sample as verl's trainer pads it."""
    import torch
    from verl.trainer.ppo.core_algos import get_policy_loss_fn

    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor([2, 9, 3, 12, 5, 7])
    mask = torch.arange(12) < lengths[:, None]
    old, noise = -torch.rand(6, 12, generator=generator), 0.3 * torch.randn(6, 12, generator=generator)
    new, advantages = (old + noise).requires_grad_(), torch.randn(6, 1, generator=generator).expand(6, 12)
    actor.global_batch_info.update(dp_size=1, batch_num_tokens=int(mask.sum()), global_batch_size=6)
    actor.global_batch_info["loss_scale_factor"] = actor.loss_scale_factor
    for samples in micro_batches:
        inputs = {"old_log_prob": old, "log_prob": new, "advantages": advantages, "response_mask": mask}
        cut = {name: tensor[samples, : lengths[samples].max()] for name, tensor in inputs.items()}
        loss, _ = get_policy_loss_fn(actor.policy_loss.loss_mode)(
            **cut, loss_agg_mode=actor.loss_agg_mode, config=actor
        )
        loss.backward()
    return new.grad


@pytest.mark.parametrize("scale", [None, 12])
@pytest.mark.parametrize("mode", MODES)
def test_no_loss_that_is_called_independent_depends_on_the_micro_batches(workers, mode, scale):
    import torch
    from verl.trainer.ppo import core_algos
    from verl.workers.config import ActorConfig, PolicyLossConfig

    try:
        core_algos.agg_loss(torch.ones(1, 1), torch.ones(1, 1), mode)
    except ValueError:
        pytest.skip("not in this release")
    wrongly_trusted, trusted = [], []
    for loss in core_algos.POLICY_LOSS_REGISTRY:
        policy = PolicyLossConfig(loss_mode=loss, **({"dro_beta": 0.1} if loss == "dro" else {}))
        settings = {"loss_agg_mode": mode, "loss_scale_factor": scale, "policy_loss": policy}
        actor = ActorConfig(strategy="megatron", rollout_n=1, use_dynamic_bsz=True, **settings)
        if live_job({WORKERS: {"actor": actor}}, Observed(uses_engines=True)).loss_forecast().implied().repack is None:
            trusted.append(loss)
            if not torch.allclose(gradient(actor, [[0, 1, 2], [3, 4, 5]]), gradient(actor, [[0], [2, 4], [1, 3, 5]])):
                wrongly_trusted.append(loss)
    assert wrongly_trusted == []
    assert ("vanilla" in trusted) == (mode != "seq-mean-token-sum-norm" or scale is not None)
