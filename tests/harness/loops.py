"""Run a hand-written training loop, with no trainer, as forked ranks."""

import os

import torch
import torch._dynamo  # counting tensors needs it, and each fork would import it again
import torch.distributed as dist

import rlpatch
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.ranks import fork_ranks

MIB = 1 << 20


def in_ranks(count, loop, flags=None, device=None):
    """Return `loop(rank)` of each rank. `flags=None` leaves rlpatch out. `device` is a simulated device's bytes."""

    def rank():
        os.environ["_RLPATCH_RUN"] = "run-0-test"
        if device:
            os.environ[memory.SIZE_VARIABLE] = str(device)
            memory.replace_allocator(torch)
            torch.cuda.current_device = lambda: 0
            memory.count_in_this_thread()
        if flags is not None:
            rlpatch.apply(**flags)
        dist.init_process_group("gloo")
        result = loop(dist.get_rank())
        dist.barrier()
        return result

    return fork_ranks(count, rank, timeout_s=60)


class Cycle:
    """An object that refers to itself, so that only the garbage collector frees it and its cargo."""

    def __init__(self, cargo=None):
        self.cargo, self.itself = cargo, self
