"""A launch's settings, and the findings that rules make of them."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rlpatch.core.errors import RlpatchError

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class CheckError(RlpatchError, ValueError):
    """A file cannot be checked."""


class _Unknown(enum.Enum):
    UNKNOWN = "unknown"


UNKNOWN = _Unknown.UNKNOWN
HOLE = "\ue000"  # in a text, stands for any text: a command's output, or a variable from outside


class Form(enum.Enum):
    """How complete a launch's settings are."""

    COMMAND = "command"  # all that the trainer will be given
    FRAGMENT = "fragment"  # settings that something else may add to
    RESOLVED = "resolved"  # a running job's config, defaults included


@dataclass(frozen=True)
class Setting:
    """One value of a launch, and where it was written."""

    value: object
    line: int | None = None
    prefix: str | None = None  # "", "+", "++" or "~" on a command line; None in a config file
    text: str = ""  # as it was written, for a value that is only partly known


@dataclass
class Launch:
    """One start of a trainer: its settings, its environment, and what is known about how it is run."""

    trainer: str | None  # verl, skyrl, megatron or nemo; None for any other program
    form: Form
    line: int | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    environment: dict[str, Setting] = field(default_factory=dict)
    entry: str = ""  # the module that it runs
    program: tuple[str, ...] = field(default=(), compare=False)  # Python's arguments that name it
    arguments: tuple[str, ...] = field(default=(), compare=False)  # the words after that, as they were written
    config_name: str = ""
    rejected: list[tuple[Setting, str, str]] = field(default_factory=list)  # bad arguments, each with why and a fix
    own_entry: bool = False  # its entry point or config is not the trainer's, and may have other keys
    incomplete: bool = False  # something that could not be read may set any key
    guessed: bool = False  # it uses a variable's default after sourcing a file that could not be read
    takes_more: bool = False  # the script hands its own arguments on
    submitted: bool = False  # it runs on a Ray cluster, which the shell's variables do not reach
    patches: frozenset[str] = frozenset()  # those that it is known to run with
    flags: dict[str, str] = field(default_factory=dict)  # rlpatch's own, as variables
    live: object = None  # a running job's own config object, which is then read in place of `settings`
    gpu_gb: float | None = None  # each GPU's memory, if the user or a Slurm header says
    slurm_gpus: int | None = None  # on each node, by that header
    installs_own: bool = False  # the script installs a package from a folder or a repository first

    @property
    def is_old_verl(self) -> bool:
        """Return whether the keys are those of verl before 0.3, which checked few sizes."""
        return self.trainer == "verl" and any(key.endswith("fsdp_config.grad_offload") for key in self.settings)

    @property
    def is_old_skyrl(self) -> bool:
        """Return whether this runs SkyRL's package from before 0.3, which has other keys and defaults."""
        return self.trainer == "skyrl" and (
            "skyrl_train" in self.entry or "generator.num_inference_engines" in self.settings
        )


@dataclass(frozen=True)
class Finding:
    """One problem that a rule has found in a launch, and how to fix it."""

    rule: str
    severity: Severity
    keys: tuple[str, ...]
    message: str
    fix: str
    source: str
    fixed_by: str | None = None  # the patch that removes the fault
    line: int | None = None


@dataclass
class Contents:
    """All that was read from one file."""

    launches: list[Launch] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # about the script itself
    remarks: list[str] = field(default_factory=list)  # about how it was read
    switched: dict[str, list[Launch]] = field(default_factory=dict)  # the launches if "NAME=VALUE" were set


def flatten(values: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Return nested mappings as one, with dotted keys. An empty mapping is kept as a value."""
    flat: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def sections_of(key: str) -> list[str]:
    """Return the sections that hold a dotted key, innermost first: `a.b` and `a` for `a.b.c`."""
    parts = key.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]
