"""Features of Megatron that only a GPU can run, and what the batch pipeline makes of them."""

import pytest
import torch

from rlpatch.batching.exchange import Exchange, unpack
from rlpatch.batching.objections import Objections
from rlpatch.batching.probe import Drift
from rlpatch.trainers.megatron import saved_state, settings, sharing

EXPERTS = {"num_moe_experts": 8, "moe_router_load_balancing_type": "none"}
HYBRID_EP = EXPERTS | {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}


def allowed(config):
    return settings.objections(config, training=True, joins_samples=True).implied()


@pytest.mark.parametrize(
    ("config", "shortcut", "reason"),
    [
        ({"dsa_indexer_loss_coeff": 0.001}, "drop_zero_advantage", "indexer"),
        ({"dsa_indexer_loss_coeff": 0.001}, "share_prefixes", "indexer"),
        ({"fine_grained_activation_offloading": True}, "rerun", "first schedule"),
        ({"fp4": "e2m1"}, "share_prefixes", "FP4"),
        (EXPERTS | {"moe_expert_rank_capacity_factor": 1.2}, "repack", "capacity"),
        (HYBRID_EP, "rerun", "HybridEP"),
    ],
)
def test_a_feature_rules_out_the_shortcut_that_would_change_it(config, shortcut, reason):
    assert reason in getattr(allowed(config), shortcut).reason


@pytest.mark.parametrize("config", [EXPERTS, HYBRID_EP | {"moe_hybridep_pad_uneven_dispatch_inputs": True}])
def test_others_rule_out_nothing(config):
    assert allowed(config) == Objections()


def test_one_noisy_token_among_many_ranks_is_no_mismatch():
    noisy, sound = torch.tensor([0.4]), torch.full((63,), 0.03)
    pooled, broken = Drift(), Drift()
    pooled.add([torch.zeros(1), torch.zeros(63)], [noisy, sound])
    broken.add([torch.zeros(64)], [noisy.repeat(64)])
    assert (pooled.exceeds(0.15), broken.exceeds(0.15)) == (False, True)


def test_delayed_fp8_scales_are_put_back():
    class Scaling:
        def __init__(self):
            self.scale, self.amax_history = torch.ones(3), torch.zeros(4, 3)

    layer, scaling = torch.nn.Module(), Scaling()
    layer.fp8_meta = {"scaling_fwd": scaling}
    restores = list(saved_state._save_fp8_scales([layer]))
    scaling.scale.mul_(2)
    scaling.amax_history.add_(1)
    for restore in restores:
        restore()
    assert (scaling.scale.tolist(), scaling.amax_history.any()) == ([1.0] * 3, False)


@pytest.mark.parametrize(("tokens", "backward"), [(1000, "Embedding"), (300_000, "IndexSelect")])
def test_the_embedding_kernel_is_not_given_more_than_it_can_index(tokens, backward):
    hidden = torch.empty(10, 7168, device="meta", requires_grad=True)
    node = sharing._take(hidden, torch.zeros(tokens, dtype=torch.long, device="meta")).grad_fn
    assert backward in node.name() + node.next_functions[0][0].name()


def test_an_image_that_several_samples_have_is_sent_once(monkeypatch):
    monkeypatch.setattr(Exchange, "size", 2)
    image = torch.randn(256, 1176)
    _, buffer = Exchange(None).pack({number: image.clone() for number in range(8)}, dict.fromkeys(range(8), 1))
    assert len(buffer) < 1.1 * image.nbytes
    assert [received.equal(image) for received in unpack([buffer]).values()] == [True] * 8


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_tower_whose_copies_drift_apart_keeps_the_log_prob_passes_as_stocks_too(is_frozen):
    config = {"deepstack_visual_indexes": [8], "sequence_parallel": True} | dict.fromkeys(
        settings.FROZEN_TOWER, is_frozen
    )
    objections = settings.objections(config, training=False, joins_samples=False).implied()
    assert bool(objections.repack) == bool(objections.reuse_forward) == (not is_frozen)
