"""The flags: arguments beat variables, which beat defaults, and `RLPATCH=off|observe` beats them all."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlpatch.core.errors import SettingsError
from rlpatch.core.patch import Option, Value
from rlpatch.core.paths import user_path, working_folder
from rlpatch.patches import PATCHES
from rlpatch.rule_names import RULES

PREFIX = "RLPATCH"
GENERAL = {
    "strict": Option(False, "stop at start-up if any patch cannot apply, or a launch rule finds an error"),
    "dir": Option("rlpatch-runs", "the folder for run records"),
    "ship": Option(False, "send this copy of rlpatch to the nodes with the job"),
    "check": Option(True, "run the launch rules on the job's config as it starts"),
    "ignore": Option("none", "launch rules to leave out then, separated by commas"),
}
# Every flag by its dotted name: "timing" is a switch, and "timing.logger" is an option.
FLAGS: dict[str, Option] = {
    **{patch.name: Option(patch.is_default, patch.summary) for patch in PATCHES},
    **{f"{patch.name}.{key}": option for patch in PATCHES for key, option in patch.options.items()},
    **GENERAL,
}
_BOOLEANS = {**dict.fromkeys(("1", "true", "yes", "on"), True), **dict.fromkeys(("0", "false", "no", "off"), False)}


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Value]  # every flag
    named: tuple[str, ...] = ()  # the patches that the user asked for
    mode: str = "on"

    @property
    def dir(self) -> str:
        return str(self.values["dir"])

    @property
    def strict(self) -> bool:
        return self.mode == "on" and bool(self.values["strict"])

    @property
    def ignored(self) -> set[str]:
        return rule_names(str(self.values["ignore"]))

    def enabled(self, patch: str) -> bool:
        return bool(self.values[patch]) if self.mode == "on" else self.mode == "observe" and patch == "timing"

    def required(self, patch: str) -> bool:
        return self.strict or (self.mode == "on" and patch in self.named)

    def why_disabled(self, patch: str = "") -> str:
        if patch and self.mode == "on" and not FLAGS[patch].default:
            return f"off unless {variable_of(patch)}=1"
        return "turned off by its flag" if self.mode == "on" else f"{PREFIX}={self.mode}"

    def options(self, patch: str) -> dict[str, Value]:
        return {name.partition(".")[2]: value for name, value in self.values.items() if name.startswith(f"{patch}.")}

    def behaviour(self) -> dict[str, Value]:
        """What the ranks of one job must agree on."""
        switches: dict[str, Value] = {patch.name: self.enabled(patch.name) for patch in PATCHES}
        return switches | {name: v for name, v in self.values.items() if "." in name and switches[name.split(".")[0]]}

    def as_variables(self) -> dict[str, str]:
        """The environment from which `resolve` would give these settings."""
        given = [flag for flag, value in self.values.items() if value != FLAGS[flag].default or flag in self.named]
        return {PREFIX: self.mode} | {variable_of(flag): str(self.values[flag]) for flag in given}

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
        """The driver's settings, as a worker applies them. Only its own `RLPATCH` can overrule them."""
        own_mode = read_mode(environ)
        settings = cls(_defaults() | data["values"], tuple(data["named"]), data["mode"])
        return settings if own_mode == "on" else replace(settings, mode=own_mode)


def resolve(arguments: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    mode = read_mode(environ)
    if mode == "off":  # backing out must work even when a flag is wrong
        return Settings(_defaults(), mode=mode)
    given = dict(_from_variables(environ)) | dict(_from_arguments(arguments))
    asked = {name.partition(".")[0] for name in given}
    values = _defaults() | {patch.name: True for patch in PATCHES if patch.name in asked} | given
    values["dir"] = _folder(str(values["dir"]))
    return Settings(values, tuple(patch.name for patch in PATCHES if patch.name in asked and values[patch.name]), mode)


def read_mode(environ: Mapping[str, str]) -> str:
    text = environ.get(PREFIX, "").strip().lower() or "on"
    if text != "observe" and text not in _BOOLEANS:
        raise SettingsError(f"{PREFIX} must be on, off or observe, not {environ[PREFIX]!r}")
    return text if text == "observe" else "on" if _BOOLEANS[text] else "off"


def variable_of(flag: str) -> str:
    return f"{PREFIX}_{flag.replace('.', '_').upper()}"


def check_flag(flag: str, known: Iterable[str] = FLAGS, what: str = "flag") -> None:
    names = list(known)
    if flag not in names:
        nearest = difflib.get_close_matches(flag, names, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the choices are {', '.join(names)}"
        raise SettingsError(f"unknown {what} {flag!r}; {hint}")


def rule_names(text: str) -> set[str]:
    """From a list with commas."""
    names = {name.strip() for name in text.split(",")} - {"", "none"}
    for name in sorted(names):
        check_flag(name, RULES, "rule")
    return names


def parse(flag: str, value: object, called: str) -> Value:
    """Check a value against the flag's type. Text is converted, since variables are always text."""
    option = FLAGS[flag]
    kind = type(option.default)
    if flag == "ignore":
        listed = ",".join(map(str, value)) if isinstance(value, list | tuple | set | frozenset) else str(value)
        return ",".join(sorted(rule_names(listed))) or option.default
    if kind is bool:
        if (word := str(value).strip().lower()) in _BOOLEANS:
            return _BOOLEANS[word]
        raise SettingsError(f"{called} must be true or false, not {value!r}")
    if option.choices and value not in option.choices:
        raise SettingsError(f"{called} must be {' or '.join(option.choices)}, not {value!r}")
    if kind is str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(text, str) and text and "\0" not in text:
            return text
        raise SettingsError(f"{called} must be text that is not empty, not {value!r}")
    try:
        number: float = kind(str(value))  # type: ignore[assignment]
    except ValueError:
        number = math.nan
    if not (option.minimum <= number <= option.maximum and math.isfinite(number)):
        noun = "a whole number" if kind is int else "a number"
        most = f" and at most {option.maximum:g}" if math.isfinite(option.maximum) else ""
        raise SettingsError(f"{called} must be {noun}, at least {option.minimum:g}{most}, not {value!r}")
    return number


def _defaults() -> dict[str, Value]:
    return {flag: option.default for flag, option in FLAGS.items()}


def _from_variables(environ: Mapping[str, str]) -> Iterator[tuple[str, Value]]:
    flags = {variable_of(flag): flag for flag in FLAGS}
    for variable, text in environ.items():
        if variable.startswith(f"{PREFIX}_") and text.strip():  # `export X=` unsets it
            check_flag(variable, flags, "variable")
            yield flags[variable], parse(flags[variable], text, variable)


def _from_arguments(arguments: Mapping[str, object]) -> Iterator[tuple[str, Value]]:
    for name, value in arguments.items():
        check_flag(name)
        if isinstance(value, Mapping) and name in (patch.name for patch in PATCHES):
            yield name, True
            yield from _from_arguments({f"{name}.{key}": option for key, option in value.items()})
        elif value is not None:
            yield name, parse(name, value, name)


def _folder(text: str) -> str:
    # Absolute at once: Hydra and Ray both change the working directory.
    # If that is gone, the path stays relative: a launch script may yet change to one that exists.
    folder = os.path.normpath((working_folder() or "") / user_path(text))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise SettingsError(f"dir must be a folder, but {folder} is a file")
    return folder
