"""Run Transformer Engine's own Python layer on the CPU, over `kernels`. It takes the machine for an H100."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from rlpatch.core.errors import RlpatchError
from rlpatch.core.messages import tell
from rlpatch.tools.rehearsal.cpu import cuda, packages

PACKAGE, REQUIREMENT = "transformer_engine", "transformer-engine==2.16.1"
FOLDER_VARIABLE = "REHEARSAL_PACKAGES"
FLASH_ATTENTION = "2.7.3"  # every release since 2.2 accepts it
H100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132)
ATTENTION = f"{PACKAGE}.pytorch.attention.dot_product_attention"
VARIABLES = {
    "NVTE_PROJECT_BUILDING": "1",  # so it loads no compiled library
    "NVTE_TORCH_COMPILE": "0",
    "NVTE_MASKED_SOFTMAX_FUSION": "0",  # its unfused attention then uses torch's softmax
}


@functools.cache
def _torch(*, accepts_fp32: bool = False) -> ModuleType:
    """Return torch as Transformer Engine sees it. Everything else must go on finding no GPU."""
    torch = sys.modules["torch"]
    facts = {"is_available": True, "get_device_properties": H100, "get_device_capability": (H100.major, H100.minor)}
    device = cuda.like(
        torch.cuda, device=contextlib.nullcontext, **{name: cuda.returning(fact) for name, fact in facts.items()}
    )
    return cuda.like(torch, cuda=device, device=_CpuDevice, **({"float16": torch.float32} if accepts_fp32 else {}))


class _AlwaysCpu(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, sys.modules["torch"].device)

    def __call__(cls, kind: object, *_: object) -> object:
        return sys.modules["torch"].device("meta" if str(kind) == "meta" else "cpu")


class _CpuDevice(metaclass=_AlwaysCpu):
    """`torch.device`, but every real device is the CPU."""


class _AnyFolder:
    """A folder that has whichever file is looked for."""

    def __truediv__(self, _: str) -> "_AnyFolder":
        return self

    def glob(self, pattern: str) -> Iterator[str]:
        """Yield the pattern itself."""
        yield pattern


def _version(distribution: str) -> str:
    if distribution == "flash-attn":
        return FLASH_ATTENTION
    if distribution.startswith("flash"):  # versions 3 and 4, which a GPU machine may have
        raise importlib.metadata.PackageNotFoundError(distribution)
    return importlib.metadata.version(distribution)


def substitute(name: str, names: object) -> ModuleType | None:
    """Return what Transformer Engine gets for an import, or None for the real module. `names` are those it takes."""
    if name == "torch" or (name.startswith("torch.") and not names):
        importlib.import_module(name)
        return _torch()
    if name == "importlib.metadata" and names:
        return cuda.like(importlib.metadata, version=_version)
    if name == "importlib.util" and not names:
        by_name = cuda.like(importlib.util, spec_from_file_location=lambda module, _: importlib.util.find_spec(module))
        return cuda.like(importlib, util=by_name)
    if name.startswith("flash_attn"):
        return packages.fill(ModuleType(name), "flash")
    return None


def _load_no_extension(common: Any) -> None:
    common.load_framework_extension = cuda.returning(None)
    if hasattr(common, "get_te_path"):  # before 2.4 it looks there for the extension, and loads that by its path
        common.get_te_path, common.is_package_installed = _AnyFolder, cuda.returning(False)
    vars(sys.modules[PACKAGE])["TE_DEVICE_TYPE"] = "cpu"
    sys.modules[f"{PACKAGE}.jax"] = None  # type: ignore[assignment]
    torch = importlib.import_module("torch")
    importlib.import_module("torch._dynamo")  # it must see the real `is_cuda`, and CUDA's real streams
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals.get("__name__", "").startswith(PACKAGE))
    move = torch.Tensor.to

    @functools.wraps(move)
    def move_within_cpu(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return move(tensor, *args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs)

    torch.Tensor.to = move_within_cpu


def _allow_fp32(module: Any) -> None:
    """Let fp32 take fp16's place in attention's checks, since exact comparisons need it."""
    module.torch = _torch(accepts_fp32=True)


def _use_plain_fused_attention(module: Any) -> None:
    from rlpatch.tools.rehearsal.cpu.kernels import cudnn

    def by_name(kernel: Callable[..., Any], signature: inspect.Signature, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return kernel(**bound.arguments)

    for kernel in (cudnn.fused_attn_fwd, cudnn.fused_attn_bwd):
        signature = inspect.signature(getattr(module, kernel.__name__))
        setattr(module, kernel.__name__, functools.partial(by_name, kernel, signature))


def _finish_each_exchange(ring: Any) -> None:
    """Wait for the ring's transfers at once. It would wait twice for some, and gloo's second wait never ends."""
    start = ring.flash_attn_p2p_communicate

    def exchange(*args: Any, **kwargs: Any) -> list[object]:
        for transfer in start(*args, **kwargs):
            transfer.wait()
        return []

    ring.flash_attn_p2p_communicate = exchange


def _adapt_attention_of_2_2(module: Any) -> None:
    if not hasattr(module, "__path__"):  # later it became a package
        _allow_fp32(module)
        _finish_each_exchange(module)


def _use_no_workspace(module: Any) -> None:
    """Keep cuBLAS's 32 MiB out of the memory count, where they would hide a small model."""
    if hasattr(module, "get_cublas_workspace_size_bytes"):
        module.get_cublas_workspace_size_bytes = cuda.returning(1)


def provide() -> None:
    """Make sure that a rehearsal will find Transformer Engine. If it is not installed, fetch it into the user's cache.

    It never goes into the environment: without its compiled half, it makes `import peft` raise.
    """
    if importlib.util.find_spec(PACKAGE) or FOLDER_VARIABLE in os.environ:
        return
    folder = Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlpatch", REQUIREMENT.replace("==", "-")
    ).expanduser()
    if not (folder / PACKAGE).exists():
        tell(f"Transformer Engine is not installed, so pip is fetching its Python half into {folder}")
        command = [
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
            "--target",
            str(folder),
            REQUIREMENT,
        ]
        if subprocess.run([sys.executable, "-m", *command], capture_output=True).returncode:
            raise RlpatchError(f"a rehearsal needs Transformer Engine, and this failed: {shlex.join(command)}")
    os.environ[FOLDER_VARIABLE] = str(folder)


def install() -> None:
    """Put Transformer Engine's folder on the path, and set the variables that it reads as it is imported."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        sys.path.append(folder)
    os.environ.update(VARIABLES)
    os.environ.pop("NVTE_RELEASE_BUILD", None)


ADAPTERS: dict[str, Callable[[Any], object]] = {
    f"{PACKAGE}.common": _load_no_extension,
    # It takes all the extension's names with `import *`.
    f"{PACKAGE}.pytorch.cpp_extensions": lambda module: packages.fill(module, *packages.PACKAGES[packages.EXTENSION]),
    f"{PACKAGE}.pytorch.cpp_extensions.fused_attn": _use_plain_fused_attention,
    **dict.fromkeys((f"{PACKAGE}.pytorch.cpp_extensions.gemm", f"{PACKAGE}.pytorch.module.base"), _use_no_workspace),
    **dict.fromkeys((f"{ATTENTION}.utils", f"{ATTENTION}.backends"), _allow_fp32),
    f"{ATTENTION}.context_parallel": _finish_each_exchange,
    f"{PACKAGE}.pytorch.dot_product_attention.utils": _allow_fp32,  # in 2.2
    f"{PACKAGE}.pytorch.attention": _adapt_attention_of_2_2,
}
