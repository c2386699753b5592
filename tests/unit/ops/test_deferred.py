"""Whatever is done to the lazy tensor, the results are those of the real tensor."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rlpatch.ops import deferred
from rlpatch.ops.source import Source
from rlpatch.tools.rehearsal.cpu.live_bytes import LiveBytes
from tests.unit.ops.logits_uses import USES, Doubled, run_use, term
from tests.unit.ops.softmax_cases import example, float64

LOGITS, LABELS = example([2, 6], 50)
TEMPERATURES = torch.linspace(0.5, 2, 12).view(2, 6, 1)
in_reference = []  # not empty while the reference runs


def log_probs(x, labels=LABELS):
    """Compute log-probs with `copy`, as in place of a trainer's function that keeps a softmax of its own."""
    if in_reference:
        return float64(x, labels)[0]
    return deferred.softmax_stats(x, labels, copy=True).log_probs(labels, x.shape[-1])


def entropy(x):
    return float64(x, torch.zeros(x.shape[:-1]))[1] if in_reference else deferred.softmax_stats(x, copy=True).entropy()


def as_verl_on_megatron(x):
    x = x.float()
    x.div_(TEMPERATURES)
    copy = x.clone()
    return entropy(x), log_probs(copy)


def as_verl_on_fsdp(x):
    x = x[:1].squeeze(0) / TEMPERATURES[0]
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

    x = deferred.padded(x.div_(2), place).div_(TEMPERATURES)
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


def changed_after_log_probs(x):
    first = log_probs(x.clone())
    return first, x.sub_(1).square().sum(-1)


def read_in_backward(x):
    x.div_(0.5)
    return log_probs(x), checkpoint(entropy, x, use_reentrant=True)


