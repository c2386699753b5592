"""Resolve the flags. Arguments beat variables, which beat defaults, and `RLPATCH=off|observe` beats them all."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlpatch.core.errors import SettingsError
from rlpatch.core.messages import warn_once_for_job
from rlpatch.core.patch import Option, Value
from rlpatch.core.paths import user_path, working_folder
from rlpatch.patches import PATCHES
from rlpatch.rule_names import RULES

PREFIX = "RLPATCH"
# The unknown variables that `rlpatch run` has warned about, so that the processes under it do not.
WARNED_VARIABLE = "_RLPATCH_WARNED"
TRIAL_VARIABLE = "_RLPATCH_TRIAL"
GENERAL = {
    "strict": Option(default=False, help="stop at start-up if any patch cannot apply, or a launch rule finds an error"),
    "dir": Option(default="rlpatch-runs", help="the folder for run records"),
    "ship": Option(default=False, help="send this copy of rlpatch to the nodes with the job"),
    "check": Option(default=True, help="run the launch rules on the job's config as it starts"),
    "ignore": Option(default="none", help="launch rules to leave out then, separated by commas"),
}
# Every flag by its dotted name: "timing" is a switch, and "timing.logger" is an option.
FLAGS: dict[str, Option] = {
    **{patch.name: Option(patch.is_on_by_default, patch.summary) for patch in PATCHES},
    **{f"{patch.name}.{key}": option for patch in PATCHES for key, option in patch.options.items()},
    **GENERAL,
}
_BOOLEANS = {**dict.fromkeys(("1", "true", "yes", "on"), True), **dict.fromkeys(("0", "false", "no", "off"), False)}


@dataclass(frozen=True)
class Settings:
    """The value of every flag for one job."""

    values: Mapping[str, Value]  # every flag, by its dotted name
    named: tuple[str, ...] = ()  # the patches that the user has explicitly turned on
    mode: str = "on"  # or off, or observe
    trial: str = ""  # what `rlpatch tune` asks of this job, as JSON

    @property
    def dir(self) -> str:
        """Return the folder for run records."""
        return str(self.values["dir"])

    @property
    def strict(self) -> bool:
        """Return whether a problem at start-up stops the job. With `RLPATCH=observe` none does."""
        return self.mode == "on" and bool(self.values["strict"])

    @property
    def ignored(self) -> set[str]:
        """Return the launch rules that the user has turned off."""
        return rule_names(str(self.values["ignore"]))

    @property
    def is_dry_run(self) -> bool:
        """Return whether the job is to end without saving, at `verify`'s verdict or after a trial of `tune`."""
        return bool(self.trial or (self.enabled("verify") and self.values["verify.stop"]))

    def enabled(self, patch: str) -> bool:
        """Return whether this patch is on. Its options play no part in that."""
        if self.mode == "on":
            return bool(self.values[patch])
        return self.mode == "observe" and patch == "timing"

    def required(self, patch: str) -> bool:
        """Return whether the job must stop if this patch cannot be installed."""
        # A dry run that went on without `verify` would train and save.
        return self.strict or (patch == "verify" and self.is_dry_run)

    def why_disabled(self) -> str:
        """Return the reason to show for a patch that is not enabled."""
        return "its flag is off" if self.mode == "on" else f"{PREFIX}={self.mode}"

    def options(self, patch: str) -> dict[str, Value]:
        """Return this patch's options, by their names without the patch's."""
        return {name.partition(".")[2]: value for name, value in self.values.items() if name.startswith(f"{patch}.")}

    def shared_by_ranks(self) -> dict[str, Value]:
        """Return what the ranks of a job must agree on: which patches are on, and those patches' options."""
        switches: dict[str, Value] = {patch.name: self.enabled(patch.name) for patch in PATCHES}
        options = {flag: value for flag, value in self.values.items() if "." in flag}
        return switches | {flag: value for flag, value in options.items() if switches[flag.partition(".")[0]]}

    def as_variables(self) -> dict[str, str]:
        """Return the environment variables from which `resolve` would give these settings."""
        given = [flag for flag, value in self.values.items() if value != FLAGS[flag].default or flag in self.named]
        trial = {TRIAL_VARIABLE: self.trial} if self.trial else {}
        return {PREFIX: self.mode} | trial | {variable_of(flag): str(self.values[flag]) for flag in given}

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as JSON data, for the workers and the run record."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
        """Return the driver's settings as a worker applies them. Only the worker's `RLPATCH` can override them."""
        workers_mode = read_mode(environ)
        settings = cls(_defaults() | data["values"], tuple(data["named"]), data["mode"], data.get("trial", ""))
        return settings if workers_mode == "on" else replace(settings, mode=workers_mode)


