"""vLLM's CPU worker, with a sleep that loses what a GPU's loses."""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
from vllm.v1.worker.cpu_worker import CPUWorker

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.cpu.cuda import Stream, returning
from rlpatch.tools.rehearsal.cpu.kernels import paged
from rlpatch.tools.rehearsal.cpu.kernels.scalar_triton import Kernel
from rlpatch.tools.rehearsal.shrink.sizes import ENGINE_REQUESTS

vars(_custom_ops).update({name: kernel for name, kernel in vars(paged).items() if name.startswith("cpu_att")})
torch.ops._C.compute_slot_mapping_kernel_impl = paged.compute_slot_mapping_kernel_impl
torch.ops._C.init_cpu_memory_env = returning(None)
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native

CACHED_SAMPLES = 2 * ENGINE_REQUESTS  # of the greatest length, if the engine had the whole device
MOST_CACHE_BYTES = 512 << 20
# vLLM replaces these with compiled ones as a CPU worker starts, and those of 0.24 round the temperature down.
REJECTION_KERNELS = {
    name: Kernel(kernel)
    for name, kernel in vars(rejection_sampler).items()
    if name.endswith("_kernel") and getattr(kernel, "__module__", None) == rejection_sampler.__name__
}
LAUNCHERS = [  # from 0.33, these hold the kernels
    (launcher, name)
    for launcher in vars(rejection_sampler).values()
    if (name := getattr(vars(launcher).get("kernel") if hasattr(launcher, "launch") else None, "__name__", None))
]


class Worker(CPUWorker):
    """A worker that notes its sleeps in the journal, and refuses to generate during one."""

    _asleep: frozenset[str] = frozenset()

    def init_device(self) -> None:
        """Start, and give the asynchronous scheduler the stream on which it copies tokens."""
        super().init_device()
        self.model_runner.async_output_copy_stream = Stream()
        vars(rejection_sampler).update(REJECTION_KERNELS)
        for launcher, name in LAUNCHERS:
            launcher.kernel = REJECTION_KERNELS[name]

    def determine_available_memory(self) -> int:
        """Return a cache that follows `gpu_memory_utilization`, as a GPU's does, without a profiling run."""
        sample = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in self.get_kv_cache_spec().values())
        samples = min(round(self.cache_config.gpu_memory_utilization * CACHED_SAMPLES), MOST_CACHE_BYTES // sample)
        return int(sample * (max(samples, 1) + 1))  # vLLM keeps one block for itself

    @torch.inference_mode()
    def sleep(self, level: int = 1) -> None:
        """Lose the cache, and at level 2 the weights. Whatever is not sent again then gives wrong probabilities."""
        journal.write("sleep", level=level)
        self._asleep = frozenset(("weights", "kv_cache"))
        for cache in self.model_runner.kv_caches:
            cache.zero_()
        if level == 2:
            for weight in self.model_runner.model.parameters():
                weight.fill_(torch.nan)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Make room again for these parts, or for all."""
        self._asleep -= frozenset(tags or self._asleep)

    def execute_model(self, step: Any) -> object:
        """Run one step of the scheduler. While asleep, a GPU would meet an illegal address."""
        if self._asleep and step.total_num_scheduled_tokens:
            raise RuntimeError(f"vLLM was asked to generate before it had woken its {' and '.join(self._asleep)}")
        return super().execute_model(step)
