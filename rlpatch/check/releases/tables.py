"""The keys and defaults of the supported releases, for machines that have no trainer installed.

`scripts/release_tables.py` writes them. A line that starts with `@` names releases and engines. Each line
under it is a section with the keys that all of those have there. A key without `=` has no recorded default.
"""

import functools
from importlib import resources

from packaging.version import Version

from rlpatch.check.launch import UNKNOWN
from rlpatch.check.values import parse


@functools.cache
def read(trainer: str) -> dict[tuple[Version, str], dict[str, object]]:
    file = resources.files(__package__) / f"{trainer}.txt"
    table: dict[tuple[Version, str], dict[str, object]] = {}
    current: list[dict[str, object]] = []
    for section, *words in map(str.split, file.read_text().splitlines() if file.is_file() else ()):
        if section == "@":
            current = [table.setdefault((Version(word.split("/")[0]), word.split("/")[1]), {}) for word in words]
            continue
        keys = {
            f"{section}.{name}".lstrip("."): parse(text) if equals else UNKNOWN
            for name, equals, text in (word.partition("=") for word in words)
        }
        for defaults in current:
            defaults.update(keys)
    return table


def versions(trainer: str) -> list[Version]:
    return sorted({version for version, _ in read(trainer)})


def defaults(trainer: str, version: Version, engine: str) -> dict[str, object] | None:
    return read(trainer).get((version, engine))


def releases_with(trainer: str, key: str) -> list[Version]:
    return sorted({version for (version, _), keys in read(trainer).items() if key in keys})
