"""Read the launches of Megatron-LM's own training scripts, and of NeMo's. They are checked, but never patched."""

import re

from rlpatch.config.lookup import UnknownError, known
from rlpatch.job import Job
from rlpatch.trainers.megatron.settings import SPLITS


class MegatronLMJob(Job):
    """The command-line flags of a Megatron-LM script, such as `pretrain_gpt.py`."""

    own_keys = re.compile(r"--(\w+-model-parallel-size|(micro|global)-batch-size|use-\w+-fsdp2?|overlap-param-gather)")
    gpu_keys = ("--nproc-per-node", "--nnodes")
    step_keys = ("--global-batch-size",)
    micro_key = "--micro-batch-size"
    model_key = "--tokenizer-model"

    @property
    def megatron(self) -> bool:
        """Return True, since these scripts have no other backend."""
        return True

    @property
    def gpus(self) -> int:
        """Return `--world-size`, or else torchrun's processes on all nodes."""
        if "--world-size" in self.launch.settings:
            return self.size("--world-size")
        return self.size("--nproc-per-node") * self.size("--nnodes", 1)

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Return the flags for TP, PP and CP."""
        # These take GPUs, or divide them, in ways that are not covered.
        if any(map(self.get, ("--encoder-pipeline-model-parallel-size", "--ds-sequence-parallel-size"))):
            raise UnknownError
        return tuple(f"--{name.replace('_', '-')}" for name in SPLITS)

    @property
    def longest(self) -> int:
        """Return `--seq-length`, which every sample has."""
        return self.size("--seq-length")

    @property
    def vocabulary(self) -> int | None:
        """Return the vocabulary size that the flags state, or else the tokenizer's model's."""
        stated = known(lambda: self.size("--padded-vocab-size")) or known(lambda: self.size("--vocab-size"))
        return stated or super().vocabulary


class NemoJob(Job):
    """The arguments of a NeMo script that trains a Hugging Face model, for which Lightning does the batching."""

    gpu_keys = ("devices", "num_nodes")
    step_keys = ("micro_batch_size", "accumulate_grad_batches", "devices", "num_nodes")
    micro_key = "micro_batch_size"
    model_key = "model_name"

    @property
    def gpus(self) -> int:
        """Return Lightning's devices on all nodes."""
        return self.size("devices") * self.size("num_nodes", 1)

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Return the keys for TP and CP, which are known only if the launch names its model."""
        if "model" not in self.launch.settings:
            raise UnknownError
        return ("tensor_parallel_size", "context_parallel_size")

    @property
    def step(self) -> int:
        """Return the samples that all DP ranks accumulate for one optimizer step."""
        return self.micro * self.size("accumulate_grad_batches", 1) * self.dp

    @property
    def longest(self) -> int:
        """Return `seq_length`, the most tokens that a sample may have."""
        return self.size("seq_length")
