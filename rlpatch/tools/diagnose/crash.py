"""The errors in a log, and which of them ended the job."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

# The first that fits an error's text counts.
CAUSES = {
    "device_memory": re.compile(
        r"(CUDA|HIP|NPU|XPU)( error:| Error:| failure(?: \d+)?)? '?out of memory|(torch|cuda)\.OutOfMemoryError"
        r"|CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|No available memory for the cache blocks"
        r"|KV cache is needed, which is larger|Free memory on device .{0,80} is less than|Not enough memory\. Please"
        r"|larger than the maximum number of tokens that can be stored in KV cache"
    ),
    "host_memory": re.compile(
        r"killed due to (memory pressure|the node running low)|ray\.exceptions\.OutOfMemoryError|\bMemoryError\b"
        r"|oom[-_]kill event|Out Of Memory|OOMKilled|Cannot allocate memory|can't allocate memory|std::bad_alloc"
    ),
    "disk": re.compile(
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed|unexpected pos \d+ vs \d+"
        r"|OutOfDiskError|Input/output error|Read-only file system|basic_ios::clear: iostream error"
    ),
    "collective_timeout": re.compile(
        r"Watchdog caught collective operation timeout|watchdog got stuck|Timed out waiting \d+ms for (send|recv)"
        r"|DistStoreError.{0,200}(timeout|Timed out)|monitoredBarrier|NCCL.{0,200}wait timeout after"
    ),
}
# What a process says when another one has failed.
ECHO = re.compile(
    r"Actor(Died|Unavailable)Error|RayActorError|WorkerCrashedError|ChildFailedError|A worker died|EngineDeadError"
    r"|Engine core initialization failed|EngineCore encountered an issue|Connection (closed|reset) by|ncclRemoteError"
    r"|NCCL communicator was aborted|BrokenPipeError|CalledProcessError|RayTaskError|SystemExit|CancelledError"
    r"|Job '[^']*' failed|Error executing job|^Killed$|WorkerProc (initialization )?failed"
    r"|failed to get register_center_actor|The actor with name \w+ failed to import"
)
CANCELLED = re.compile(r"slurmstepd.* JOB .*CANCELLED AT|slurmstepd.*CANCELLED AT .* DUE TO")
_TRAINING = r"update_(actor|critic|policy)|train_(mini_)?batch|ppo_train|forward_backward|train_step|training_step"
# The first that any of an error's frames fits counts. A frame is `file:function`.
PHASES = {
    name: re.compile(pattern)
    for name, pattern in {
        "checkpoint": r":\w*((save|load)_checkpoints?|save_hf_model)$|serialization\.py:_?save$",
        "start_up": r":\w*(init_workers|init_model|build_models|_build_rollout|launch_server|_init_executor)$",
        "offload": r":(off|back)load_\w+$|:load_(megatron|fsdp)_\w+$",
        "weight_sync": r":\w*(update_weights|rollout_mode|wake_up|sync_weights\w*|to_inference_engines)$"
        r"|sharding_manager/\w+\.py:__enter__$",
        "grad_norm": r":_?(clip_grad\w*|get_grad_norm\w*)$",
        "optimizer": r":\w*optim(izer)?_step$|optim(izers?)?/[\w/]+\.py:(step\w*|_init_group|initialize_state)$",
        "grad_sync": r":(finalize_model_grads|finish_grad_sync)$",
        "backward": r":(\w+_)?(?<!forward_)backward(_step)?$",
        "log_prob": r":\w*(compute_(old_|ref_)?log_prob|compute_values|fwd_logprobs_values_reward|infer_batch)$",
        "validation": r":(_validate|evaluate|eval)$",
        "reward": r":\w*(compute_reward|compute_score|compute_rm_score)\w*$",
        "rollout": r":\w*generate(_sequences)?$|(vllm|sglang)/[\w/]+\.py:",
        "train_other": rf":\w*({_TRAINING})\w*$",
    }.items()
}
_WORKER = re.compile(r"/(workers|single_controller|backends)/|function_manager\.py|_raylet\.pyx|^:__init__")
_FORWARD = re.compile(r":\w*forward(_step|_micro_batch)?$")


@dataclass(frozen=True)
class Error:
    """An exception or a fatal message in a log."""

    line: int  # in the log; this tells equal errors apart
    text: str
    frames: tuple[str, ...] = ()  # outermost first
    rank: int | None = None
    process: str = ""  # Ray's name for the one that raised it

    @property
    def cause(self) -> str:
        """Return the key of `CAUSES` that matches the text, or `error` if none does."""
        return next((name for name, pattern in CAUSES.items() if pattern.search(self.text)), "error")

    @property
    def is_echo(self) -> bool:
        """Return whether the error only reports that another process has failed."""
        return self.cause == "error" and bool(ECHO.search(self.text))

    @property
    def is_from_outside(self) -> bool:
        """Return whether Slurm or the user ended the job."""
        return bool(CANCELLED.search(self.text)) or self.text.startswith("KeyboardInterrupt")

    @property
    def phase(self) -> str | None:
        """Return the phase of training that the traceback passes through, if any."""
        phase = next((name for name, pattern in PHASES.items() if any(map(pattern.search, self.frames))), None)
        return "forward" if phase == "train_other" and any(map(_FORWARD.search, self.frames)) else phase


@dataclass(frozen=True)
class Ending:
    """What a log shows between its last step and the error that ended the job."""

    has_saved: bool = False  # a save began after the last step
    is_paused: bool = False  # a save or a validation may have been under way
    timer: str | None = None  # SkyRL's timer that was running
    seconds: float | None = None  # from the last timestamp that shows progress to the error
    steps_within: int = 0  # how many steps were logged in those seconds


@dataclass(frozen=True)
class Crash:
    """The death of a job: the error that caused it, and when it came."""

    first: Error
    phase: str | None
    after_step: int | None  # the last that was logged before it, if steps have numbers
    had_trained: bool
    echoes: int = 0  # how many other errors came with it
    was_restarted: bool = False
    ending: Ending = Ending()


def root_cause(errors: Sequence[Error], fatal: Sequence[Error]) -> Error:
    """Return the error that most likely killed the job.

    `fatal` is what the driver died of. Where that only echoes another process, the cause is among the earlier `errors`.
    Timeouts come late, since ranks time out when another has failed. So do a reward function's errors, which are
    usually caught.
    """
    in_driver = [error for error in fatal if not error.is_echo and error.cause != "collective_timeout"]
    has_timeout = any(error.cause == "collective_timeout" for error in errors)
    died_at = min((error.line for error in fatal), default=math.inf)
    likeliest_first = [
        *(error for error in in_driver if error.cause != "error"),
        *reversed(in_driver),
        *(error for error in errors if error.cause not in ("error", "collective_timeout")),
        *(error for error in errors if CANCELLED.search(error.text) and error.line < died_at and not has_timeout),
        *(error for error in errors if error.cause == "error" and not error.is_echo and _raised_by_a_rank(error)),
        *(error for error in errors if error.cause != "error"),
        *reversed(fatal),
        *errors,
    ]
    return likeliest_first[0]


def _raised_by_a_rank(error: Error) -> bool:
    """Return whether the error comes from a training or rollout worker, rather than a reward function or Slurm."""
    if not error.frames:
        return not CANCELLED.search(error.text)
    return error.phase not in (None, "reward", "validation") or (
        not error.phase and _WORKER.search(error.frames[0]) is not None
    )
