"""Resolve the paths that a user types."""

import os
from pathlib import Path

from rlpatch.core.errors import SettingsError


def user_path(text: str | os.PathLike[str]) -> Path:
    """Return the path with `~` and `~user` expanded. A file whose own name starts with a tilde is left as it is."""
    expanded = os.path.expanduser(text)
    first, slash, _ = expanded.partition(os.sep)
    if first.startswith("~") and slash and not os.path.exists(first):
        raise SettingsError(f"cannot expand {expanded!r}: this machine knows no home folder for {first!r}")
    return Path(expanded)


def working_folder() -> Path | None:
    """Return the working directory, or None if it has been deleted."""
    try:
        return Path.cwd()
    except OSError:
        return None
