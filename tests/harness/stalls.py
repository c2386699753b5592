"""Make a real job's first validation and save slow, and stall one rank's backward pass in three of its steps.

A stalled rank goes on once `release` is called for its step.
"""

import ctypes
import functools
import inspect
import os
import signal
import time
from pathlib import Path

from rlpatch.core.imports import after_import
from tests.harness import probe

PAUSE_VARIABLE = "_RLPATCH_STALLS"  # the seconds that the validation and the save each take
RANK = 1
PAUSES = (
    "verl.trainer.ppo.v1.trainer_base:PPOTrainer._validate",
    "verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager.save_checkpoint",
    "skyrl.train.trainer:RayPPOTrainer.eval",
    "skyrl.backends.skyrl_train.distributed.megatron.megatron_strategy:MegatronStrategy.save_checkpoint",
)


def stuck_in_python(released):
    """Loop until released, with a local variable whose value must not be reported."""
    password = "-".join(("open", "sesame"))
    while password and not released.exists():
        time.sleep(0.1)


def stopped(released):
    """Stop this process, as a debugger or a job scheduler would."""
    os.kill(os.getpid(), signal.SIGSTOP)


def holding_the_gil(released):
    """Wait in a C call that keeps the GIL."""
    ctypes.PyDLL(None).system(f"until [ -e '{released}' ]; do sleep 0.2; done".encode())


STALLS = {4: stuck_in_python, 5: stopped, 6: holding_the_gil}  # by step


def release(folder, step):
    """Let the rank that is stalled in this step go on."""
    (folder / f"released-{step}").touch()
    os.kill(int((folder / f"stalled-{step}").read_text()), signal.SIGCONT)


def install(steps_logged):
    """Plant the faults in this process. `steps_logged(folder)` says how far the job has come."""
    after_import("megatron.core.pipeline_parallel.schedules", functools.partial(_stall_backward, steps_logged))
    for target in PAUSES:
        module, _, method = target.partition(":")
        after_import(module, functools.partial(_slow_first_call, *method.split(".")))


def _stall_backward(steps_logged, schedules):
    import torch

    backward = torch.autograd.backward

    @functools.wraps(backward)
    def stall_then_backward(*args, **kwargs):
        folder = Path(os.environ[probe.FOLDER_VARIABLE])
        step = steps_logged(folder) + 1
        marker = folder / f"stalled-{step}"
        if step in STALLS and torch.distributed.get_rank() == RANK and not marker.exists():
            marker.write_text(str(os.getpid()))
            STALLS[step](folder / f"released-{step}")
        return backward(*args, **kwargs)

    torch.autograd.backward = stall_then_backward


def _slow_first_call(owner, name, module):
    method = getattr(getattr(module, owner), name)
    wait_once = functools.cache(lambda: time.sleep(float(os.environ[PAUSE_VARIABLE])))

    def slow(*args, **kwargs):
        wait_once()
        return method(*args, **kwargs)

    async def slow_coroutine(*args, **kwargs):
        return await slow(*args, **kwargs)

    wrapper = slow_coroutine if inspect.iscoroutinefunction(method) else slow
    setattr(getattr(module, owner), name, functools.wraps(method)(wrapper))
