"""vLLM's CPU platform, without its compiled library."""

import importlib
import sys
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform

from rlpatch.tools.rehearsal.cpu.cuda import returning

if TYPE_CHECKING:
    from vllm.config import VllmConfig

WORKER = "rlpatch.tools.rehearsal.engines.vllm_worker.Worker"


class Platform(CpuPlatform):
    """The CPU, as far as possible with the settings that a GPU would get."""

    import_kernels = classmethod(returning(None))
    is_sleep_mode_available = returning(True)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Hide llvmlite from this step of vLLM 0.33, which looks into every module and trips over its library."""
        importlib.import_module(WORKER.rpartition(".")[0])  # it keeps some of the kernels that are replaced here
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("llvmlite")}
        try:
            super().register_triton_kernel_overrides()
        finally:
            sys.modules.update(hidden)

    @classmethod
    def check_and_update_config(cls, config: "VllmConfig") -> None:
        """Choose plain torch for every layer. The executor and the asynchronous scheduler stay as they are."""
        from vllm.config import CompilationMode, CUDAGraphMode  # that module imports this one

        config.parallel_config.worker_cls = WORKER
        config.cache_config.kv_cache_memory_bytes = (
            1  # or the worker checks the host's memory. It sizes the cache itself
        )
        if config.model_config is not None:
            config.model_config.disable_cascade_attn = True
        compilation = config.compilation_config
        compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
        compilation.cudagraph_mode, compilation.cudagraph_capture_sizes = CUDAGraphMode.NONE, []
