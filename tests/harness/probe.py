"""Count leaked hooks and time the backward pass at each optimizer step, alike in stock and patched runs.

Importing this module installs the probe. It takes readings only in a process that has `FOLDER_VARIABLE` set.
"""

import functools
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rlpatch.core.imports import after_import
from rlpatch.patches.autograd_leak import leaked_hooks

FOLDER_VARIABLE = "_RLPATCH_PROBE"


@dataclass(frozen=True)
class HookCount:
    """What the probe reads on one rank at one optimizer step."""

    hooks: int  # leaked hooks that each backward pass runs
    backward_ms: float  # CPU time of the thread, so other processes on the core do not count


readings: list[HookCount] = []
_backward_seconds: list[float] = []


def read(folder: Path) -> list[list[HookCount]]:
    """Return each rank's readings, one for each optimizer step."""
    files = sorted(folder.glob("probe-*.jsonl"))
    return [[HookCount(**json.loads(line)) for line in file.read_text().split("\n")[:-1]] for file in files]


def _time_backward(schedules: Any) -> None:
    backward_step = schedules.backward_step

    @functools.wraps(backward_step)
    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.thread_time()
        try:
            return backward_step(*args, **kwargs)
        finally:
            _backward_seconds.append(time.thread_time() - began)

    schedules.backward_step = timed


def _read_at_each_step(finalize: Any) -> None:
    finalize_model_grads = finalize.finalize_model_grads

    @functools.wraps(finalize_model_grads)
    def read_then_finalize(model: Any, *args: Any, **kwargs: Any) -> Any:
        _take_reading(model)
        return finalize_model_grads(model, *args, **kwargs)

    finalize.finalize_model_grads = read_then_finalize


def _take_reading(chunks: Any) -> None:
    import torch

    if FOLDER_VARIABLE in os.environ:
        hooks = sum(leaked_hooks.count(p) for chunk in chunks for p in chunk.parameters() if p.requires_grad)
        readings.append(HookCount(hooks, 1e3 * sum(_backward_seconds) / max(len(_backward_seconds), 1)))
        with Path(os.environ[FOLDER_VARIABLE], f"probe-{torch.distributed.get_rank():04}.jsonl").open("a") as file:
            print(json.dumps(asdict(readings[-1])), file=file)
    _backward_seconds.clear()


after_import("megatron.core.pipeline_parallel.schedules", _time_backward)
after_import("megatron.core.distributed.finalize_model_grads", _read_at_each_step)
