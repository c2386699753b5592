"""Run SGLang on its own plain-torch backends, with a sleep that loses the cache."""

import functools
from collections.abc import Callable
from typing import Any

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.cpu.cuda import returning

VARIABLES = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
SETTINGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "enable_memory_saver": False,
    "disable_overlap_schedule": True,
    "max_total_tokens": 8192,
}
LATER_IMPORTS = (
    *("sglang.srt.managers.scheduler", "sglang.srt.entrypoints.http_server", "sglang.srt.models.registry"),
    *(f"verl.workers.rollout.sglang_rollout.{name}" for name in ("async_sglang_server", "sglang_rollout")),
)


def _lose_cache_in_sleep(module: Any) -> None:
    """Empty the cache, as a GPU would. The weights stay, since verl has SGLang keep a copy of them on the host."""
    release = module.Scheduler.release_memory_occupation

    @functools.wraps(release)
    def release_and_lose(scheduler: Any, request: Any) -> Any:
        journal.write("sleep", level=1)
        cache = scheduler.tp_worker.model_runner.token_to_kv_pool
        for layer in (*getattr(cache, "k_buffer", ()), *getattr(cache, "v_buffer", ())):
            layer.zero_()
        return release(scheduler, request)

    module.Scheduler.release_memory_occupation = release_and_lose


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "sglang.srt.managers.scheduler": _lose_cache_in_sleep,
    # It would write a GPU's name into each tensor's handle. Those of a CPU go through shared memory as they are.
    "sglang.srt.utils.patch_torch": lambda module: vars(module).update(monkey_patch_torch_reductions=returning(None)),
    # It would want a NUMA node for each rank.
    "sglang.srt.model_executor.model_runner": lambda module: setattr(
        module.ModelRunner, "init_threads_binding", returning(None)
    ),
    # Its kernels for Intel's matrix units are compiled.
    "sglang.srt.utils.common": lambda module: vars(module).update(cpu_has_amx_support=returning(False)),
}
