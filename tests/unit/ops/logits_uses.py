"""What people's own code does with a model's logits.

Each use gets `[batch, tokens, vocabulary]` logits, and returns a term for the loss, a function that gives a value
after backward, or None. None of them saves the logits for backward, since the trainers go on to change them in place.
"""

import copy
import io
import pickle

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint


def term(x):
    return (x * torch.linspace(0, 1e-3, x.shape[-1])).sin().sum()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class HalvedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


class Blind(torch.Tensor):
    """Like other subclasses, it turns `__torch_function__` off while it runs."""


doubled = Doubled.apply  # looked up before there is any lazy tensor


def edit(change):
    def use(x):
        change(x)

    return use


def edit_unseen(x):
    with torch.no_grad():
        x.clamp_(max=0.1)


def value_now(read):
    def use(x):
        value = read(x)
        return lambda: value

    return use


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue())).detach()


def watch_gradient(x):
    seen = []
    if x.requires_grad:
        x.register_hook(lambda gradient: seen.append(gradient.clone()))
    return lambda: sum(seen, torch.zeros(()))


def scale_gradient(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: 3 * gradient)


def retain_gradient(x):
    if x.requires_grad:
        kept = x.clone()
        kept.retain_grad()
        return term(kept), lambda: kept.grad
    return None


def gradient_of_a_term(x):
    return value_now(lambda x: torch.autograd.grad(term(x), x)[0])(x) if x.requires_grad else None


def keep_a_copy(x):
    kept = x.clone()
    return kept.detach


def read_in_backward(x):
    if not x.requires_grad:
        return None
    seen, kept, trigger = [], x.clone(), torch.ones((), requires_grad=True)
    trigger.register_hook(lambda _: seen.append(kept.detach().amax()))
    return trigger * 0, lambda: seen[0]


def offloaded(x):
    with torch.autograd.graph.save_on_cpu():
        return term(x / 2)


def in_inference_mode(x):
    with torch.inference_mode():
        value = x.mean().item()
    return lambda: value


def compiled(**options):
    return lambda x: torch.compile(term, backend="aot_eager", **options)(x.clone())


def summed_over_own_group(x):
    if not dist.is_initialized():
        return None
    alone, kept = dist.new_group([dist.get_rank()], use_local_synchronization=True), x.clone()
    with torch.no_grad():
        dist.all_reduce(kept, group=alone)
    dist.destroy_process_group(alone)
    return kept.detach


USES = {
    "nothing": lambda _: None,
    "a metric": value_now(lambda x: x.max().item()),
    "printing": value_now(lambda x: len(f"{x!r}".partition("grad_fn")[0]) > 0),
    "a loss term": term,
    "a keyword": lambda x: term(torch.add(input=x, other=1)),
    "a list": lambda x: term(torch.stack([x, x])),
    "iterating": lambda x: sum(term(row) for row in x),
    "an autograd function": lambda x: term(Doubled.apply(x)),
    "an autograd function on a divided slice": lambda x: term(Doubled.apply(x.clone().div_(2)[:, 1:])),
    "an autograd function looked up early": lambda x: term(doubled(x)),
    "an autograd function in place": edit(HalvedInPlace.apply),
    "another subclass": lambda x: term((torch.ones(()).as_subclass(Blind) + x).as_subclass(torch.Tensor)),
    "reentrant checkpointing": lambda x: checkpoint(term, x.clone(), use_reentrant=True),
    "checkpointing": lambda x: checkpoint(lambda y: term(y / 2), x.clone().div_(3), use_reentrant=False),
    "save_on_cpu": offloaded,
    "inference mode": in_inference_mode,
    "torch.compile": compiled(),
    "torch.compile, whole": compiled(fullgraph=True),
    "vmap": lambda x: torch.vmap(term)(x).sum(),
    "scaling in place": edit(lambda x: x.mul_(1.5)),
    "masking tokens": edit(lambda x: x.__setitem__((..., slice(0, 2)), -3.0)),
    "editing a view": edit(lambda x: x[:, 1:].add_(torch.linspace(0, 1, x.shape[-1]))),
    "dividing twice": edit(lambda x: x.div_(1.3)),
    "dividing by a negative tensor": edit(lambda x: x.div_(torch.tensor(-2.0))),
    "editing without gradient": edit_unseen,
    "editing .data": edit(lambda x: x.data.mul_(0.5)),
    "reshaping in place": value_now(lambda x: (y := x.clone(), y.unsqueeze_(0), y.dim())[2]),
    "numpy": value_now(lambda x: x.detach().float().numpy().copy()),
    "numpy, forced": value_now(lambda x: x.float().numpy(force=True).copy()),
    "tolist": value_now(lambda x: x[0, 0].tolist()),
    "data_ptr": value_now(lambda x: x.data_ptr() == x.untyped_storage().data_ptr() != 0),
    "strides": value_now(lambda x: (x.stride(), x.is_contiguous())),
    "dlpack": value_now(lambda x: torch.from_dlpack(x.detach()).clone()),
    "as_tensor": lambda x: term(torch.as_tensor(x, dtype=torch.float64)),
    "moving": value_now(lambda x: x.to("cpu", copy=True).detach()),
    "pickling": value_now(lambda x: pickle.loads(pickle.dumps(x)).detach()),
    "torch.save": value_now(saved_and_loaded),
    "deepcopy": value_now(lambda x: copy.deepcopy(x.detach() if x.requires_grad else x)),
    "an attribute": value_now(lambda x: (setattr(x, "value", 3), x.value)[1]),
    "watching the gradient": watch_gradient,
    "scaling the gradient": scale_gradient,
    "retain_grad": retain_gradient,
    "autograd.grad": gradient_of_a_term,
    "keeping a copy until after backward": keep_a_copy,
    "reading in backward": read_in_backward,
    "a collective": summed_over_own_group,
}


def run_use(use, logits):
    """Return the use's term for the loss, and the function that gives its value after backward."""
    results = use(logits)
    results = results if isinstance(results, tuple) else (results,)
    return sum(result for result in results if torch.is_tensor(result)), next(filter(callable, results), lambda: 0)
