"""A launch on one release: its settings over that release's defaults."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from packaging.specifiers import SpecifierSet

from rlpatch.check.launch import UNKNOWN, Finding, Form, Launch, Setting, sections_of
from rlpatch.check.releases import Defaults, Pins, Release
from rlpatch.check.values import parse

Result = TypeVar("Result")
RAY_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars."
_OTHER_LOOPS = ("rollout.", "async_training.", "env.")
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?\s*(\.*)([\w.]+)\s*(?:,(.*))?\}")


class UnknownError(Exception):
    """A value cannot be known, so whatever needs it has nothing to say."""


def known(work: Callable[[], Result]) -> Result | None:
    try:
        return work()
    except UnknownError:
        return None


@dataclass
class Job:
    launch: Launch
    release: Release
    pins: Pins = field(default_factory=dict)
    used_defaults: bool = False  # since it was last cleared

    @functools.cached_property
    def engine(self) -> str:
        """verl's `model_engine`, which decides what keys there are."""
        launch = self.launch
        if launch.trainer != "verl":
            return "dp"
        if "model_engine" in launch.settings and isinstance(chosen := launch.settings["model_engine"].value, str):
            return chosen
        if "megatron" in launch.config_name:
            return "megatron"
        if self.stock and launch.form is Form.COMMAND and not launch.incomplete and not self.engine_unknown:
            return "dp"
        strategy = launch.settings.get("actor_rollout_ref.actor.strategy")
        by_keys = any(".actor.megatron." in key or ".ref.megatron." in key for key in launch.settings)
        return "megatron" if (strategy.value == "megatron" if strategy else by_keys) else "dp"

    @property
    def engine_unknown(self) -> bool:
        return "model_engine" in self.launch.settings and self.launch.settings["model_engine"].value is UNKNOWN

    @functools.cached_property
    def defaults(self) -> Defaults:
        return self.release.defaults(self.engine) or {}

    @functools.cached_property
    def given(self) -> dict[str, Setting]:
        """Settings by key, and variables by name."""
        settings = self.launch.settings
        return self.launch.environment | settings | {key.removeprefix(RAY_VARIABLES): s for key, s in settings.items()}

    @functools.cached_property
    def stock(self) -> bool:
        """Whether it runs the trainer's own loop. In a resolved config, only sections of another loop's show that."""
        if self.launch.form is Form.RESOLVED and self.launch.trainer == "verl":
            return not any(key.startswith(_OTHER_LOOPS) for key in self.launch.settings)
        return not self.launch.own_entry

    def is_release(self, specifier: str) -> bool:
        version = self.release.version
        return SpecifierSet(specifier).contains(version.base_version if version else "9999")

    def get(self, key: str, otherwise: object = None, depth: int = 0) -> Any:
        """`otherwise` is for a key that this release does not have."""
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
        match = _REFERENCE.fullmatch(reference)
        if match is None or depth > 8:
            raise UnknownError(key)
        target = ".".join([*key.split(".")[: -len(match[1])], match[2]]) if match[1] else match[2]
        return self.get(target, UNKNOWN if match[3] is None else parse(match[3]), depth + 1)

    def size(self, key: str, otherwise: int | None = None) -> int:
        """A positive whole number. `otherwise` also stands in for null."""
        value = self.get(key)
        value = otherwise if value is None else value
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 1e15 or value % 1:
            raise UnknownError(key)
        return int(value)

    def chosen(self, key: str) -> bool:
        """Whether the user set it. A resolved config shows that only by a value other than the default."""
        if key not in self.launch.settings or self.launch.form is not Form.RESOLVED:
            return key in self.launch.settings
        default = self.defaults.get(key, UNKNOWN)
        return default is not UNKNOWN and "${" not in str(default) and self.launch.settings[key].value != default

    def changed(self, key: str) -> bool:
        """Whether the user set it to what is known not to be the default."""
        return self.chosen(key) and known(lambda: self.get(key) != self.defaults.get(key)) is True

    def variable(self, name: str) -> str | None:
        """As the workers will see it."""
        setting = self.given.get(name)
        return None if setting is None or setting.value is UNKNOWN else str(setting.value)

    def line_of(self, keys: tuple[str, ...]) -> int | None:
        return next((self.given[key].line for key in keys if key in self.given), self.launch.line)


Check = Callable[[Job], Iterator[Finding]]
