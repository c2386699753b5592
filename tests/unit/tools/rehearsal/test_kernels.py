"""The CPU substitutes for GPU kernels, against plain definitions of what those compute."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.cpu.kernels import (
    NoSubstituteError,
    extension,
    flash,
    gemm,
    head,
    mamba,
    norms,
    paged,
    recurrent,
)
from rlpatch.tools.rehearsal.cpu.live_bytes import LiveBytes
from rlpatch.tools.rehearsal.ranks import fork_ranks


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def on_two_ranks(work):
    return fork_ranks(2, lambda: (dist.init_process_group("gloo"), work(dist.group.WORLD))[1])


def test_the_delta_rule_in_chunks_equals_its_recurrence():
    tokens = recurrent.CHUNK + 9
    q, k, v = (recurrent.l2norm(random(1, tokens, 2, 4, seed=seed)) for seed in range(3))
    g, beta = -random(1, tokens, 2, seed=3).abs() / 4, random(1, tokens, 2, seed=4).sigmoid()
    expected = []
    for t in range(tokens):
        if t in (0, 5):
            state = torch.zeros(2, 4, 4)
        state = state * g[0, t].exp()[:, None, None]
        change = beta[0, t, :, None] * (v[0, t] - torch.einsum("hk,hkv->hv", k[0, t], state))
        state = state + k[0, t, :, :, None] * change[:, None]
        expected.append(torch.einsum("hk,hkv->hv", q[0, t] / 2, state))
    output, _ = recurrent.chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=torch.tensor([0, 5, tokens]))
    assert_close(output[0], torch.stack(expected))


def test_mambas_scan_equals_its_recurrence():
    projected, weight, bias = random(1, 9, 8 + 8 + 2 * 3 + 2), random(14, 4, seed=1), random(14, seed=2)
    step_bias, rate, skip = random(2, seed=3), -random(2, seed=4).abs(), random(2, seed=5)
    expected = []
    for rows in projected[0].split([4, 5]):
        state, history = torch.zeros(2, 4, 3), functional.pad(rows[:, 8:22], (0, 0, 3, 0))
        for t, row in enumerate(rows):
            x, writes, reads = functional.silu((history[t : t + 4] * weight.T).sum(0) + bias).split([8, 3, 3])
            step = functional.softplus(row[22:] + step_bias)[:, None, None]
            state = state * (step * rate[:, None, None]).exp() + step * x.view(2, 4, 1) * writes
            expected.append((state @ reads + skip[:, None] * x.view(2, 4)).flatten() * functional.silu(row[:8]))
    options = {"D": skip, "ngroups": 1, "seq_idx": torch.tensor([[0] * 4 + [1] * 5])}
    output = mamba.mamba_split_conv1d_scan_combined(projected, weight, bias, step_bias, rate, **options)
    assert_close(output[0], torch.stack(expected))


def test_the_fused_head_scores_a_vocabulary_that_is_split_over_ranks():
    hidden, weight, labels = random(1, 5, 8), random(6, 8, seed=1).requires_grad_(), torch.tensor([[0, 5, 2, 3, 3]])
    logits = hidden[0] @ weight.T / 0.7
    log_probs = -functional.cross_entropy(logits, labels[0], reduction="none")
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    (gradient,) = torch.autograd.grad((log_probs + entropy).sum(), weight)

    def score(group):
        local_weight = weight.detach().chunk(2)[group.rank()].requires_grad_()
        outputs = head.linear_cross_entropy(hidden, local_weight, labels, 0.7, "none", group)
        return *(tensor.detach() for tensor in outputs), *torch.autograd.grad(sum(outputs).sum(), local_weight)

    for actual, shard in zip(on_two_ranks(score), gradient.chunk(2), strict=True):
        assert_close(actual, (log_probs, entropy, shard))


def test_the_fused_head_never_holds_as_much_as_its_logits():
    hidden, weight = random(256, 4).requires_grad_(), random(1024, 4, seed=1).requires_grad_()
    with LiveBytes(1 << 30) as counted:
        sum(head.linear_cross_entropy(hidden, weight, torch.arange(256))).sum().backward()
    assert counted.peak < 256 * 1024 * 4


def test_a_token_is_rounded_by_the_shape_of_its_batch_only_in_that_mode(monkeypatch):
    weight, tokens = random(32, 256).bfloat16(), random(8, 256, seed=1).bfloat16()

    def first_token(count):
        others = (None, None, None, None, None, False, None, False, None, 0, False, False)
        return gemm.generic_gemm(weight, True, tokens[:count], False, *others)[0][0]

    assert torch.equal(first_token(7), first_token(8))
    monkeypatch.setenv(gemm.ROUNDS_BY_SHAPE_VARIABLE, "1")
    assert torch.equal(first_token(7), first_token(7))
    assert 0 < (first_token(7) - first_token(8)).abs().max() < 0.02 * first_token(8).abs().max()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("softcap", lambda x: flash.flash_attn_func(x, x, x, softcap=30.0)),
        ("alibi_slopes", lambda x: flash.flash_attn_func(x, x, x, alibi_slopes=x)),
        ("quantizer", lambda x: norms.rmsnorm_fwd(x, x, 1e-5, None, object(), None, 0, False)),
        ("initial_state", lambda x: recurrent.chunk_gated_delta_rule(x, x, x, x, x, initial_state=x)),
        ("reduction", lambda x: head.linear_cross_entropy(x, x, x, 1.0, "mean")),
    ],
)
def test_an_argument_that_would_be_ignored_is_an_error_that_names_it(name, call):
    with pytest.raises(NoSubstituteError, match=f"does not implement `{name}`"):
        call(random(1, 2, 2, 4))


def test_a_kernels_scratch_space_is_not_counted_and_its_result_is(monkeypatch):
    counted = LiveBytes(1 << 30)
    monkeypatch.setattr(memory, "counter", lambda: counted)
    hidden, weight = random(64, 32).bfloat16(), torch.ones(32)
    with counted:
        kept = norms.rmsnorm_fwd(hidden, weight, 1e-5, None, None, extension.DType.kBFloat16, 0, False)
    assert counted.peak == sum(tensor.nbytes for tensor in kept if tensor is not None)


def test_paged_attention_finds_each_requests_own_keys():
    bounds, lengths = torch.tensor([0, 6, 7]), torch.tensor([6, 5])  # a whole prompt, and one token after four others
    blocks, caches = torch.tensor([[3, 0], [2, 1]]), torch.zeros(2, 4, 2, 4, 8)
    query, keys, values = random(7, 4, 8), random(11, 2, 8, seed=1), random(11, 2, 8, seed=2)
    slots, positions = torch.empty(11, dtype=torch.long), torch.tensor([*range(6), *range(5)])
    paged.compute_slot_mapping_kernel_impl(torch.tensor([0, 6, 11]), positions, blocks, slots, 4)
    paged.cpu_attn_reshape_and_cache(keys, values, *caches, slots, "any")
    output = torch.empty_like(query)
    paged.cpu_attention_with_kv_cache(
        **dict(zip(("key_cache", "value_cache"), caches, strict=True)),
        query=query,
        output=output,
        query_start_loc=bounds,
        seq_lens=lengths,
        block_table=blocks,
        scale=0.3,
        causal=True,
        sliding_window=-1,
        scheduler_metadata=None,
    )
    layout = (bounds.int(), torch.tensor([0, 6, 11]).int(), 6, 6)
    assert_close(output, flash.flash_attn_varlen_func(query, keys, values, *layout, softmax_scale=0.3, causal=True))
