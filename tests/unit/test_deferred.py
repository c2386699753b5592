"""Whatever is done to the stand-in, the results are those of the real tensor."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rlpatch.ops import deferred
from rlpatch.rehearsal.cpu.live_bytes import LiveBytes
from tests.unit.softmax_cases import example, float64

LOGITS, LABELS = example([2, 6], 50)
EACH = torch.linspace(0.5, 2, 12).view(2, 6, 1)


def log_probs(x, labels=LABELS):
    result = deferred.log_probs(x, labels)
    return float64(deferred.real(x), labels)[0] if result is None else result


def entropy(x):
    result = deferred.entropy(x)
    return float64(deferred.real(x), torch.zeros(x.shape[:-1]))[1] if result is None else result


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def as_verl_on_megatron(x):
    x = x.float()
    x.div_(EACH)
    copy = x.clone()
    return entropy(x), log_probs(copy)


def as_verl_on_fsdp(x):
    x = x[:1].squeeze(0) / EACH[0]
    return log_probs(x, LABELS[0]), entropy(x)


def as_skyrl(x):
    x.div_(0.7)
    return log_probs(x), entropy(x[:, -4:-1, :])


def without_padding(x):
    return entropy(x), log_probs(torch.cat([x[0, :2], x[1, :5]]), LABELS.flatten()[:7])


def padded_again(x):
    def place(rows):
        wider = rows.new_zeros(2, 6, rows.shape[-1])
        wider[0, 2:], wider[1, 1:] = rows[0, :4], rows[1, :5]
        return wider

    x = deferred.padded(x.div_(2), place).div_(EACH)
    return log_probs(x), entropy(x)


def divided_through_a_view(x):
    x[:, 2:].div_(3)
    return (log_probs(x),)


def with_a_metric_and_no_gradient(x):
    with torch.no_grad():
        metric = entropy(x[:, 1:])
    assert not metric.requires_grad
    return metric, log_probs(x)


def divided_after_the_copy(x):
    copy = x.clone()
    x.div_(2)
    return entropy(x), log_probs(copy)


def changed_after_the_copy(x):
    copy = x.clone()
    x.mul_(3)
    return entropy(x), log_probs(copy)


def changed_after_scoring(x):
    first = log_probs(x.clone())
    return first, x.sub_(1).square().sum(-1)


def read_in_backward(x):
    x.div_(0.5)
    return log_probs(x), checkpoint(entropy, x, use_reentrant=True)


NOTED = [as_verl_on_megatron, as_verl_on_fsdp, as_skyrl, without_padding, divided_through_a_view]
NOTED += [with_a_metric_and_no_gradient, padded_again]
REPLAYED = [
    divided_after_the_copy,
    changed_after_the_copy,
    changed_after_scoring,
    read_in_backward,
    lambda x: (Doubled.apply(x.div_(EACH)[:, 1:]).sin().sum(-1),),
    lambda x: (log_probs(x), Doubled.apply(x).sin().sum(-1)),
    lambda x: (log_probs(x), log_probs(x, LABELS // 2)),
    lambda x: (log_probs(x[..., :-1], LABELS // 2),),
    lambda x: (log_probs(x[:, :, :1], LABELS * 0), entropy(x)),
    lambda x: (log_probs(x / torch.linspace(1, 2, 50)),),
    lambda x: (log_probs(torch.cat([x[0], x[0]]), LABELS.flatten()),),
    lambda x: (log_probs(x[torch.tensor([1, 0])]),),
    lambda x: (x.topk(3).values, entropy(x)),
    lambda x: (log_probs(1 / x),),
]


def outcome(use, hand_over):
    leaf = LOGITS.clone().requires_grad_()
    results = use(hand_over(leaf * 1))
    sum(each.sum() for each in results).backward()
    return [each.detach().float() for each in results], leaf.grad


@pytest.mark.parametrize("use", NOTED + REPLAYED)
def test_results_and_gradients_are_the_real_tensors(use, monkeypatch):
    replays, replay = [], deferred._Source.replay
    monkeypatch.setattr(deferred._Source, "replay", lambda source: replays.append(1) or replay(source))
    ours = outcome(use, lambda x: deferred.defer(x, None, lambda _: None))
    torch.testing.assert_close(ours, outcome(use, lambda x: x), rtol=1e-4, atol=1e-5)
    assert len(replays) == (use in REPLAYED)


def test_the_reader_is_named_once_and_metadata_is_not_reading():
    readers = []
    x = deferred.defer(LOGITS.bfloat16(), None, readers.append).float()
    assert (x.shape, x.size(-1), x.dim(), x.dtype, x.is_cuda, len(x)) == ((2, 6, 50), 50, 3, torch.float32, False, 2)
    assert not readers
    assert x.amax().dtype == x.sum().dtype == torch.float32
    assert readers == ["amax"]


def test_casts_clones_and_divisions_take_no_memory_and_nothing_waits_for_a_collection():
    leaf, labels = example([1, 256], 20_000, torch.bfloat16)
    gc.disable()
    try:
        with LiveBytes(1 << 40) as live:
            logits = leaf.requires_grad_().clone()
            edge, watched = torch.autograd.graph.get_gradient_edge(logits), weakref.ref(logits.untyped_storage())
            x = deferred.defer(logits, None, pytest.fail).float().div_(0.8)
            loss = (entropy(x) + log_probs(x.clone(), labels)).sum()
            del x, logits
            torch.autograd.grad(loss, edge)
        assert watched() is None
    finally:
        gc.enable()
    assert live.peak / leaf.nbytes < 1.1
