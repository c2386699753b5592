"""The errors that rlpatch raises on purpose. Any other exception in a patch is caught and reported."""

import re

# CUBLAS_STATUS_ALLOC_FAILED, CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory, NCCL's "Failed to CUDA calloc", etc.
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?memory|_alloc(ation)?_failed|ErrorMemoryAllocation|failed to cuda [cm]alloc", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error, or one that caused it, reports a failed allocation in torch, CUDA, NCCL or Triton."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return any(_OUT_OF_MEMORY.search(f"{type(cause).__name__}: {cause}") for cause in causes)


class RlpatchError(Exception):
    """A problem that the user can fix. The message is one line and says how."""


class SettingsError(RlpatchError, ValueError):
    """An unknown flag or a bad value."""


class TooLateError(RlpatchError, RuntimeError):
    """Ray is already running, so its workers can no longer be reached."""


class UnsupportedError(RlpatchError, RuntimeError):
    """A patch that the job needs cannot be installed, or Ray's workers cannot be reached."""


class LaunchError(RlpatchError, RuntimeError):
    """Under `strict`, a launch rule found that the job would crash, hang or learn wrongly."""


class DisagreementError(RlpatchError, RuntimeError):
    """Two ranks of one job would run different code or different patches."""


class RecordError(RlpatchError, ValueError):
    """A file is not a run record that this release can read."""
