import gc
import weakref
from collections import Counter

import torch

import rlpatch
from tests.harness.loops import MIB, Cycle, in_ranks
from tests.support import events


def steps_with_a_full_collection(rank):
    """Each rank keeps another number of objects in each step, as with batches of different sizes."""
    gc.freeze()  # the test runner's own heap, which would put the first collection far off
    gc.collect()
    steps, step, kept = [], 0, []
    gc.callbacks.append(lambda stage, about: stage == "start" and about["generation"] == 2 and steps.append(step))
    for step in range(1, 31):  # noqa: B007
        kept = [Cycle() for _ in range(9_000 + 6_000 * rank)]
        rlpatch.step()
    del kept
    return steps


def test_full_collections_come_on_the_same_step_on_every_rank():
    stock = in_ranks(2, steps_with_a_full_collection)
    assert stock[0] != stock[1]
    assert all(stock)
    assert in_ranks(2, steps_with_a_full_collection, {"gc": {"valve": 0}}) == [[1, 10, 20, 30]] * 2


def test_an_explicit_collection_no_longer_walks_the_start_up_heap():
    def walked(_):
        rlpatch.step()
        return len(gc.get_objects())

    (stock,), (patched,) = in_ranks(1, walked, {"gc": False}), in_ranks(1, walked, {})
    assert patched < stock / 100


def test_a_tensor_in_a_frozen_cycle_is_freed_by_the_deep_collection():
    def freed_at(_):
        cycle = Cycle(torch.ones(8))
        tensor = weakref.ref(cycle.cargo)
        rlpatch.step()
        del cycle
        for step in range(2, 1001):
            rlpatch.step()
            if tensor() is None:
                return step
        return None

    assert in_ranks(1, freed_at, {}) == [500]


def device_garbage(_):
    """The peak, where each step leaves 20 MiB on the device that only a full collection finds."""
    for _step in range(30):
        cycle = Cycle(torch.empty(20 * MIB, dtype=torch.uint8))
        gc.collect(1)  # it lives long enough to grow old
        del cycle
        rlpatch.step()
    return torch.cuda.max_memory_allocated() / MIB


def test_the_valve_opens_when_garbage_outgrows_the_schedule(tmp_path):
    (shut,) = in_ranks(1, device_garbage, {"gc": {"every": 100, "valve": 0}, "timing": False}, device=1 << 30)
    (opened,) = in_ranks(1, device_garbage, {"gc": {"every": 100}}, device=1 << 30)
    assert shut > 500
    assert opened <= 100
    assert Counter(event["label"] for event in events(tmp_path, "gc"))["valve"] >= 5


def test_memory_that_is_in_use_does_not_keep_the_valve_open(tmp_path):
    def grow_once(_):
        rlpatch.step()
        kept = torch.empty(200 * MIB, dtype=torch.uint8)
        for _step in range(8):
            rlpatch.step()
        del kept
        return rlpatch.status()["gc"].reason

    assert in_ranks(1, grow_once, {}, device=1 << 30)[0].endswith("the safety valve opened 1 times")


def test_every_pause_is_recorded_with_its_cause(tmp_path):
    def loop(_):
        with rlpatch.phase("start"):
            for _step in range(4):
                rlpatch.step()
            gc.collect()

    in_ranks(1, loop, {"gc": {"every": 2, "deep_every": 4}})
    pauses = [event for event in events(tmp_path, "gc") if event["figures"]["generation"] == 2]
    assert [event["label"] for event in pauses] == ["freeze", "scheduled", "deep", "explicit"]
    assert all(event["ended"] > event["began"] for event in pauses)


def test_undo_restores_the_collector_and_a_disabled_one_stays_disabled():
    def loop(_):
        before = gc.get_threshold()
        gc.disable()
        rlpatch.step()
        during = gc.get_threshold() != before, gc.get_freeze_count() > 10_000, gc.isenabled()
        rlpatch.undo()
        return during, (gc.get_threshold() == before, gc.get_freeze_count())

    assert in_ranks(1, loop, {}) == [((True, True, False), (True, 0))]