def resolve(arguments: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Return the settings that these arguments of `apply` and these environment variables give.

    A bad value or an unknown argument raises SettingsError. An unknown variable warns, and raises only under `strict`.
    """
    mode = read_mode(environ)
    if mode == "off":  # backing out must work even when a flag is wrong
        return Settings(_defaults(), mode=mode)
    given = dict(_from_variables(environ)) | dict(_from_arguments(arguments))
    values = _defaults() | given
    values["dir"] = _absolute_folder(str(values["dir"]))
    named = tuple(patch.name for patch in PATCHES if given.get(patch.name))
    settings = Settings(values, named, mode, environ.get(TRIAL_VARIABLE, ""))
    _report_unknown_variables(environ, strict=settings.strict)
    return settings


def read_mode(environ: Mapping[str, str]) -> str:
    """Return `on`, `off` or `observe`, as the variable `RLPATCH` says."""
    text = environ.get(PREFIX, "").strip().lower() or "on"
    if text == "observe":
        return text
    if text not in _BOOLEANS:
        raise SettingsError(f"{PREFIX} must be on, off or observe, not {environ[PREFIX]!r}")
    return "on" if _BOOLEANS[text] else "off"


def variable_of(flag: str) -> str:
    """Return a flag's environment variable: `RLPATCH_TIMING_LOGGER` for `timing.logger`."""
    return f"{PREFIX}_{flag.replace('.', '_').upper()}"


VARIABLES = {variable_of(flag): flag for flag in FLAGS}


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """Return the `RLPATCH_*` variables that are set but name no flag."""
    ours = (name for name, text in environ.items() if name.startswith(f"{PREFIX}_") and text.strip())
    return sorted(name for name in ours if name not in VARIABLES)


def check_flag(flag: str, known: Iterable[str] = FLAGS, what: str = "flag") -> None:
    """Raise SettingsError, suggesting the nearest name, unless this one is known. `what` is the kind of name."""
    names = list(known)
    if flag not in names:
        nearest = difflib.get_close_matches(flag, names, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the choices are {', '.join(names)}"
        raise SettingsError(f"unknown {what} {flag!r}; {hint}")


def rule_names(text: str) -> set[str]:
    """Return the launch rules in a comma-separated list. An unknown one raises SettingsError."""
    names = {name.strip() for name in text.split(",")} - {"", "none"}
    for name in sorted(names):
        check_flag(name, RULES, "rule")
    return names


def _parse(flag: str, value: object, spelling: str) -> Value:
    """Return the value as the flag's type, or raise SettingsError under the name that the user gave it."""
    option = FLAGS[flag]
    kind = type(option.default)
    if flag == "ignore":
        listed = ",".join(map(str, value)) if isinstance(value, list | tuple | set | frozenset) else str(value)
        return ",".join(sorted(rule_names(listed))) or option.default
    if kind is bool:
        if (word := str(value).strip().lower()) in _BOOLEANS:
            return _BOOLEANS[word]
        raise SettingsError(f"{spelling} must be true or false, not {value!r}")
    if option.choices and value not in option.choices:
        raise SettingsError(f"{spelling} must be {' or '.join(option.choices)}, not {value!r}")
    if kind is str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(text, str) and text and "\0" not in text:
            return text
        raise SettingsError(f"{spelling} must be text that is not empty, not {value!r}")
    try:
        number: float = kind(str(value))  # type: ignore[assignment]
    except ValueError:
        number = math.nan
    if not (option.minimum <= number <= option.maximum and math.isfinite(number)):
        noun = "a whole number" if kind is int else "a number"
        upper_limit = f" and at most {option.maximum:g}" if math.isfinite(option.maximum) else ""
        raise SettingsError(f"{spelling} must be {noun}, at least {option.minimum:g}{upper_limit}, not {value!r}")
    return number


def _defaults() -> dict[str, Value]:
    return {flag: option.default for flag, option in FLAGS.items()}


def _from_variables(environ: Mapping[str, str]) -> Iterator[tuple[str, Value]]:
    for variable, flag in VARIABLES.items():
        if environ.get(variable, "").strip():  # `export X=` unsets it
            yield flag, _parse(flag, environ[variable], variable)


def _report_unknown_variables(environ: Mapping[str, str], *, strict: bool) -> None:
    """Warn about each, since it may be a typo. It may also be a site's own `RLPATCH_HOME`, so only `strict` raises."""
    suffixes = [variable.removeprefix(PREFIX) for variable in VARIABLES]  # the common prefix makes any two look alike
    for variable in unknown_variables(environ):
        nearest = difflib.get_close_matches(variable.removeprefix(PREFIX), suffixes, n=1, cutoff=0.7)
        hint = f"; did you mean '{PREFIX}{nearest[0]}'?" if nearest else "."
        if strict:
            raise SettingsError(f"unknown variable {variable!r}{hint} Unset it, or turn `strict` off.")
        if variable not in environ.get(WARNED_VARIABLE, "").split():
            warn_once_for_job(f"variable {variable}", f"unknown variable {variable!r}{hint} It is ignored.")


def _from_arguments(arguments: Mapping[str, object]) -> Iterator[tuple[str, Value]]:
    for name, value in arguments.items():
        check_flag(name)
        if isinstance(value, Mapping) and name in (patch.name for patch in PATCHES):
            yield from _from_arguments({f"{name}.{key}": option for key, option in value.items()})
        elif value is not None:
            yield name, _parse(name, value, name)


def _absolute_folder(text: str) -> str:
    """Return the folder's absolute path, since Hydra and Ray both change the working directory later."""
    # If the working directory is gone, the path stays relative: a launch script may yet change to one that exists.
    folder = os.path.normpath((working_folder() or "") / user_path(text))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise SettingsError(f"dir must be a folder, but {folder} is a file")
    return folder
