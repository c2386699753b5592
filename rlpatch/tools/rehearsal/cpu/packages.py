"""Offer `kernels` under the names of the GPU packages that they replace, ahead of any that are installed.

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

VERSIONS = {"transformer_engine": "2.10.0", "transformer_engine_torch": "2.10.0", "fla": "0.4.2"}
# The file in `kernels` that has each name.
KERNELS = {
    **dict.fromkeys(("Linear", "LayerNormLinear", "GroupedLinear", "RMSNorm", "LayerNorm"), "linear"),
    **dict.fromkeys(("TransformerEngineBaseModule", "_dummy_wgrads"), "linear"),
    **dict.fromkeys(("FP8GlobalStateManager", "fp8_autocast", "activation_recompute_forward"), "fp8"),
    **dict.fromkeys(("causal_conv1d", "l2norm", "chunk_gated_delta_rule"), "recurrent"),
    **dict.fromkeys(("DotProductAttention", "thd_get_partitioned_indices"), "attention"),
    "FusedAdam": "optimizers",
}
SUBMODULES = ("pytorch", "common", "distributed", "fp8", "module", "base", "optimizers", "fused_adam", "ops")
# Megatron has plain torch for these, which it uses if they cannot be imported.
MISSING = ("multi_tensor_applier", "_SplitAlongDim", "general_gemm", "get_cpu_offload_context", "get_dummy_wgrad")
MISSING_MODULES = ("dot_product_attention",)  # SkyRL patches its choice of backend, if it is there


class NoSubstituteError(NotImplementedError):
    """The job called a GPU kernel that has no CPU implementation here."""


class _NeedsGpu(type):
    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise NoSubstituteError(f"{cls.__qualname__} needs a GPU, and the rehearsal has no CPU substitute for it")

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _needs_gpu(f"{cls.__qualname__}.{name}")


@functools.cache
def _needs_gpu(name: str) -> type:
    return _NeedsGpu(name, (), {})


def _attribute(module: str, name: str) -> object:
    if name in KERNELS:
        return getattr(importlib.import_module(f"rlpatch.tools.rehearsal.cpu.kernels.{KERNELS[name]}"), name)
    if name in SUBMODULES:
        return importlib.import_module(f"{module}.{name}")
    if name in MISSING or name.startswith("__"):
        raise AttributeError(name)
    return _needs_gpu(f"{module}.{name}")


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
    """Makes the packages in `VERSIONS` importable, and makes them look installed."""

    def find_distributions(self, context: Any) -> list[_Installed]:
        """Return the metadata of the package that is asked for, if it is substituted."""
        name = (context.name or "").replace("-", "_")
        return [_Installed(name)] if name in VERSIONS else []

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """Return a spec for any module of a substituted package, except those that must seem missing."""
        parts = name.split(".")
        is_ours = parts[0] in VERSIONS and parts[-1] not in (*MISSING, *MISSING_MODULES)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        """Give the module a version, and have it look up its names on demand."""
        version = VERSIONS[module.__name__.partition(".")[0]]
        vars(module).update(__getattr__=functools.partial(_attribute, module.__name__), __version__=version)


def install() -> None:
    """Put the substitutes ahead of any installed package of the same name."""
    sys.meta_path.insert(0, _SubstituteFinder())
