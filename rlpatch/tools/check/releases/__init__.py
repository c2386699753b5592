"""Find a trainer release's keys and defaults: in its source where that is at hand, and otherwise in a table."""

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
    """Return whether the rules were checked against this release, or against those on either side of it."""
    known, version = tables.versions(release.trainer), release.version
    return not (known and version) or known[0].release[:2] <= version.release[:2] <= known[-1].release[:2]


def candidates(trainer: str, pins: Pins, file: Path | None = None, *, use_installed: bool = True) -> list[Release]:
    """Return the release that the job will run on or, if nothing says which, all the supported ones, newest first.

    A pin comes first, then a checkout around `file`, then the installed release.
    """
    if trainer not in sources.READERS:
        version = version_of("megatron-core", pins) if trainer == "megatron" else None
        if "megatron-core" in pins:
            return [Release(trainer, version, "pinned")]
        return [Release(trainer, version, "installed" if version else "")]
    installed, supported = _installed(trainer), tables.versions(trainer)
    if pin := pins.get(trainer):
        if installed and installed.version == pin and pin not in supported:
            return [installed]
        return [replace(_nearest(trainer, pin), origin="pinned")]
    if file and (checkout := _checkout(trainer, file)):
        return [checkout]
    if installed and use_installed:
        return [installed]
    return [replace(_nearest(trainer, version), origin="assumed", exact=False) for version in reversed(supported)]


def _nearest(trainer: str, version: Version) -> Release:
    """Return a release with the table of the first supported release in its minor version or after it."""
    known = tables.versions(trainer)
    table = next((supported for supported in known if supported.release[:2] >= version.release[:2]), known[-1])
    is_exact = table == version
    defaults = functools.partial(tables.defaults, trainer, table)
    return Release(trainer, version, "", exact=is_exact, defaults=defaults, keys_from=None if is_exact else table)


@functools.cache
def _installed(trainer: str) -> Release | None:
    package = find_release(next(upstream for upstream in TRAINERS if upstream.distribution == trainer))
    return _from_source(trainer, package.folder, package.version, "installed") if package else None


def _checkout(trainer: str, file: Path) -> Release | None:
    for folder in (parent / trainer for parent in file.resolve().parents):
        if sources.has_config(trainer, folder):
            return _from_source(trainer, folder, sources.version_in(folder), f"the checkout in {folder.parent}")
    return None


@functools.cache
def _from_source(trainer: str, folder: Path, version: Version | None, origin: str) -> Release:
    """Return a release whose keys are read from `folder`, or from the nearest table if that fails."""
    read = functools.cache(functools.partial(sources.READERS[trainer], folder))
    try:
        if read("dp"):
            return Release(trainer, version, origin, exact=True, defaults=read, folder=folder)
    except (CheckError, OSError, SyntaxError, ValueError, RecursionError):
        pass  # a fork whose config has another shape
    nearest = _nearest(trainer, version or tables.versions(trainer)[-1])
    return replace(nearest, origin=origin, exact=False, folder=folder)
