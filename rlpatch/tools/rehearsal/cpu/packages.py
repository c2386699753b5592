"""Offer `kernels` under the names of the compiled packages that they replace, ahead of any that are installed.

Any other name in those packages can be imported, but raises an error that names it if it is ever called.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from rlpatch.tools.rehearsal.cpu.kernels import NoSubstituteError

EXTENSION = "transformer_engine_torch"
# The files in `kernels` that make up each package.
PACKAGES = {
    EXTENSION: ("gemm", "norms", "optimizers", "packed", "extension"),
    "fused_weight_gradient_mlp_cuda": ("gemm",),  # Apex's
    "fla": ("recurrent",),
}
VERSIONS = {"fla": "0.4.2"}


class _NeedsGpu(type):
    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise NoSubstituteError(f"{cls.__qualname__} needs a GPU, and the rehearsal has no CPU substitute for it")

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _needs_gpu(f"{cls.__qualname__}.{name}")

    def __int__(cls) -> int:
        return id(cls)  # it may be a member of an enumeration


@functools.cache
def _needs_gpu(name: str) -> type:
    return _NeedsGpu(name, (), {})


def _attribute(module: ModuleType, files: tuple[str, ...], name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    kernels = (vars(importlib.import_module(f"rlpatch.tools.rehearsal.cpu.kernels.{file}")) for file in files)
    found = next((names[name] for names in kernels if name in names), None) or _needs_gpu(f"{module.__name__}.{name}")
    return vars(module).setdefault(name, found)


def fill(module: ModuleType, *files: str) -> ModuleType:
    """Have the module look up its names in these files of `kernels`, on demand, and return it."""
    vars(module)["__getattr__"] = functools.partial(_attribute, module, files)
    return module


class _Installed(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._text = f"Name: {name}\nVersion: {VERSIONS[name]}\n"

    def read_text(self, filename: str) -> str | None:
        """Return a METADATA file with only the name and version."""
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        """Return the path as it is, since the package has no files."""
        return Path(path)


class _SubstituteFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes the `PACKAGES` importable, and makes those in `VERSIONS` look installed."""

    def find_distributions(self, context: Any) -> list[_Installed]:
        """Return the metadata of the package that is asked for, if it is substituted."""
        return [_Installed(context.name)] if context.name in VERSIONS else []

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """Return a spec for any module of a substituted package."""
        is_ours = name.partition(".")[0] in PACKAGES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        """Give the module its kernels, and its version if it has one."""
        package = module.__name__.partition(".")[0]
        fill(module, *PACKAGES[package])
        if package in VERSIONS:
            vars(module)["__version__"] = VERSIONS[package]


def install() -> None:
    """Put the substitutes ahead of any installed package of the same name."""
    sys.meta_path.insert(0, _SubstituteFinder())
