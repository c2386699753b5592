"""A trainer release's keys and defaults: from its source where that is at hand, and otherwise from a table."""

import functools
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from rlpatch.config.launch import CheckError
from rlpatch.config.lookup import Pins, Release, version_of
from rlpatch.core.source import find_release
from rlpatch.tools.check.releases import sources, tables
from rlpatch.trainers import TRAINERS


def is_confirmed(release: Release) -> bool:
    """Whether the rules were checked against this release, or against those on either side of it."""
    known, version = tables.versions(release.trainer), release.version
    return not (known and version) or known[0].release[:2] <= version.release[:2] <= known[-1].release[:2]


def candidates(trainer: str, pins: Pins, file: Path | None = None, installed: bool = True) -> list[Release]:
    """The release that the job will run on, or, if nothing says which, all known ones, newest first."""
    if trainer not in sources.READERS:
        version = version_of("megatron-core", pins) if trainer == "megatron" else None
        return [Release(trainer, version, "pinned" if "megatron-core" in pins else "installed" if version else "")]
    here = _installed(trainer)
    if pin := pins.get(trainer):
        same = here and here.version == pin and pin not in tables.versions(trainer)
        return [here if here and same else replace(_nearest(trainer, pin), origin="pinned")]
    if found := (file and _checkout(trainer, file)) or (here if installed else None):
        return [found]
    return [replace(_nearest(trainer, each), origin="assumed", exact=False) for each in tables.versions(trainer)[::-1]]


def _nearest(trainer: str, version: Version) -> Release:
    known = tables.versions(trainer)
    table = next((each for each in known if each.release[:2] >= version.release[:2]), known[-1])
    defaults = functools.partial(tables.defaults, trainer, table)
    return Release(trainer, version, "", table == version, defaults, None if table == version else table)


@functools.cache
def _installed(trainer: str) -> Release | None:
    found = find_release(next(each for each in TRAINERS if each.distribution == trainer))
    return _from_source(trainer, found.folder, found.version, "installed") if found else None


def _checkout(trainer: str, file: Path) -> Release | None:
    for folder in (parent / trainer for parent in file.resolve().parents):
        if sources.has_config(trainer, folder):
            return _from_source(trainer, folder, sources.version_in(folder), f"the checkout in {folder.parent}")
    return None


@functools.cache
def _from_source(trainer: str, folder: Path, version: Version | None, origin: str) -> Release:
    read = functools.cache(functools.partial(sources.READERS[trainer], folder))
    try:
        if read("dp"):
            return Release(trainer, version, origin, True, read)
    except (CheckError, OSError, SyntaxError, ValueError, RecursionError):
        pass  # a fork whose config has another shape
    return replace(_nearest(trainer, version or tables.versions(trainer)[-1]), origin=origin, exact=False)
