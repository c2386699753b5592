import ctypes
import os

import psutil
import pytest
import torch
import torch.distributed as dist

import rlpatch
from rlpatch.tools.rehearsal.cpu import memory
from tests.harness.loops import MIB, in_ranks
from tests.support import events

DEVICE = 1 << 30


def cleanups_in(steps, work):
    def loop(rank):
        flush, flushed = torch._C._cuda_emptyCache, []
        torch._C._cuda_emptyCache = lambda: flushed.append(step) or flush()
        reduced = torch.zeros(1)  # kept, since gloo's thread would free a temporary whenever it got to it
        for step in range(1, steps + 1):
            work(rank, step)
            dist.all_reduce(reduced)
            rlpatch.step()
        return flushed

    return loop


def fill_the_cache(*_):
    torch.empty(100 * MIB, dtype=torch.uint8)


def lose_memory_at(steps):
    """In blocks that no request fits, but too few to count as fragmentation."""

    def work(_, step):
        memory.counter().reserved += 90 * MIB * (step in steps)

    return work


def test_the_cache_is_returned_on_schedule_and_recorded(tmp_path):
    loop = cleanups_in(10, lose_memory_at({3, 6, 9}))
    assert in_ranks(2, loop, {"allocator": False, "timing": False}, DEVICE) == [[], []]
    assert in_ranks(2, loop, {"allocator": {"every": 3}}, DEVICE) == [[3, 6, 9]] * 2
    cleanups = events(tmp_path, "cleanup")
    assert [(event["label"], event["figures"]["device_freed"]) for event in cleanups] == [("scheduled", 90 * MIB)] * 6
    assert all(event["ended"] > event["began"] for event in cleanups)


@pytest.mark.parametrize("work", [lambda: None, fill_the_cache], ids=["nothing is freed", "the cache fills again"])
def test_it_backs_off_while_cleanups_gain_nothing(work):
    def step(rank, number):
        work()
        lose_memory_at({60})(rank, number)

    def loop(rank):
        rlpatch.patches.allocator.release()  # what the test runner left
        return cleanups_in(70, step)(rank)

    flags = {"allocator": {"every": 2}, "gc": False}
    assert in_ranks(1, loop, flags, DEVICE) == [[2, 4, 8, 16, 32, 64, 66, 68]]


def test_one_rank_with_something_to_free_keeps_all_on_schedule():
    loop = cleanups_in(10, lambda rank, step: rank == 1 and lose_memory_at({2, 4, 6, 8, 10})(rank, step))
    assert in_ranks(2, loop, {"allocator": {"every": 2}}, DEVICE) == [[2, 4, 6, 8, 10]] * 2


@pytest.mark.parametrize(("lost", "expected"), [(0.15, [8]), (0.05, [])])
def test_fragmentation_on_one_rank_cleans_all_on_the_next_step(lost, expected):
    def fragment(rank, step):
        if (rank, step) == (1, 7):
            memory.counter().reserved += int(lost * DEVICE)

    assert in_ranks(2, cleanups_in(20, fragment), {}, DEVICE) == [expected] * 2


def test_a_large_cache_alone_is_not_fragmentation():
    loop = cleanups_in(20, lambda *_: torch.empty(900 * MIB, dtype=torch.uint8))
    assert in_ranks(1, loop, {}, DEVICE) == [[]]


def test_freed_host_memory_goes_back_to_the_system():
    def left_behind(_):
        ctypes.CDLL(None).malloc_trim(0)  # or the blocks would fill pages that earlier tests have left resident
        before = psutil.Process().memory_info().rss
        blocks = [b"x" * 40_000 for _ in range(4_000)]
        pins = blocks[::100]  # glibc cannot shrink its heap past these
        del blocks
        rlpatch.step()
        return (psutil.Process().memory_info().rss - before) / MIB, len(pins)

    ((stock, _),), ((patched, _),) = (
        in_ranks(1, left_behind, {"gc": False, "allocator": flag}) for flag in (False, {"every": 1})
    )
    assert stock > 100
    assert patched < 20


def test_the_trainers_own_flushes_and_settings_are_left_alone():
    def loop(_):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        torch.cuda.memory._set_allocator_settings = pytest.fail
        rlpatch.step()
        fill_the_cache()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(), os.environ["PYTORCH_CUDA_ALLOC_CONF"]

    assert in_ranks(1, loop, {"allocator": {"every": 1}}, DEVICE) == [(0, "expandable_segments:True")]