RECORDED = [as_verl_on_megatron, as_verl_on_fsdp, as_skyrl, without_padding, divided_through_a_view]
RECORDED += [with_a_metric_and_no_gradient, padded_again, divided_after_the_copy]
RECORDED += [lambda x: (log_probs(x), log_probs(x, LABELS // 2))]
REPLAYED = [
    lambda x: (checkpoint(log_probs, x.div_(0.5), use_reentrant=False),),
    changed_after_the_copy,
    changed_after_log_probs,
    read_in_backward,
    lambda x: (Doubled.apply(x.div_(TEMPERATURES)[:, 1:]).sin().sum(-1),),
    lambda x: (log_probs(x), Doubled.apply(x).sin().sum(-1)),
    lambda x: (log_probs(x[..., :-1], LABELS // 2),),
    lambda x: (log_probs(x[:, :, :1], LABELS * 0), entropy(x)),
    lambda x: (log_probs(x / torch.linspace(1, 2, 50)),),
    lambda x: (log_probs(torch.cat([x[0], x[0]]), LABELS.flatten()),),
    lambda x: (log_probs(x[torch.tensor([1, 0])]),),
    lambda x: (x.topk(3).values, entropy(x)),
    lambda x: (log_probs(1 / x),),
]


def lazy(logits):
    return deferred.defer(logits, lambda _: None)


def outcome(use, is_ours, head):
    """Return a use's results and gradient, with a lazy tensor and our log-probs or with neither."""
    in_reference[:] = [] if is_ours else [True]
    try:
        leaf = LOGITS.clone().requires_grad_()
        logits = lazy(head(leaf)) if is_ours else head(leaf)
        results = use(logits)
        del logits
        sum(result.sum() for result in results if torch.is_tensor(result)).backward()
    finally:
        in_reference.clear()
    return [result() if callable(result) else result for result in results], leaf.grad


def as_a_view(leaf):
    """Return the logits as a view, as Megatron's head does."""
    return (leaf.view(12, 50) * 1).view(2, 6, 50)


def assert_as_real(use, heads=(torch.clone, as_a_view)):
    for head in heads:
        ours, real = outcome(use, True, head), outcome(use, False, head)
        torch.testing.assert_close(ours, real, rtol=1e-4, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("use", RECORDED + REPLAYED)
def test_results_and_gradients_are_the_real_tensors(use, monkeypatch):
    replayed, replay = set(), Source.replay
    monkeypatch.setattr(Source, "replay", lambda source: replayed.add(id(source)) or replay(source))
    assert_as_real(use, [torch.clone])
    assert len(replayed) == (use in REPLAYED)


@pytest.mark.parametrize("when", ["first", "after the division", "after the log-probs"])
@pytest.mark.parametrize("name", USES)
def test_the_lazy_tensor_survives_any_use(name, when, monkeypatch):
    def step(x):
        used = run_use(USES[name], x) if when == "first" else ()
        x.div_(TEMPERATURES)
        used = run_use(USES[name], x) if when == "after the division" else used
        outputs = entropy(x), log_probs(x.clone())
        return *outputs, *(run_use(USES[name], x) if when == "after the log-probs" else used)

    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    torch.compiler.reset()
    assert_as_real(step)


@pytest.mark.parametrize("name", USES)
def test_and_without_gradients(name):
    def step(x):
        added, later = run_use(USES[name], x.div_(TEMPERATURES))
        return log_probs(x), added, later()

    with torch.no_grad():
        torch.testing.assert_close(step(lazy(LOGITS.clone())), step(LOGITS.clone()), rtol=0, atol=0)


def test_retain_grad_after_the_log_probs_gets_their_gradient():
    def step(x):
        outputs = entropy(x.div_(TEMPERATURES)), log_probs(x.clone())
        x.retain_grad()
        return *outputs, lambda: x.grad

    assert_as_real(step)


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x.view(-1), torch.Tensor.detach], ids=["it", "a view", "data"])
def test_whoever_holds_the_heads_own_output_sees_what_they_would_have(hold):
    def run(hand_over):
        leaf = LOGITS.clone().requires_grad_()
        raw = leaf.view(12, 50) * 1
        kept, x = hold(raw), hand_over(raw.view(2, 6, 50))
        del raw
        (log_probs(x.div_(TEMPERATURES)).sum() + term(kept)).backward()
        return kept.detach(), leaf.grad

    torch.testing.assert_close(run(lazy), run(lambda x: x))


def test_a_graph_that_is_retained_can_run_again():
    leaf = LOGITS.clone().requires_grad_()
    loss = log_probs(lazy(leaf * 1)).sum()
    once = torch.autograd.grad(loss, leaf, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaf), once, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "steps",
    [
        lambda x: x.div_(0.7),
        lambda x: x / TEMPERATURES.to(x.dtype),
        lambda x: x.float().div_(0.7),
        lambda x: x.div_(0.7).float().div_(TEMPERATURES),
    ],
)
def test_a_replay_changes_no_bit_of_a_log_prob_or_entropy(dtype, steps):
    x = steps(lazy(LOGITS.to(dtype, copy=True)))
    from_recorded = log_probs(x), entropy(x)
    assert deferred.is_deferred(x)
    real = steps(LOGITS.to(dtype, copy=True))
    torch.testing.assert_close(from_recorded, (log_probs(real), entropy(real)), rtol=0, atol=0)


def test_autograd_functions_are_left_alone_once_no_lazy_tensor_is_alive():
    gc.collect()
    x = lazy(LOGITS.clone())
    assert "apply" in vars(torch.autograd.function._SingleLevelFunction)
    del x
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_a_real_tensor_that_nobody_holds_takes_its_own_gradient():
    leaf, labels = example([256], 20_000)
    with LiveBytes(1 << 40) as live:
        logits = leaf.requires_grad_().clone()
        edge, loss = torch.autograd.graph.get_gradient_edge(logits), deferred.softmax_stats(logits, labels).total.sum()
        del logits
        torch.autograd.grad(loss, edge)
    assert live.peak / leaf.nbytes < 1.1


def test_the_reader_is_named_once_and_metadata_is_not_reading():
    readers = []
    x = deferred.defer(LOGITS.bfloat16(), readers.append).float()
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
            x = deferred.defer(logits, pytest.fail)
            del logits
            x = x.float().div_(0.8)
            loss = (entropy(x) + log_probs(x.clone(), labels)).sum()
            del x
            torch.autograd.grad(loss, edge)
        assert watched() is None
    finally:
        gc.enable()
    assert live.peak / leaf.nbytes < 1.1


@pytest.mark.parametrize(("is_deferred", "calls"), [(False, 0), (True, 1)])
def test_megatron_fsdps_hook_on_a_view_of_the_logits_outlives_verls_division(is_deferred, calls):
    hook_calls = []
    view = (LOGITS.clone().requires_grad_() * 1).view_as(LOGITS)
    torch.autograd.graph.register_multi_grad_hook([view], hook_calls.append, mode="any")
    logits = deferred.defer(view, lambda _: None) if is_deferred else view
    del view
    log_probs(logits.div_(TEMPERATURES)).sum().backward()
    assert len(hook_calls) == calls
