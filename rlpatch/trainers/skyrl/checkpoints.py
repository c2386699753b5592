"""SkyRL's checkpoints: what a load restores, and how an asynchronous save is finalized.

SkyRL's driver names the latest checkpoint and deletes older ones as soon as the workers have begun to write.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Site, UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.trainers import ray
from rlpatch.trainers.megatron import async_saves

if TYPE_CHECKING:
    from skyrl.train.trainer import RayPPOTrainer

TRAINERS_MODULE = "skyrl.train.trainer"
BACKEND = "skyrl.backends.skyrl_train"
LATEST = "latest_ckpt_global_step.txt"


def _load(call: UpstreamCall) -> seams.Load | None:
    optimizer = getattr(call.args[0], "optimizer", None)
    is_megatrons = hasattr(optimizer, "reload_model_params")
    return seams.Load(optimizer, call.argument("load_optimizer_states")) if is_megatrons else None


def _finalize(worker: Any, *, wait: bool) -> bool:
    if wait:
        worker.finalize_pending_saves()
        return True
    cuda = sys.modules["torch"].cuda
    if cuda.is_available():  # as SkyRL does before it finalizes
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
    queue = sys.modules[f"{BACKEND}.distributed.megatron.megatron_strategy"]._async_calls
    return async_saves.finalize(queue, wait=False)


@dataclass
class _AsyncSave:
    """A save of the policy. See `seams.AsyncSave`."""

    trainer: RayPPOTrainer
    _held_files: dict[Path, io.StringIO] = field(default_factory=dict)
    _deletes_older: bool = False

    @property
    def reads_live_state(self) -> bool:
        """Return whether the optimizer keeps its state on the host, from where the writer makes no copy."""
        settings = self.trainer.cfg.trainer.policy.megatron_config.optimizer_config_kwargs
        return bool((settings or {}).get("optimizer_cpu_offload"))

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[None]:
        """Keep in memory the name that the block writes for the latest checkpoint, and put off its deletions."""
        files = sys.modules[TRAINERS_MODULE].io
        open_file = files.open_file

        def open_or_hold(path: str, mode: str = "rb") -> Any:
            if Path(path).name != LATEST or mode != "w":
                return open_file(path, mode)
            self._held_files[Path(path)] = io.StringIO()
            return contextlib.nullcontext(self._held_files[Path(path)])

        def delete_later(_: object) -> None:
            self._deletes_older = True

        with (
            swapped(files, "open_file", open_or_hold),
            swapped(type(self.trainer), "_cleanup_old_checkpoints", delete_later),
        ):
            yield

    def finalize(self, *, wait: bool) -> bool:
        """Finalize what has been written, and return whether that is all."""
        workers = self.trainer.dispatch._actor_groups["policy"]._actor_handlers
        return all(ray.ask(workers, functools.partial(_finalize, wait=wait)))

    def publish(self) -> None:
        """Name the save the latest, in one step, and only then delete older ones."""
        for path, text in self._held_files.items():
            draft = path.expanduser().with_name(f"{path.name}.{os.getpid()}")
            draft.write_text(text.getvalue())
            draft.replace(path.expanduser())
        if self._deletes_older:
            self.trainer._cleanup_old_checkpoints()


def _saves_async(trainer: RayPPOTrainer) -> bool:
    """Return whether the policy is saved asynchronously. To a cloud's storage it never is."""
    config = trainer.cfg.trainer
    is_asked_for = config.strategy == "megatron" and getattr(
        config.policy.megatron_config, "async_dist_ckpt_save", None
    )
    return bool(is_asked_for) and not sys.modules[TRAINERS_MODULE].io.is_cloud_path(config.ckpt_path)


def _request(call: UpstreamCall) -> seams.AsyncSave | None:
    return _AsyncSave(call.args[0]) if _saves_async(call.args[0]) else None


def _loop(call: UpstreamCall) -> seams.Loop:
    return lambda: async_saves.loop_of(call.args[0], "train") if _saves_async(call.args[0]) else None


CHECKPOINT_SITES = {
    **seams.LOAD_CHECKPOINT.at(
        Site(f"{BACKEND}.workers.worker:Worker.load_checkpoint", takes="load_optimizer_states", read=_load)
    ),
    **seams.BUILD_TRAINER.at(Site(f"{TRAINERS_MODULE}:RayPPOTrainer.__init__", read=_loop)),
    **seams.REQUEST_SAVE.at(Site(f"{TRAINERS_MODULE}:RayPPOTrainer.save_checkpoints", read=_request)),
}
