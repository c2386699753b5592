"""The errors in a log, and which of them ended the job."""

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
    line: int  # it tells equal errors apart
    text: str
    frames: tuple[str, ...] = ()  # outermost first
    rank: int | None = None
    process: str = ""  # Ray's name for the one that raised it

    @property
    def cause(self) -> str:
        return next((name for name, pattern in CAUSES.items() if pattern.search(self.text)), "error")

    @property
    def is_echo(self) -> bool:
        return self.cause == "error" and bool(ECHO.search(self.text))

    @property
    def phase(self) -> str | None:
        found = next((name for name, pattern in PHASES.items() if any(map(pattern.search, self.frames))), None)
        return "forward" if found == "train_other" and any(map(_FORWARD.search, self.frames)) else found


@dataclass(frozen=True)
class Crash:
    first: Error
    phase: str | None
    after_step: int | None  # the last that was logged before it, if steps have numbers
    had_trained: bool
    echoes: int = 0
    was_restarted: bool = False


def first_real(errors: Sequence[Error], fatal: Sequence[Error]) -> Error:
    """`fatal` is what the driver died of. Where that only echoes another process, the cause came earlier.

    Ranks time out because another has failed, and a reward function's errors are usually caught.
    """
    own = [each for each in fatal if not each.is_echo and each.cause != "collective_timeout"]
    has_timeout = any(each.cause == "collective_timeout" for each in errors)
    likeliest_first = [
        *(each for each in own if each.cause != "error"),
        *reversed(own),
        *(each for each in errors if each.cause not in ("error", "collective_timeout")),
        *(each for each in errors if CANCELLED.search(each.text) and not (fatal or has_timeout)),
        *(each for each in errors if each.cause == "error" and not each.is_echo and _is_a_ranks(each)),
        *(each for each in errors if each.cause != "error"),
        *reversed(fatal),
        *errors,
    ]
    return likeliest_first[0]


def _is_a_ranks(error: Error) -> bool:
    if not error.frames:
        return not CANCELLED.search(error.text)
    return error.phase not in (None, "reward", "validation") or (
        not error.phase and _WORKER.search(error.frames[0]) is not None
    )
