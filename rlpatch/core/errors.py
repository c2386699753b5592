"""The errors that rlpatch raises on purpose. Any other exception in a patch is caught and reported."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch's own error, or the same from cuBLAS, NCCL or Triton."""
    return type(error).__name__ == "OutOfMemoryError" or "out of memory" in str(error)


class RlpatchError(Exception):
    """A problem that the user can fix. The message is one line and says how."""


class SettingsError(RlpatchError, ValueError):
    """An unknown flag or a bad value."""


class TooLateError(RlpatchError, RuntimeError):
    """Ray is already running, so its workers can no longer be reached."""


class UnsupportedError(RlpatchError, RuntimeError):
    """A patch that must apply cannot."""


class DisagreementError(RlpatchError, RuntimeError):
    """Two ranks of one job would run different patches."""


class RecordError(RlpatchError, ValueError):
    """A file is not a run record that this release can read."""
