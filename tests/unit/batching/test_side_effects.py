"""What the probe takes for state in a job's own code, and what it puts back."""

import numpy  # noqa: F401
import pytest
import torch  # noqa: F401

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
"""


@pytest.mark.parametrize("calls", [2, 3])
@pytest.mark.parametrize(("name", "is_state"), [("swaps_for_a_while", False), ("counts", True), ("sets_once", False)])
def test_the_code_finds_everything_as_it_was_before_the_probe(name, is_state, calls):
    plugin, observer = {"__name__": "plugin"}, Observer()
    exec(SOURCE, plugin)
    for _ in range(calls):
        with observer.watching(may_stop=False):
            plugin[name]()
    observer.restore()

    model = plugin["model"]
    assert (model.head.is_on, model.calls, model.baseline) == (True, 0, None)
    assert observer.side_effect == ("plugin.counts keeps state from one call to the next" if is_state else None)
