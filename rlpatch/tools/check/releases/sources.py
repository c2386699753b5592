"""Keys and defaults from a trainer's own files, which are read and never imported."""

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


def has_config(trainer: str, package: Path) -> bool:
    return os.path.isfile(package / _CONFIGS[trainer])


def version_in(package: Path) -> Version | None:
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
    read = functools.partial(_verl_file, package)
    if engine != "dp" and read(f"model_engine/{engine}") is None:
        composed = Composition(read).add(f"ppo_{engine}_trainer")
    else:
        composed = Composition(read, {"model_engine": engine}).add("ppo_trainer")
    return None if composed.missing else {key: each.value for key, each in composed.settings.items()}


def _skyrl(package: Path, _engine: str) -> dict[str, object] | None:
    tree = ast.parse((package / _CONFIGS["skyrl"]).read_bytes())
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}

    def fields(name: str, prefix: str) -> dict[str, object]:
        found: dict[str, object] = {}
        for base in (each.id for each in classes[name].bases if isinstance(each, ast.Name) and each.id in classes):
            found |= fields(base, prefix)
        for node in classes[name].body:
            if isinstance(node, ast.AnnAssign):
                key = prefix + ast.unparse(node.target)
                types = [each.id for each in ast.walk(node.annotation) if isinstance(each, ast.Name)]
                inner = next((each for each in types if each in classes), None)
                is_dict = any(each in ("dict", "Dict", "Any") or each.endswith("Config") for each in types)
                if inner is None:
                    found[key] = {} if is_dict else _literal(node.value)
                elif isinstance(node.value, ast.Constant):  # None, until other code fills it in
                    found |= {name: each if each == {} else UNKNOWN for name, each in fields(inner, f"{key}.").items()}
                else:
                    found |= fields(inner, f"{key}.") | _arguments(node, inner, key)
        return found

    return fields("SkyRLTrainConfig", "") if "SkyRLTrainConfig" in classes else None


def _arguments(field: ast.AST, class_name: str, key: str) -> dict[str, object]:
    """Of `default_factory=lambda: Section(name=value)`."""
    calls = [each for each in ast.walk(field) if isinstance(each, ast.Call) and ast.unparse(each.func) == class_name]
    given = {f"{key}.{each.arg}": _literal(each.value) for call in calls for each in call.keywords}
    return {name: value for name, value in given.items() if value is not UNKNOWN}


def _literal(node: ast.expr | None) -> object:
    try:
        return ast.literal_eval(node) if node else UNKNOWN
    except ValueError:
        return UNKNOWN


READERS = {"verl": _verl, "skyrl": _skyrl}
