"""Look up a launch's settings, over the defaults of one release of its trainer."""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from rlpatch.config.launch import UNKNOWN, Form, Launch, Setting, sections_of
from rlpatch.config.values import parse

Result = TypeVar("Result")
Defaults = Mapping[str, object]
Pins = Mapping[str, Version]
RAY_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars."
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?\s*(\.*)([\w.]+)\s*(?:,(.*))?\}")
_ABSENT = object()


class UnknownError(Exception):
    """A value cannot be known from the launch. A rule or a forecast that needs it gives no answer."""


def known(compute: Callable[[], Result]) -> Result | None:
    """Return the function's result, or None if it needs a value that is not known."""
    try:
        return compute()
    except UnknownError:
        return None


def version_of(distribution: str, pins: Pins) -> Version | None:
    """Return a distribution's pinned version, or else its installed one, or else None."""
    try:
        return pins.get(distribution) or Version(importlib.metadata.version(distribution))
    except (importlib.metadata.PackageNotFoundError, InvalidVersion):
        return None


@dataclass(frozen=True)
class Release:
    """One version of a trainer, with its default settings."""

    trainer: str
    version: Version | None
    origin: str
    exact: bool = False  # the defaults come from the release that the job will run on
    # By verl's `model_engine`; None if the release has no such engine.
    defaults: Callable[[str], Defaults | None] = lambda _: {}
    keys_from: Version | None = None  # another release, whose table is used in place of this one's
    folder: Path | None = None  # its package, where that is at hand

    def __str__(self) -> str:
        return f"{self.trainer} {self.version or ''}".strip()


def live_config(trainer: str, version: str, config: object) -> tuple[Launch, Release]:
    """Return a running job's config object as a launch and its release.

    A version that cannot be parsed counts as the newest.
    """
    launch = Launch(trainer, Form.RESOLVED, live=config)
    with contextlib.suppress(InvalidVersion):
        return launch, Release(trainer, Version(version), "installed")
    return launch, Release(trainer, None, "installed")


@dataclass
class Config:
    """A launch on one release. It answers by the launch's own settings first, and then by the release's defaults."""

    launch: Launch
    release: Release
    pins: Pins = field(default_factory=dict)
    used_defaults: bool = False  # since it was last cleared

    @functools.cached_property
    def model_engine(self) -> str:
        """Return verl's `model_engine`, the group of config files that decides which keys there are."""
        return "dp"

    @functools.cached_property
    def defaults(self) -> Defaults:
        """Return the release's default settings, by dotted key."""
        return self.release.defaults(self.model_engine) or {}

    @functools.cached_property
    def given(self) -> dict[str, Setting]:
        """Return all that the launch sets: settings by key, and environment variables by name."""
        settings = self.launch.settings
        return self.launch.environment | settings | {key.removeprefix(RAY_VARIABLES): s for key, s in settings.items()}

    @functools.cached_property
    def stock(self) -> bool:
        """Return whether the launch runs the trainer's own loop."""
        return not self.launch.own_entry

    def is_release(self, specifier: str) -> bool:
        """Return whether the release matches a specifier such as `>=0.7`.

        A development version counts as the release that it leads to.
        """
        version = self.release.version
        return SpecifierSet(specifier).contains(version.base_version if version else "9999")

    def get(self, key: str, otherwise: object = None, depth: int = 0) -> Any:
        """Return the value of a dotted key, or `otherwise` if this release has no such key.

        References such as `${other.key}` are followed. `UnknownError` is raised if the launch leaves the value open.
        """
        if self.launch.live is not None:
            value = functools.reduce(_inside, key.split("."), self.launch.live)
            return otherwise if value is _ABSENT else value
        settings = self.launch.settings
        if key in settings:
            value = settings[key].value
        elif any(settings[section].value is UNKNOWN for section in sections_of(key) if section in settings):
            raise UnknownError(key)
        else:
            self.used_defaults = True
            value = self.defaults.get(key, otherwise)
        if isinstance(value, str) and "${" in value:
            return self._follow(key, value, depth)
        if value is UNKNOWN:
            raise UnknownError(key)
        return value

    def _follow(self, key: str, reference: str, depth: int) -> Any:
        """Return the value that an OmegaConf interpolation refers to."""
        match = _REFERENCE.fullmatch(reference)
        if match is None or depth > 8:
            raise UnknownError(key)
        target = ".".join([*key.split(".")[: -len(match[1])], match[2]]) if match[1] else match[2]
        return self.get(target, UNKNOWN if match[3] is None else parse(match[3].strip()), depth + 1)

    def size(self, key: str, otherwise: int | None = None) -> int:
        """Return a setting that must be a positive integer, or raise `UnknownError`. `otherwise` replaces null."""
        value = self.get(key)
        value = otherwise if value is None else value
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 1e15 or value % 1:
            raise UnknownError(key)
        return int(value)

    def is_positive(self, key: str) -> bool:
        """Return whether the setting is a number above zero."""
        return isinstance(value := self.get(key), int | float) and value > 0

    def text(self, key: str) -> str:
        """Return a setting as text, with `HOLE` for each part that is not known. An unknown setting is empty."""
        setting = self.launch.settings.get(key)
        return (setting and setting.text) or str(known(lambda: self.get(key)) or "")

    def chosen(self, key: str) -> bool:
        """Return whether the user set this key. A resolved config shows that only by a value other than the default."""
        if key not in self.launch.settings or self.launch.form is not Form.RESOLVED:
            return key in self.launch.settings
        default = self.defaults.get(key, UNKNOWN)
        return default is not UNKNOWN and "${" not in str(default) and self.launch.settings[key].value != default

    def changed(self, key: str) -> bool:
        """Return whether the user set this key to a value that is known not to be the default."""
        return self.chosen(key) and known(lambda: self.get(key) != self.defaults.get(key)) is True

    def variable(self, name: str) -> str | None:
        """Return an environment variable as the workers will see it, or None if it is unset or not known."""
        setting = self.given.get(name)
        return None if setting is None or setting.value is UNKNOWN else str(setting.value)

    def line_of(self, keys: tuple[str, ...]) -> int | None:
        """Return the line that sets the first of these keys that is given, or else the launch's own line."""
        return next((self.given[key].line for key in keys if key in self.given), self.launch.line)


def _inside(section: Any, name: str) -> Any:
    # OmegaConf raises inside `get` and `in`. Its errors are cycles, which keep every caller's tensors alive.
    if type(section).__name__ == "DictConfig" and name not in iter(section):
        return _ABSENT
    return section.get(name, _ABSENT) if isinstance(section, Mapping) else getattr(section, name, _ABSENT)
