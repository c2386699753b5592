"""What the probe takes for state in a job's own code, and what it puts back."""

import functools
import weakref

import numpy  # noqa: F401
import pytest
import torch

from rlpatch.batching.side_effects import Observer

SOURCE = """
import contextlib, types
model = types.SimpleNamespace(head=types.SimpleNamespace(is_on=True), calls=0, baseline=None)

def find_head():
    return model.head

@contextlib.contextmanager
def head_off():
    head = find_head()
    head.is_on = False
    yield
    head.is_on = True

def swaps_for_a_while():
    with head_off():
        pass

def counts():
    model.calls += 1

def sets_once():
    if model.baseline is None:
        model.baseline = 0.5

def layer(hidden, options, after):
    return after(hidden) * options["scale"].sum()
"""


@pytest.fixture
def plugin():
    """The globals of a module of the job's own. The tests' modules may count as a library, which is not watched."""
    variables = {"__name__": "plugin"}
    exec(SOURCE, variables)
    return variables


@pytest.mark.parametrize("calls", [2, 3])
@pytest.mark.parametrize(("name", "is_state"), [("swaps_for_a_while", False), ("counts", True), ("sets_once", False)])
def test_the_code_finds_everything_as_it_was_before_the_probe(plugin, name, is_state, calls):
    observer = Observer()
    for _ in range(calls):
        with observer.watching(may_stop=False):
            plugin[name]()
    observer.restore()

    model = plugin["model"]
    assert (model.head.is_on, model.calls, model.baseline) == (True, 0, None)
    assert observer.side_effect == ("plugin.counts keeps state from one call to the next" if is_state else None)


def test_a_calls_activations_are_not_kept_through_the_next_call(plugin):
    observer, earlier = Observer(), []
    for _ in range(3):
        with observer.watching(may_stop=False):
            assert [tensor() for tensor in earlier] == [None] * len(earlier)
            small, large = torch.ones(4), torch.ones(1 << 17)
            plugin["layer"](small, {"scale": large}, functools.partial(torch.add, large[:4]))
        earlier = [weakref.ref(small), weakref.ref(large)]
        del small, large
        assert None not in [tensor() for tensor in earlier]  # the observer does hold them for a while
    assert observer.side_effect is None
