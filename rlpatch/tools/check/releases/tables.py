"""The keys and defaults of the supported releases, for machines that have no trainer installed.

`scripts/release_tables.py` writes them. Each group names releases and engines, and the keys that all of those have:
`defaults` with their values, and `keys` by section where no rule needs the value. A second table has the keys
that each release and backend never reads.
"""

import functools
import json
from dataclasses import dataclass
from importlib import resources

from packaging.version import Version

from rlpatch.config.launch import UNKNOWN


@functools.cache
def read(trainer: str) -> dict[tuple[Version, str], dict[str, object]]:
    """Return a trainer's defaults by release and `model_engine`. A key whose default is not stored is `UNKNOWN`."""
    file = resources.files(__package__) / f"{trainer}.json"
    table: dict[tuple[Version, str], dict[str, object]] = {}
    for group in json.loads(file.read_bytes()) if file.is_file() else ():
        keys = {f"{section}.{name}".lstrip("."): UNKNOWN for section, names in group["keys"].items() for name in names}
        for version, engine in group["releases"]:
            table.setdefault((Version(version), engine), {}).update(keys | group["defaults"])
    return table


def versions(trainer: str) -> list[Version]:
    """Return the releases that have a table, oldest first."""
    return sorted({version for version, _ in read(trainer)})


def defaults(trainer: str, version: Version, engine: str) -> dict[str, object] | None:
    """Return one release's defaults under a `model_engine`, or None if it has no such engine."""
    return read(trainer).get((version, engine))


def releases_with(trainer: str, key: str) -> list[Version]:
    """Return the releases that have `key` under any engine, oldest first."""
    return sorted({version for (version, _), keys in read(trainer).items() if key in keys})


@dataclass(frozen=True)
class Unread:
    """The keys that one release never reads on one backend."""

    release: str
    backend: str
    keys: dict[str, list[str]]  # each with the switches that would make the release read it
    mentions: dict[str, int]  # how often the backend's source has each key's last name


@functools.cache
def unread(trainer: str, version: Version, backend: str) -> Unread | None:
    """Return the keys that a backend does not read in the supported release of this minor version, if there is one."""
    for row in json.loads((resources.files(__package__) / f"{trainer}_unread.json").read_bytes()):
        if Version(row["release"]).release[:2] == version.release[:2] and row["backend"] == backend:
            return Unread(**row)
    return None
