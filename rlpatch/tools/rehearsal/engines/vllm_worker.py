"""vLLM's CPU worker, with a sleep that loses what a GPU's loses."""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
from vllm.v1.worker.cpu_worker import CPUWorker

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.cpu.cuda import Stream, returning
from rlpatch.tools.rehearsal.cpu.kernels import paged

vars(_custom_ops).update({name: kernel for name, kernel in vars(paged).items() if name.startswith("cpu_att")})
torch.ops._C.compute_slot_mapping_kernel_impl = paged.compute_slot_mapping_kernel_impl
torch.ops._C.init_cpu_memory_env = returning(None)
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native


class Worker(CPUWorker):
    """A worker that notes its sleeps in the journal, and refuses to generate during one."""

    _asleep: frozenset[str] = frozenset()

    def init_device(self) -> None:
        """Start, and give the asynchronous scheduler the stream on which it copies tokens."""
        super().init_device()
        self.model_runner.async_output_copy_stream = Stream()

    def determine_available_memory(self) -> int:
        """Return the cache's size, without a profiling run."""
        return int(self.cache_config.kv_cache_memory_bytes)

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
