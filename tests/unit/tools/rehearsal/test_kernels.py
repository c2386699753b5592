"""The CPU substitutes for GPU kernels, against plain definitions of what those compute."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

from rlpatch.tools.rehearsal.cpu.kernels import attention, head, mamba, optimizers, recurrent
from rlpatch.tools.rehearsal.cpu.live_bytes import LiveBytes
from rlpatch.tools.rehearsal.ranks import fork_ranks


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def on_two_ranks(work):
    return fork_ranks(2, lambda: (dist.init_process_group("gloo"), work(dist.group.WORLD))[1])


def causal_attention(query, key, value):
    """[token, head, dim], where two heads shard tensor key."""
    key, value = (tensor.repeat_interleave(2, 1) for tensor in (key, value))
    outputs = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    later = torch.ones(len(query), len(query)).triu(1).bool()
    return torch.einsum("hqk,khd->qhd", outputs.masked_fill(later, -torch.inf).softmax(-1), value).flatten(1)


def packed_inputs():
    return [random(12, heads, 8, seed=seed).requires_grad_() for seed, heads in enumerate((4, 2, 2))]


def expected_attention():
    inputs = packed_inputs()
    output = torch.cat([causal_attention(*parts) for parts in zip(*(x.split([4, 8]) for x in inputs), strict=True)])
    return output.detach(), torch.autograd.grad(output.square().sum(), inputs)


def test_packed_sequences_do_not_see_each_other():
    output = attention.DotProductAttention(4, 8)(*packed_inputs(), cu_seqlens_q=torch.tensor([0, 4, 12]))
    assert_close(output, expected_attention()[0])


def test_context_parallel_ranks_each_get_their_part_of_the_whole_attention():
    positions = [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]]  # of each sequence, a quarter from either end

    def attend(group):
        inputs = [tensor.detach()[positions[group.rank()]].requires_grad_() for tensor in packed_inputs()]
        output = attention.DotProductAttention(4, 8, cp_group=group)(*inputs, cu_seqlens_q=torch.tensor([0, 4, 12]))
        return output.detach(), torch.autograd.grad(output.square().sum(), inputs)

    whole, gradients = expected_attention()
    for shard, actual in zip(positions, on_two_ranks(attend), strict=True):
        assert_close(actual, (whole[shard], tuple(tensor[shard] for tensor in gradients)))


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


@pytest.mark.parametrize(("kind", "decoupled"), [(torch.optim.AdamW, True), (torch.optim.Adam, False)])
def test_adam_steps_as_torchs_does(kind, decoupled):
    ours, torchs = (random(7).requires_grad_() for _ in range(2))
    options = {"lr": 0.1, "weight_decay": 0.2}
    both = [optimizers.FusedAdam([ours], adam_w_mode=decoupled, **options), kind([torchs], **options)]
    for step in range(3):
        ours.grad, torchs.grad = random(7, seed=step + 1), random(7, seed=step + 1)
        for optimizer in both:
            optimizer.step()
    assert_close(ours, torchs)
