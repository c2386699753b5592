"""verl's checkpoints: what a load restores, and how an asynchronous save is finalized.

verl's workers attach a function to Megatron's last request, which writes the name of the latest checkpoint and deletes
older ones. Here they keep that function until the driver says that every role's files, and its own, are whole.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.trainers import ray
from rlpatch.trainers.megatron import async_saves
from rlpatch.trainers.verl.presplit import TRAINERS

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

MANAGERS_MODULE = "verl.utils.checkpoint.megatron_checkpoint_manager"
MANAGER = f"{MANAGERS_MODULE}:MegatronCheckpointManager"


@dataclass
class _Unpublished:
    """What this worker has left to do for the current save."""

    is_held_back: bool = False  # the driver will ask for it
    queues: list[AsyncCallsQueue] = field(default_factory=list)
    namings: list[Callable[[], object]] = field(default_factory=list)
    deletions: list[Callable[[], object]] = field(default_factory=list)
    newest: set[str] = field(default_factory=set)  # the folders being written; a step may be saved twice


_unpublished = _Unpublished()


def _schedules_saves() -> bool:
    """Return whether verl starts the write at all. Before 0.7 it drops the request, and the driver names the folder."""
    return Version(sys.modules["verl"].__version__).release >= (0, 7)


# In a worker


def _load(call: UpstreamCall) -> seams.Load | None:
    manager = call.args[0]
    has_weights = manager.should_load_model or getattr(manager, "should_load_hf_model", False)
    return seams.Load(manager.optimizer, manager.should_load_optimizer) if manager.optimizer and has_weights else None


def _write(call: UpstreamCall) -> seams.Write | None:
    is_async = getattr(call.args[0].checkpoint_config, "async_save", False)
    deletes_first = not hasattr(call.args[0], "register_checkpoint")  # before 0.7.1 (verl PR 4873)
    is_needed = is_async or _unpublished.is_held_back or (deletes_first and call.argument("max_ckpt_to_keep") == 1)
    return functools.partial(_save, call) if is_needed else None


def _save(call: UpstreamCall) -> object:
    _unpublished.newest.add(os.path.abspath(call.argument("local_path")))
    with _noting_requests() as requests, async_saves.noting_queues() as queues, _holding_back_deletions():
        result = call.proceed()
    for request, megatrons_own in requests:
        if queues:
            _unpublished.namings += request.finalize_fns[megatrons_own:]
            del request.finalize_fns[megatrons_own:]  # the queue's copy of the request shares this list
        elif not _schedules_saves():
            request.execute_sync()
    _unpublished.queues += queues
    if not _unpublished.is_held_back:
        _finalize(None, wait=True)
        _name_latest(None)
        sys.modules["torch.distributed"].barrier()  # only rank 0 writes the name, and every rank deletes
        _delete_older(None)
    return result


@contextlib.contextmanager
def _noting_requests() -> Iterator[list[tuple[AsyncRequest, int]]]:
    """Collect Megatron's requests, each with its number of finalizing functions before verl adds one."""
    module, requests = sys.modules[MANAGERS_MODULE], []
    prepare = module.save_dist_checkpointing

    def prepare_and_note(*args: Any, **kwargs: Any) -> AsyncRequest | None:
        if (request := prepare(*args, **kwargs)) is not None:
            requests.append((request, len(request.finalize_fns)))
        return request

    with swapped(module, "save_dist_checkpointing", prepare_and_note), async_saves.separate_results():
        yield requests


@contextlib.contextmanager
def _holding_back_deletions() -> Iterator[None]:
    base = sys.modules["verl.utils.checkpoint.checkpoint_manager"].BaseCheckpointManager
    delete = base.remove_previous_save_local_path

    def delete_later(manager: object, path: str | list[str]) -> None:
        paths = [path] if isinstance(path, str) else path
        older = [folder for folder in paths if os.path.abspath(folder) not in _unpublished.newest]
        _unpublished.deletions.append(functools.partial(delete, manager, older))

    with swapped(base, "remove_previous_save_local_path", delete_later):
        yield


def _hold_back(_: object) -> None:
    _unpublished.is_held_back = True


def _finalize(_: object, *, wait: bool) -> bool:
    _unpublished.queues = [queue for queue in _unpublished.queues if not async_saves.finalize(queue, wait=wait)]
    return not _unpublished.queues


def _name_latest(_: object) -> None:
    with _holding_back_deletions():
        while _unpublished.namings:
            _unpublished.namings.pop(0)()


def _delete_older(_: object) -> None:
    _unpublished.is_held_back = False
    _unpublished.newest.clear()
    while _unpublished.deletions:
        _unpublished.deletions.pop(0)()


# In the driver


@dataclass(frozen=True)
class _AsyncSave:
    """A save of the actor and any critic. See `seams.AsyncSave`."""

    trainer: RayPPOTrainer

    @property
    def reads_live_state(self) -> bool:
        """Return whether an optimizer keeps its state in pinned host memory, which the forked writer shares."""
        config = self.trainer.config
        roles = (config.actor_rollout_ref.actor, *([config.critic] if self.trainer.use_critic else []))
        return any((role.optim.get("override_optimizer_config") or {}).get("optimizer_cpu_offload") for role in roles)

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[None]:
        """Have the workers keep the naming and the deletions of the save in this block."""
        self._ask(_hold_back)
        yield

    def finalize(self, *, wait: bool) -> bool:
        """Finalize what has been written, and return whether that is all."""
        return all(self._ask(functools.partial(_finalize, wait=wait)))

    def publish(self) -> None:
        """Name the save the latest, and only then delete older ones."""
        self._ask(_name_latest)
        self._ask(_delete_older)

    def _ask(self, question: Callable[[object], Any]) -> list[Any]:
        """Ask one role at a time, since they may share processes."""
        groups = (self.trainer.actor_rollout_wg, *([self.trainer.critic_wg] if self.trainer.use_critic else []))
        return [answer for group in groups for answer in ray.ask(group._workers, question)]


def _saves_async(trainer: RayPPOTrainer) -> bool:
    actor = trainer.config.actor_rollout_ref.actor
    is_asked_for = actor.strategy == "megatron" and (actor.get("checkpoint") or {}).get("async_save")
    return bool(is_asked_for) and _schedules_saves()


def _request(call: UpstreamCall) -> seams.AsyncSave | None:
    return _AsyncSave(call.args[0]) if _saves_async(call.args[0]) else None


def _loop(call: UpstreamCall) -> seams.Loop:
    return lambda: async_saves.loop_of(call.args[0], "fit") if _saves_async(call.args[0]) else None


CHECKPOINT_SITES = {
    **seams.LOAD_CHECKPOINT.at(Site(f"{MANAGER}.load_checkpoint", read=_load)),
    **seams.WRITE_CHECKPOINT.at(Site(f"{MANAGER}.save_checkpoint", takes="local_path max_ckpt_to_keep", read=_write)),
    **seams.BUILD_TRAINER.at(*(Site(f"{name}.__init__", releases, read=_loop) for name, releases in TRAINERS)),
    **seams.REQUEST_SAVE.at(
        *(Site(f"{name}._save_checkpoint", releases, read=_request) for name, releases in TRAINERS)
    ),
}
