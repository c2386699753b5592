"""The keys and defaults of the supported releases, for machines that have no trainer installed.

`scripts/release_tables.py` writes them. Each group names releases and engines, and the keys that all of those have:
`defaults` with their values, and `keys` by section where no rule needs the value.
"""

import functools
import json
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
