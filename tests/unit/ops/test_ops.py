"""`logprob_entropy` against float64."""

import functools
import math
import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import rlpatch
from rlpatch.tools.rehearsal.cpu.live_bytes import LiveBytes
from rlpatch.tools.rehearsal.ranks import fork_ranks
from tests.unit.ops.softmax_cases import assert_matches_float64, example, float64, run

logprob_entropy = rlpatch.ops.logprob_entropy


@given(
    shape=st.lists(st.integers(1, 5), max_size=3),
    width=st.integers(1, 300),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    temperature=st.sampled_from([1.0, 0.6, 1.7, "each"]),
    masked=st.booleans(),
)
def test_any_shape_dtype_and_temperature(shape, width, dtype, temperature, masked):
    logits, labels = example(shape, width, dtype, masked)
    if temperature == "each":
        temperature = 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(1))
    assert_matches_float64(logits, labels, temperature)


def test_a_real_vocabulary_in_several_chunks():
    assert_matches_float64(*example([5], 151_936, torch.bfloat16), 0.7)


@pytest.mark.parametrize("view", [lambda x: x[:, 1:-1], lambda x: x.transpose(0, 1), lambda x: x[..., ::2]])
def test_a_view_is_not_copied_or_mixed_up(view):
    logits, _ = example([3, 6], 40)
    labels = torch.ones(view(logits).shape[:-1], dtype=torch.int32)
    ours = run(lambda x: logprob_entropy(view(x), labels, 0.8), logits)
    torch.testing.assert_close(ours, run(lambda x: float64(view(x), labels, 0.8), logits), check_dtype=False)


def test_rows_that_share_memory_each_get_a_gradient():
    logits, labels = example([1], 9)[0], torch.tensor([1, 2, 3])
    ours = run(lambda x: logprob_entropy(x.expand(3, 9), labels), logits)
    torch.testing.assert_close(ours, run(lambda x: float64(x.expand(3, 9), labels), logits), check_dtype=False)


@pytest.mark.parametrize("output", [0, 1])
def test_either_output_alone_passes_gradcheck(output):
    logits, labels = example([4], 7, torch.float64)
    assert torch.autograd.gradcheck(lambda x: logprob_entropy(x, labels, 0.7)[output], logits.requires_grad_())


@pytest.mark.parametrize("shape", [[0], [2, 0], [0, 3]])
def test_no_rows(shape):
    log_probs, entropy, gradient = run(lambda x: logprob_entropy(x, torch.zeros(shape).long()), torch.zeros(*shape, 5))
    assert (list(log_probs.shape), list(entropy.shape), list(gradient.shape)) == (shape, shape, [*shape, 5])


def test_an_ignored_label_and_a_masked_label():
    logits = torch.tensor([[0.0, 1.0, 2.0], [0.0, -math.inf, 0.0]], requires_grad=True)
    log_probs, entropy = logprob_entropy(logits, torch.tensor([-100, 1]))
    assert log_probs.tolist() == [0, -math.inf]
    assert entropy[1].item() == pytest.approx(math.log(2))
    log_probs[0].backward()
    assert logits.grad.eq(0).all()


def test_a_row_of_only_minus_infinity_spoils_no_gradient():
    logits = torch.tensor([[0.0, 1.0], [-math.inf, -math.inf]], requires_grad=True)
    log_probs, entropy = logprob_entropy(logits, torch.tensor([0, 0]))
    (log_probs + entropy)[0].backward()
    assert logits.grad[0].abs().min() > 0
    assert logits.grad[1].tolist() == [0, 0]


def test_only_scratch_logits_are_overwritten():
    leaf, labels = example([4], 9)
    before = leaf.requires_grad_().detach().clone()
    for logits, options, stays in (
        (leaf, {}, True),
        (leaf.view(4, 9), {}, True),
        (leaf * 1, {"overwrite": False}, True),
        (leaf * 1, {}, False),
    ):
        logprob_entropy(logits, labels, **options)[0].sum().backward()
        assert torch.equal(logits.detach(), before) == stays


