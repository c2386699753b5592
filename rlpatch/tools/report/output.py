"""Write an output file without losing the file that was there, or an input."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from rlpatch.core.errors import RlpatchError
from rlpatch.telemetry.rows import printable


@contextlib.contextmanager
def replacing(path: Path, inputs: Iterable[str | Path] = ()) -> Iterator[TextIO]:
    """Yield a text file that replaces `path` once the block has ended without an error.

    It raises `RlpatchError` if `path` is one of the `inputs`, or cannot be written.
    """
    draft = path
    try:
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs):
            raise RlpatchError(f"{printable(path)} is the input: give another name with -o")
        target = path.resolve()
        if target.is_file() or not path.exists():  # a pipe or a device is written in place
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".rlpatch-{os.getpid()}.part")
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            yield file
        if draft != path:
            draft.replace(target)
    except OSError as error:
        raise RlpatchError(f"cannot write {printable(path)}: {error.strerror}") from None
    finally:
        if draft != path:
            with contextlib.suppress(OSError):
                draft.unlink()
