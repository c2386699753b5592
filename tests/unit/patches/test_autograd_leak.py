"""Hooks are counted by the warnings of a real backward pass, not by the patch's own counter."""

import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.distributed import broadcast as copied_before_apply

import rlpatch
from rlpatch import seams
from rlpatch.core import LivePatch
from rlpatch.core.hook import give_up, running
from rlpatch.core.messages import warned_topics
from rlpatch.patches import autograd_leak
from rlpatch.tools.rehearsal.launch.gradients import _is_deaf
from rlpatch.tools.rehearsal.ranks import fork_ranks


def hooks_in_backward(parameter):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        (parameter * parameter).sum().backward()
    return sum("autograd kernel was not registered" in str(warning.message) for warning in seen)


def in_generator(p):
    def export():
        yield dist.broadcast(p, 0)

    with torch.no_grad():
        made_under_no_grad = export()
    list(made_under_no_grad)


def in_coroutine(p):
    @torch.no_grad()
    async def update_weights():
        dist.broadcast(p, 0)

    asyncio.run(update_weights())


def in_thread(p):
    with torch.no_grad(), ThreadPoolExecutor() as pool:
        pool.submit(dist.broadcast, p, 0).result()


def scatter(p):
    dist.scatter(p, [torch.full((4,), 3.0), torch.full((4,), 4.0)] if dist.get_rank() == 0 else None, 0)


LEAKS = {
    "broadcast": lambda p: dist.broadcast(p, 0),
    "by keyword": lambda p: dist.broadcast(src=0, tensor=p),
    "in the background": lambda p: dist.broadcast(p, 0, async_op=True).wait(),
    "copied name": lambda p: copied_before_apply(p, 0),
    "contiguous": lambda p: dist.broadcast(p.contiguous(), 0),
    "all_reduce": lambda p: dist.all_reduce(p),
    "scatter": scatter,
    "generator": in_generator,
    "coroutine": in_coroutine,
    "thread": in_thread,
}


def on_two_ranks(work, **flags):
    def rank():
        rlpatch.apply(**flags)
        dist.init_process_group("gloo")
        return work()

    return fork_ranks(2, rank)


def new_parameter():
    return torch.nn.Parameter(torch.arange(4.0) + dist.get_rank())


def try_each_leak():
    results = {}
    for name, collective in LEAKS.items():
        parameter = new_parameter()
        for _ in range(3):
            collective(parameter)
        results[name] = (hooks_in_backward(parameter), parameter.tolist(), parameter.grad.tolist())
    return results


@pytest.fixture(scope="module")
def runs():
    return on_two_ranks(try_each_leak, autograd_leak=False, timing=False), on_two_ranks(try_each_leak, timing=False)


@pytest.mark.parametrize("name", LEAKS)
def test_the_leak_is_there_when_off_and_gone_when_on_with_equal_values(runs, name):
    for stock, patched in zip(*runs, strict=True):
        assert (stock[name][0], patched[name][0]) == (3, 0)
        assert patched[name][1:] == stock[name][1:]


def test_collectives_with_separate_outputs_write_into_parameters():
    def work():
        gathered, parts, reduced = new_parameter(), [new_parameter(), new_parameter()], new_parameter()
        mine = torch.full((4,), 7.0 + dist.get_rank())
        dist.all_gather_into_tensor(gathered, mine[:2])
        dist.all_gather(parts, mine)
        dist.reduce_scatter_tensor(reduced, mine.repeat(2))
        dist.all_reduce(reduced[:2])
        return [(p.tolist(), hooks_in_backward(p)) for p in (gathered, parts[1], reduced)]

    assert on_two_ranks(work)[0] == [([7, 7, 8, 8], 0), ([8] * 4, 0), ([30, 30, 15, 15], 0)]


def test_differentiable_collectives_keep_their_gradients():
    def work():
        gradients = []
        for collective in (differentiable.all_reduce, lambda t: differentiable.broadcast(t, 0), gather_and_join):
            for through in (lambda p: p, lambda p: 2 * p):
                parameter = new_parameter()
                collective(through(parameter)).square().sum().backward()
                gradients.append(parameter.grad.tolist())
        return gradients

    def gather_and_join(tensor):
        return torch.cat(differentiable.all_gather(tensor))

    stock = on_two_ranks(work, autograd_leak=False)
    assert all(any(gradient) for gradient in stock[0])
    assert on_two_ranks(work) == stock


def test_hooks_from_before_apply_are_counted_and_removed():
    def work():
        dist.init_process_group("gloo")
        parameter, own_hook_saw = new_parameter(), []
        parameter.register_hook(lambda gradient: own_hook_saw.append(gradient.tolist()))
        parameter.grad = torch.ones(4)
        for _ in range(5):
            dist.broadcast(parameter, 0)
        reason = rlpatch.apply()["autograd_leak"].reason
        untouched = parameter.grad.tolist()
        return reason, untouched, hooks_in_backward(parameter), own_hook_saw, parameter.grad.tolist()

    reason, untouched, hooks, own_hook_saw, gradient = fork_ranks(1, work)[0]
    assert "removed 5 hooks" in reason
    assert (untouched, hooks, own_hook_saw, gradient) == ([1] * 4, 0, [[0, 2, 4, 6]], [1, 3, 5, 7])


@pytest.mark.parametrize(("remove", "left"), [(True, 0), (False, 4)])
def test_hooks_that_go_round_the_guard_are_removed_before_training(remove, left):
    def work():
        live = LivePatch(autograd_leak.PATCH, {"remove": remove})
        layer = torch.nn.Linear(2, 2)
        for _ in range(4):
            dist.group.WORLD.broadcast([layer.weight]).wait()
        autograd_leak.audit(SimpleNamespace(live=live, state=live.state, facts=seams.Pass(True, 0, [layer])))
        return hooks_in_backward(layer.weight), live.state.removed

    assert on_two_ranks(work)[0] == (left, 4 - left)


@pytest.mark.parametrize("order", ["rlpatch.apply()\nimport torch._dynamo", "import torch._dynamo\nrlpatch.apply()"])
def test_collectives_still_compile_into_one_graph(shell, order):
    shell.python(
        f"import rlpatch\n{order}\n"
        + """
import torch, torch.distributed as dist
from torch._dynamo.testing import CompileCounter
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
compiler = CompileCounter()

@torch.compile(fullgraph=True, backend=compiler)
def reduced(x):
    y = x * 2
    dist.all_reduce(y)
    return y + 1

for _ in range(3):
    dist.all_reduce(torch.ones(1))
    assert reduced(torch.ones(2)).tolist() == [3, 3]
assert compiler.frame_count == 1
"""
    )


@pytest.mark.parametrize(("state", "gradient"), [("off", 1.0), ("on", 2.0), ("failed on one rank", 2.0)])
def test_a_hook_that_sums_gradients_over_ranks_outlives_a_weight_sync(state, gradient):
    def summed(local):
        dist.all_reduce(total := local.clone())
        return total

    def work():
        if state == "failed on one rank" and dist.get_rank():
            give_up(running["autograd_leak"], "a test", ValueError("a bug"))
        parameter = new_parameter()
        parameter.register_hook(summed)
        dist.broadcast(parameter, 0)
        is_deaf = _is_deaf(parameter)
        parameter.sum().backward()
        return parameter.grad.tolist(), is_deaf, "autograd_leak hooks" in warned_topics()

    ranks = on_two_ranks(work, autograd_leak=state != "off", timing=False)

    assert [rank[:2] for rank in ranks] == [([gradient] * 4, state == "off")] * 2
    assert ranks[0][2] == (state != "off")
