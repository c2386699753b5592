"""The release's own Transformer Engine over the rehearsal's kernels, against plain torch."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

from rlpatch.tools.rehearsal.cpu.kernels import packed
from rlpatch.tools.rehearsal.ranks import RankFailedError, fork_ranks
from tests.integration.workers.checks import OLDEST

BOUNDS = torch.tensor([0, 4, 12], dtype=torch.int32)
BACKENDS = ("FLASH", "FUSED")
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture
def te(workers):
    return importlib.import_module("transformer_engine.pytorch")


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def with_gradients(output, inputs):
    return output.detach(), *torch.autograd.grad(output.square().sum(), inputs)


def plain_attention(query, key, value, window=None):
    """Causal attention on [token, head, channel], where the queries are the sequence's last tokens."""
    key, value = (tensor.repeat_interleave(2, 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    age = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    hidden = (age < 0) | (age > (window or len(key)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value).flatten(1)


def inputs_of_attention():
    return [random(12, heads, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]


def packed_attention(inputs, query_lengths=(4, 8), window=None):
    parts = zip(inputs[0].split(query_lengths), *(tensor.split([4, 8]) for tensor in inputs[1:]), strict=True)
    return with_gradients(torch.cat([plain_attention(*sequence, window) for sequence in parts]), inputs)


def on_ranks(count, backend, work):
    """Transformer Engine remembers its choice of backend, so each case has new processes."""

    def choose_then_work():
        os.environ.update({f"NVTE_{name}_ATTN": f"{name == backend:d}" for name in (*BACKENDS, "UNFUSED")})
        dist.init_process_group("gloo")
        return work()

    return fork_ranks(count, choose_then_work)


def layout_of(bounds=BOUNDS, mask="padding_causal"):
    bounds_of_keys = {"cu_seqlens_kv": BOUNDS, "max_seqlen_kv": 8}
    return {"qkv_format": "thd", "attn_mask_type": mask, "cu_seqlens_q": bounds, "max_seqlen_q": 8, **bounds_of_keys}


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_sequences_do_not_see_each_other(te, backend, window):
    def attend():
        attention = te.DotProductAttention(4, 8, num_gqa_groups=2, window_size=window and (window, 0))
        return with_gradients(attention(*inputs, **layout_of()), inputs)

    inputs = inputs_of_attention()
    assert_close(on_ranks(1, backend, attend)[0], packed_attention(inputs, window=window), **CLOSE)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fewer_queries_than_keys_are_each_sequences_last(te, backend):
    def attend():
        layout = layout_of(torch.tensor([0, 2, 5], dtype=torch.int32), "padding_causal_bottom_right")
        return with_gradients(te.DotProductAttention(4, 8, num_gqa_groups=2)(*inputs, **layout), inputs)

    inputs = [random(5, 4, 8, seed=3), *inputs_of_attention()[1:]]
    assert_close(on_ranks(1, backend, attend)[0], packed_attention(inputs, (2, 3)), **CLOSE)


@pytest.mark.parametrize(
    ("form", "exchange"), [("thd", "p2p"), ("sbhd", "p2p"), ("sbhd", "a2a"), ("sbhd", "all_gather")]
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_context_parallel_ranks_each_get_their_part_of_the_whole_attention(te, backend, form, exchange):
    bounds = BOUNDS if form == "thd" else BOUNDS[::2]
    shards = [packed.thd_get_partitioned_indices(bounds, 12, 2, rank).long() for rank in range(2)]

    def attend():
        ring = {"cp_group": dist.group.WORLD, "cp_global_ranks": [0, 1], "cp_stream": torch.cuda.Stream()}
        attention = te.DotProductAttention(4, 8, num_gqa_groups=2, cp_comm_type=exchange, **ring)
        own = [tensor.detach()[shards[dist.get_rank()]].requires_grad_() for tensor in inputs]
        if form == "sbhd":
            return with_gradients(attention(*(tensor[:, None] for tensor in own))[:, 0], own)
        return with_gradients(
            attention(*own, **layout_of(), cu_seqlens_q_padded=BOUNDS, cu_seqlens_kv_padded=BOUNDS), own
        )

    inputs = inputs_of_attention()
    whole = packed_attention(inputs) if form == "thd" else with_gradients(plain_attention(*inputs), inputs)
    assert shards[0].tolist() == ([0, 3, 4, 5, 10, 11] if form == "thd" else [0, 1, 2, 9, 10, 11])
    for shard, actual in zip(shards, on_ranks(2, backend, attend), strict=True):
        assert_close(actual, tuple(tensor[shard] for tensor in whole), **CLOSE)


def test_its_own_checks_run(te):
    def attend():
        te.DotProductAttention(4, 8, num_gqa_groups=2)(*inputs_of_attention(), **layout_of(mask="causal"))

    with pytest.raises(RankFailedError, match="padding"):
        on_ranks(1, "FLASH", attend)


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_a_norm_and_a_linear_layer_have_torchs_gradients(te, normalization):
    layer, hidden = te.LayerNormLinear(16, 8, normalization=normalization, zero_centered_gamma=True), random(5, 2, 16)
    parameters = [torch.nn.init.normal_(parameter) for parameter in layer.parameters()]
    if normalization == "RMSNorm":
        normed = functional.rms_norm(hidden, (16,), layer.layer_norm_weight + 1, layer.eps)
    else:
        normed = functional.layer_norm(hidden, (16,), layer.layer_norm_weight + 1, layer.layer_norm_bias, layer.eps)
    expected = with_gradients(functional.linear(normed, layer.weight, layer.bias), [hidden, *parameters])

    assert_close(with_gradients(layer(hidden), [hidden, *parameters]), expected, atol=1e-3, rtol=1e-4)


def test_experts_add_their_gradients_to_main_grad_even_without_tokens(te):
    experts, tokens = te.GroupedLinear(3, 16, 8, bias=False, fuse_wgrad_accumulation=True), random(7, 16)
    weights, counts = list(experts.parameters()), [3, 0, 4]
    for weight in weights:
        weight.main_grad = torch.ones_like(weight)
    output, *gradients = with_gradients(torch.cat([*map(functional.linear, tokens.split(counts), weights)]), weights)

    actual = experts(tokens, counts)
    actual.square().sum().backward()
    assert_close(actual, output)
    assert_close([weight.main_grad - 1 for weight in weights], gradients, **CLOSE)


@pytest.mark.parametrize(("kind", "is_adamw"), [(torch.optim.AdamW, True), (torch.optim.Adam, False)])
@pytest.mark.parametrize(
    "keeps_remainders", [False, pytest.param(True, marks=pytest.mark.skipif(OLDEST, reason="new"))]
)
def test_adam_steps_its_master_weights_as_torchs_does(te, kind, is_adamw, keeps_remainders):
    rounded = random(64).detach().bfloat16().requires_grad_()
    exact, options = rounded.detach().float().requires_grad_(), {"lr": 1e-3, "weight_decay": 0.2}
    masters = {"master_weights": True, "store_param_remainders": keeps_remainders}
    both = [te.optimizers.FusedAdam([rounded], adam_w_mode=is_adamw, **masters, **options), kind([exact], **options)]
    for _ in range(20):  # most steps are too small to change a bf16 weight alone
        rounded.grad = random(64, seed=1).detach().bfloat16()
        exact.grad = rounded.grad.float()
        for optimizer in both:
            optimizer.step()
    assert torch.equal(rounded, exact.bfloat16())
