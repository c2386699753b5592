"""Offer `kernels` under the names of the GPU packages that they stand for, ahead of any that are installed.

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
SUBMODULES = ("pytorch", "common", "distributed", "fp8", "module", "base", "optimizers", "ops")
# Megatron has plain torch for these, which it uses if they cannot be imported.
MISSING = ("multi_tensor_applier", "_SplitAlongDim", "general_gemm", "get_cpu_offload_context", "get_dummy_wgrad")
MISSING_MODULES = ("dot_product_attention",)  # SkyRL mends its choice of backend, if it is there


class NoStandInError(NotImplementedError):
    pass


class _NeedsGpu(type):
    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise NoStandInError(f"{cls.__qualname__} needs a GPU, and the rehearsal has no stand-in for it")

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
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(path)


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_distributions(self, context: Any) -> list[_Installed]:
        name = (context.name or "").replace("-", "_")
        return [_Installed(name)] if name in VERSIONS else []

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        parts = name.split(".")
        is_ours = parts[0] in VERSIONS and parts[-1] not in (*MISSING, *MISSING_MODULES)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        version = VERSIONS[module.__name__.partition(".")[0]]
        vars(module).update(__getattr__=functools.partial(_attribute, module.__name__), __version__=version)


def install() -> None:
    sys.meta_path.insert(0, _StandIns())
