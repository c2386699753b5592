"""Send what the driver writes to a scratch folder, so that the job's own files stay as they are."""

import builtins
import functools
import hashlib
import io
import os
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlpatch.core import origins

# These write caches, locks and sockets' addresses that other processes must find.
INFRASTRUCTURE = {
    *("ray", "transfer_queue", "torch", "triton", "rlpatch", "tempfile", "multiprocessing"),
    *("datasets", "huggingface_hub", "transformers", "filelock", "fsspec"),
}


def redirect_writes(scratch: Path) -> Callable[[], None]:
    """Make `open` write to a copy in `scratch` and read that copy from then on, and return what undoes this."""
    real_open = builtins.open

    @functools.wraps(real_open)
    def open_copy(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or (path := os.path.abspath(os.fsdecode(file))).startswith(("/dev/", "/proc/")):
            return real_open(file, mode, *args, **kwargs)
        copy = scratch / hashlib.sha256(os.fsencode(path)).hexdigest()
        if not copy.exists():
            if set(mode).isdisjoint("wax+") or _is_called_by_infrastructure():
                return real_open(file, mode, *args, **kwargs)
            scratch.mkdir(parents=True, exist_ok=True)
            if "w" not in mode and os.path.isfile(path):
                with real_open(path, "rb") as original, real_open(copy, "wb") as duplicate:
                    shutil.copyfileobj(original, duplicate)
        return real_open(copy, mode, *args, **kwargs)

    def use(function: Callable[..., Any]) -> None:
        vars(builtins)["open"] = vars(io)["open"] = function

    use(open_copy)
    return functools.partial(use, real_open)


def _is_called_by_infrastructure() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        package = origins.package_of(frame)
        if package in INFRASTRUCTURE or not origins.is_standard(package):
            return package in INFRASTRUCTURE and "tensorboard" not in origins.module_of(frame)
    return False
