"""Hollow modules for GPU-only packages that get imported but never used.

Only the importers named here see them. megatron-core has to go on believing that they are missing,
so that it takes its plain paths.
"""

import builtins
import importlib.util
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from rlpatch.tools.rehearsal.cpu import transformer_engine

KERNELS = {"flash_attn", "flashinfer", "mamba_ssm"}
EXTRAS = {"modelopt", "nvidia_resiliency_ext", "diffusers", "timm", "open_clip", "qwen_vl_utils", "mistral_common"}
# SkyRL's asynchronous saves need this, and it runs on a CPU.
REAL_FOR_SKYRL = set(filter(importlib.util.find_spec, ["nvidia_resiliency_ext"]))
HOLLOW_FOR = {
    "megatron.bridge": KERNELS | EXTRAS | {"torchvision", "triton", "vllm", "megatron.energon", "webdataset", "av"},
    "megatron.core.inference.contexts.attention_context.triton": {"triton"},
    "megatron.core.ssm.mamba_mixer": {"mamba_ssm"},  # `megatron` then puts in what it calls
    "megatron.core.ssm.ops": {"triton"},
    "megatron.core.transformer.moe.ops.paged_stash": {"triton"},
    "megatron.core.transformer.moe.paged_stash": {"triton"},
    "verl.experimental.reward.reward_model": {"openai"},  # 0.6 counts on vLLM to bring it
    "verl.models.llama.megatron": {"flash_attn", "apex"},  # a critic's value head lives there
    f"{transformer_engine.PACKAGE}.": {"triton", "onnx", "onnxscript"},
    "sglang": KERNELS | {"sgl_kernel", "deep_gemm", "soundfile", "torchao", "IPython"},
    "skyrl.": KERNELS | EXTRAS - REAL_FOR_SKYRL | {"torchvision", "vllm_router"},
    "skyrl.backends.skyrl_train.weight_sync.sources": {"vllm"},
    "skyrl.backends.skyrl_train.weight_sync.weight_senders": {"vllm"},
}
_CANDIDATES = tuple(set().union(*HOLLOW_FOR.values()))


def _hollow_attribute(owner: object, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _HollowType(name, (_Hollow,), {})


class _HollowType(type):
    __getattr__ = _hollow_attribute


class _Hollow(metaclass=_HollowType):
    """Can be subclassed, called, subscripted, and asked for any attribute."""

    __getattr__ = _hollow_attribute

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object, **__: object) -> None:
        pass

    def __class_getitem__(cls, _: object) -> type:
        return cls


class HollowModule(ModuleType):
    """A module in which every name exists, and does nothing."""

    __version__ = "0.0.0"
    __getattr__ = _hollow_attribute


def install(engine: str) -> None:
    """Replace `__import__` with one that gives a hollow module to the importers in `HOLLOW_FOR`.

    The rollout engine that the job runs is never hollow. Transformer Engine gets its own torch and FlashAttention.
    """
    true_import = builtins.__import__

    def import_or_hollow(
        name: str,
        globals: Mapping[str, Any] | None = None,  # noqa: A002 (callers pass these by name)
        locals: Mapping[str, Any] | None = None,  # noqa: A002
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        importer = (globals or {}).get("__name__") or ""
        is_for_te = level == 0 and importer.startswith(f"{transformer_engine.PACKAGE}.")
        if is_for_te and (module := transformer_engine.substitute(name, fromlist)):
            return module
        if level == 0 and name.startswith(_CANDIDATES) and not name.startswith(engine):
            package = ".".join(name.split(".")[: 2 if name.startswith("megatron.") else 1])
            if any(importer.startswith(prefix) and package in hollow for prefix, hollow in HOLLOW_FOR.items()):
                return HollowModule(name)
        return true_import(name, globals, locals, fromlist or (), level)

    builtins.__import__ = import_or_hollow
