"""Read the Python stack of this process's work from another thread. Only names and line numbers are read."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from rlpatch.core import origins

if TYPE_CHECKING:
    from asyncio import Task

MOST_FRAMES = 40
# Their frames would crowd out the others.
WRAPPERS = (
    *("rlpatch.core.hook", "rlpatch.core.call", "contextlib"),
    *("ray._private.client_mode_hook", "ray._private.auto_init_hook"),
)
RAY_WORKER_SCRIPT = "/workers/default_worker.py"  # its module is `__main__`


class Caller(NamedTuple):
    """The thread that began some work, and its asyncio task if it had one."""

    thread: int
    task: Task[Any] | None


def current_caller() -> Caller:
    """Return the thread and the task that are running."""
    task = None
    if asyncio := sys.modules.get("asyncio"):
        with contextlib.suppress(RuntimeError):  # no event loop runs in this thread
            task = asyncio.current_task()
    return Caller(threading.get_ident(), task)


def stack_of(caller: Caller | None) -> tuple[str, ...]:
    """Return the caller's frames as `module:line in function`, innermost first.

    Without a caller it is the thread that runs the job's own code, and the stack is empty if none does.
    """
    if caller is None:
        frames = _busiest_thread()
    else:
        frames = _suspended(caller.task) or _frames(sys._current_frames().get(caller.thread))
    shown = [frame for frame in frames if origins.module_of(frame) not in WRAPPERS][:MOST_FRAMES]
    return tuple(f"{origins.module_of(frame)}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in shown)


def _frames(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _suspended(task: Task[Any] | None) -> list[FrameType]:
    """Return the frames of a task that awaits something. Its thread would only show the event loop."""
    coroutine = task.get_coro() if task else None
    return [] if getattr(coroutine, "cr_running", True) else list(_awaiting(coroutine))[::-1]


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _busiest_thread() -> list[FrameType]:
    """Return the frames of the thread that is deepest in the job's code.

    Only the main thread and those that run Ray's calls count. Others belong to progress bars and loggers.
    """
    stacks = {thread: _frames(frame) for thread, frame in sys._current_frames().items()}
    candidates = [
        frames
        for thread, frames in stacks.items()
        if thread == threading.main_thread().ident or any(map(_is_rays, frames))
    ]
    busiest = max(candidates, key=_depth_in_job, default=[])
    return busiest if _depth_in_job(busiest) else []


def _is_rays(frame: FrameType) -> bool:
    return origins.package_of(frame) == "ray" or frame.f_code.co_filename.endswith(RAY_WORKER_SCRIPT)


def _depth_in_job(frames: list[FrameType]) -> int:
    return sum(not (origins.is_library(frame) or _is_rays(frame)) for frame in frames)
