"""Megatron-LM's own training scripts, and NeMo's, as jobs. They are checked, and not patched."""

import re

from rlpatch.config.lookup import UnknownError, known
from rlpatch.job import Job
from rlpatch.trainers.megatron.settings import SPLITS


class MegatronLMJob(Job):
    own_keys = re.compile(r"--(\w+-model-parallel-size|(micro|global)-batch-size|use-\w+-fsdp2?|overlap-param-gather)")
    gpu_keys = ("--nproc-per-node", "--nnodes")
    step_keys = ("--global-batch-size",)
    micro_key = "--micro-batch-size"
    model_key = "--tokenizer-model"

    @property
    def megatron(self) -> bool:
        return True

    @property
    def gpus(self) -> int:
        if "--world-size" in self.launch.settings:
            return self.size("--world-size")
        return self.size("--nproc-per-node") * self.size("--nnodes", 1)

    @property
    def split_keys(self) -> tuple[str, ...]:
        # These take GPUs, or divide them, in ways that are not covered.
        if any(map(self.get, ("--encoder-pipeline-model-parallel-size", "--ds-sequence-parallel-size"))):
            raise UnknownError
        return tuple(f"--{name.replace('_', '-')}" for name in SPLITS)

    @property
    def longest(self) -> int:
        return self.size("--seq-length")

    @property
    def vocabulary(self) -> int | None:
        stated = known(lambda: self.size("--padded-vocab-size")) or known(lambda: self.size("--vocab-size"))
        return stated or super().vocabulary


class NemoJob(Job):
    """With a Hugging Face model, Lightning does the batching."""

    gpu_keys = ("devices", "num_nodes")
    step_keys = ("micro_batch_size", "accumulate_grad_batches", "devices", "num_nodes")
    micro_key = "micro_batch_size"
    model_key = "model_name"

    @property
    def gpus(self) -> int:
        return self.size("devices") * self.size("num_nodes", 1)

    @property
    def split_keys(self) -> tuple[str, ...]:
        if "model" not in self.launch.settings:
            raise UnknownError
        return ("tensor_parallel_size", "context_parallel_size")

    @property
    def step(self) -> int:
        return self.micro * self.size("accumulate_grad_batches", 1) * self.dp

    @property
    def longest(self) -> int:
        return self.size("seq_length")