def test_a_second_backward_over_overwritten_logits_raises():
    leaf, labels = example([4], 9)
    loss = logprob_entropy(leaf.requires_grad_() * 1, labels)[0].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_code_gets_the_whole_gradient(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    logits, labels = example([4], 9)
    compiled = torch.compile(lambda x: logprob_entropy(x * 2, labels), backend="aot_eager")
    torch.testing.assert_close(run(compiled, logits), run(lambda x: float64(x * 2, labels), logits), check_dtype=False)


def saving_on_cpu(head, x):
    with torch.autograd.graph.save_on_cpu():
        return head(x)


def saving_as_they_are(head, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return head(x)


@pytest.mark.parametrize(
    "under", [functools.partial(checkpoint, use_reentrant=False), saving_on_cpu, saving_as_they_are]
)
def test_under_saved_tensor_hooks_logits_that_another_loss_needs_are_not_overwritten(under):
    logits, labels = example([4], 9)

    def with_z_loss(compute):
        def head(x):
            x = x * 1
            z_loss, (log_probs, entropy) = x.logsumexp(-1).square(), compute(x, labels)
            return log_probs + z_loss, entropy

        return run(lambda x: under(head, x), logits)

    torch.testing.assert_close(with_z_loss(logprob_entropy), with_z_loss(float64), check_dtype=False)


@pytest.mark.parametrize("rows", [(0, 1, 2), (1, 1)], ids=["each sequence", "one twice"])
def test_several_calls_on_one_tensor(rows):
    logits, labels = example([3, 5], 9)

    def by_row(compute):
        return run(
            lambda x: map(torch.stack, zip(*(compute(x[row], labels[row]) for row in rows), strict=True)), logits
        )

    torch.testing.assert_close(by_row(logprob_entropy), by_row(float64), check_dtype=False)


def test_it_needs_under_a_tenth_of_the_logits():
    leaf, labels = example([256], 20_000, torch.bfloat16)
    with LiveBytes(1 << 40) as live:
        logits = leaf.requires_grad_().clone()
        torch.autograd.grad(sum(logprob_entropy(logits, labels, 0.9)).sum(), logits)
    assert 1 < live.peak / leaf.nbytes < 1.1


@pytest.mark.parametrize(
    ("logits", "labels", "temperature", "message"),
    [
        (torch.zeros(2, 5), torch.zeros(3).long(), 1, "one label for each row"),
        (torch.zeros(2, 5), torch.zeros(2), 1, "labels must be integers"),
        (torch.zeros(2, 5).long(), torch.zeros(2).long(), 1, "floating point"),
        (torch.zeros(2, 5), [0, 0], 1, "plain tensor"),
        (torch.zeros(2, 0), torch.zeros(2).long(), 1, "is empty"),
        (torch.zeros(2, 5), torch.tensor([0, 5]), 1, "beyond the vocabulary"),
        (torch.zeros(2, 5), torch.zeros(2).long(), 0, "positive"),
        (torch.zeros(2, 5), torch.zeros(2).long(), math.nan, "positive"),
        (torch.zeros(2, 5), torch.zeros(2).long(), torch.tensor([1.0, 0.0]), "positive"),
        (torch.zeros(2, 5), torch.zeros(2).long(), torch.ones(3), "does not fit"),
    ],
)
def test_a_bad_argument_is_named(logits, labels, temperature, message):
    with pytest.raises((TypeError, ValueError), match=message):
        logprob_entropy(logits, labels, temperature)


@pytest.mark.parametrize("rows", [0, 7, 700])
def test_an_unevenly_split_vocabulary_takes_two_collectives(rows):
    logits, labels = example([rows], 1000, masked=True)
    logits[:3, :400], labels[:3] = -math.inf, 999  # all of rank 0's shard
    logits[:3, 999] = 1
    temperature = torch.linspace(0.5, 2, rows)

    def rank():
        dist.init_process_group("gloo")
        shard = logits.split([400, 250, 350], dim=-1)[int(os.environ["RANK"])]
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        results = run(lambda x: logprob_entropy(x, labels, temperature, group), shard.contiguous())
        return *results, group._get_sequence_number_for_group() - before

    log_probs, entropies, gradients, collectives = zip(*fork_ranks(3, rank), strict=True)
    expected = run(lambda x: float64(x, labels, temperature), logits)
    for ours in zip(log_probs, entropies, strict=True):
        torch.testing.assert_close((*ours, torch.cat(gradients, -1)), expected, check_dtype=False)
    assert collectives == (2, 2, 2)
