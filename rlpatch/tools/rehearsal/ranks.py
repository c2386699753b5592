"""Run ranks as forks of this process. With the trainer already imported, they start in a moment."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import socket
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import psutil

from rlpatch.core.source import find_release
from rlpatch.trainers import TRAINERS

Result = TypeVar("Result")


class RankFailedError(RuntimeError):
    """A forked rank raised an error, died, or did not finish in time."""


def fork_ranks(count: int, work: Callable[[], Result], timeout_s: float = 300) -> list[Result]:
    """Run `work` in `count` ranks with torch.distributed's variables set, and return each rank's result.

    The first failure ends all the ranks, and raises `RankFailedError`.
    """
    context, port = multiprocessing.get_context("fork"), free_port()
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    ranks = []
    try:
        for rank, (_, sender) in enumerate(pipes):
            ranks.append(context.Process(target=_run_rank, args=(rank, count, port, work, sender)))
            ranks[-1].start()
            sender.close()
        results = _collect([receiver for receiver, _ in pipes], timeout_s)
        for process in ranks:
            process.join(timeout_s)  # they write their last rows as they exit
        return results
    finally:
        for process in ranks:
            if process.is_alive():
                with contextlib.suppress(psutil.Error):
                    for helper in psutil.Process(process.pid).children(recursive=True):
                        helper.kill()
            process.kill()
            process.join()


def _collect(receivers: list[Connection], timeout_s: float) -> list[Any]:
    results: dict[int, object] = {}
    while waiting := [receiver for rank, receiver in enumerate(receivers) if rank not in results]:
        ready = wait(waiting, timeout_s)
        if not ready:
            raise RankFailedError(f"{len(waiting)} ranks were still running after {timeout_s} s")
        for rank in (rank for rank, receiver in enumerate(receivers) if receiver in ready):
            try:
                results[rank], failure = pickle.loads(receivers[rank].recv_bytes())
            except EOFError:
                failure = "it died"
            if failure:
                raise RankFailedError(f"rank {rank} failed: {failure}")
    return [results[rank] for rank in range(len(receivers))]


def _run_rank(rank: int, count: int, port: int, work: Callable[[], object], sender: Connection) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), LOCAL_RANK="0", MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    share_cores()
    try:
        # Plain pickle: multiprocessing's would share tensors with a process that is about to exit.
        sender.send_bytes(pickle.dumps((work(), None)))
    except BaseException:
        sender.send_bytes(pickle.dumps((None, traceback.format_exc())))


def prepare_to_fork() -> None:
    """Do once what every fork would repeat, and keep their collections from copying this process's heap."""
    for trainer in TRAINERS:
        if release := find_release(trainer):
            for site in itertools.chain(*trainer.sites.values()):
                release.problem(site)
    gc.freeze()


def share_cores() -> None:
    """Schedule this process as a batch job, so that a gloo thread spinning on a lock does not preempt its holder."""
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def free_port() -> int:
    """Return a loopback port that is free at this moment."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
