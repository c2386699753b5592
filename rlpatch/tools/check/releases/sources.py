"""Read keys and defaults from a trainer's own files, without importing them."""

import ast
import contextlib
import functools
import os
import re
from pathlib import Path

from packaging.version import InvalidVersion, Version

from rlpatch.config.launch import UNKNOWN, Setting
from rlpatch.tools.check.yaml_files import Composition, read_yaml

_CONFIGS = {"verl": "trainer/config/ppo_trainer.yaml", "skyrl": "train/config/config.py"}
# The files that an RL job on each backend does not run.
_NEITHER = r"third_party|veomni|torchtitan|automodel|mindspeed|sft|tinker|/vla/|^tx/|jax|reward_score|model_merger"
_NOT_RUN = {
    "megatron": re.compile(rf"{_NEITHER}|(?<!megatron_)fsdp|dp_actor|dp_critic"),
    "fsdp": re.compile(rf"{_NEITHER}|megatron|mcore"),
}


def has_config(trainer: str, package: Path) -> bool:
    """Return whether the folder is the trainer's package, going by its main config file."""
    return os.path.isfile(package / _CONFIGS[trainer])


def version_in(package: Path) -> Version | None:
    """Return the version that a trainer's package states in its files, or None."""
    with contextlib.suppress(OSError, InvalidVersion, UnicodeError):
        if os.path.isfile(file := package / "version/version"):
            return Version(file.read_text().strip())
        stated = re.search(r'^__version__ = "(.+)"', (package / "__init__.py").read_text(), re.M)
        return Version(stated[1]) if stated else None
    return None


@functools.cache
def _verl_file(package: Path, name: str) -> dict[str, Setting] | None:
    file = package / f"trainer/config/{name}.yaml"
    return read_yaml(file.read_text(errors="replace"), trusted=True) if os.path.isfile(file) else None


def _verl(package: Path, engine: str) -> dict[str, object] | None:
    """Return verl's defaults under a `model_engine`, or None if the release has no such engine."""
    read = functools.partial(_verl_file, package)
    if engine != "dp" and read(f"model_engine/{engine}") is None:
        composed = Composition(read).add(f"ppo_{engine}_trainer")
    else:
        composed = Composition(read, {"model_engine": engine}).add("ppo_trainer")
    return None if composed.missing else {key: setting.value for key, setting in composed.settings.items()}


def _skyrl(package: Path, _engine: str) -> dict[str, object] | None:
    """Return SkyRL's defaults, from the syntax tree of its config dataclasses."""
    tree = ast.parse((package / _CONFIGS["skyrl"]).read_bytes())
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}

    def fields(class_name: str, prefix: str) -> dict[str, object]:
        defaults: dict[str, object] = {}
        for base in classes[class_name].bases:
            if isinstance(base, ast.Name) and base.id in classes:
                defaults |= fields(base.id, prefix)
        for node in classes[class_name].body:
            if isinstance(node, ast.AnnAssign):
                key = prefix + ast.unparse(node.target)
                types = [part.id for part in ast.walk(node.annotation) if isinstance(part, ast.Name)]
                section = next((name for name in types if name in classes), None)
                is_dict = any(name in ("dict", "Dict", "Any") or name.endswith("Config") for name in types)
                if section is None:
                    defaults[key] = {} if is_dict else _literal(node.value)
                elif isinstance(node.value, ast.Constant):  # None, until other code fills it in
                    inner = fields(section, f"{key}.")
                    defaults |= {name: value if value == {} else UNKNOWN for name, value in inner.items()}
                else:
                    defaults |= fields(section, f"{key}.") | _arguments(node, section, key)
        return defaults

    return fields("SkyRLTrainConfig", "") if "SkyRLTrainConfig" in classes else None


def _arguments(field: ast.AST, class_name: str, key: str) -> dict[str, object]:
    """Return the defaults that a field sets through `default_factory=lambda: Section(name=value)`."""
    calls = [node for node in ast.walk(field) if isinstance(node, ast.Call) and ast.unparse(node.func) == class_name]
    given = {f"{key}.{keyword.arg}": _literal(keyword.value) for call in calls for keyword in call.keywords}
    return {name: value for name, value in given.items() if value is not UNKNOWN}


def _literal(node: ast.expr | None) -> object:
    try:
        return ast.literal_eval(node) if node else UNKNOWN
    except ValueError:
        return UNKNOWN


READERS = {"verl": _verl, "skyrl": _skyrl}


def files_of(package: Path, backend: str) -> list[Path]:
    """Return the Python files of a trainer's package that an RL job on "megatron" or "fsdp" may run."""
    files = (file for file in package.rglob("*.py") if file.is_file())
    return [file for file in files if not _NOT_RUN[backend].search(str(file.relative_to(package)))]


@functools.cache
def mentions(package: Path, backend: str, name: str) -> int:
    """Return how often a name stands as a whole word in the files that a backend may run."""
    word = re.compile(rf"{re.escape(name)}\b(?<!\w{re.escape(name)})".encode())  # a leading text is searched fastest
    return sum(len(word.findall(file.read_bytes())) for file in files_of(package, backend))
