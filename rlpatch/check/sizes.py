"""Each trainer's sizes, in the same terms. Any of them may raise UnknownError."""

import math
from dataclasses import dataclass
from typing import ClassVar

from rlpatch.check.job import Job, UnknownError

ACTOR, ROLLOUT, REF, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "ref", "model"))
MEGATRON_SPLITS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


@dataclass(frozen=True)
class Sizes:
    job: Job

    gpu_keys: ClassVar[tuple[str, ...]]
    batch_keys: ClassVar[tuple[str, ...]] = ()  # their product is the samples generated in one step
    step_keys: ClassVar[tuple[str, ...]]  # their product is the samples in one optimizer step
    micro_key: ClassVar[str]
    budget_key: ClassVar[str] = ""
    model_key: ClassVar[str]

    def product(self, keys: tuple[str, ...], otherwise: int | None = None) -> int:
        if not keys:
            raise UnknownError
        return math.prod(self.job.size(key, otherwise) for key in keys)

    @property
    def megatron(self) -> bool:
        return False

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Their product is the GPUs that work on the same samples."""
        raise NotImplementedError

    @property
    def gpus(self) -> int:
        return self.product(self.gpu_keys)

    @property
    def dp(self) -> int:
        ranks, left = divmod(self.gpus, self.product(self.split_keys, 1))
        if left:
            raise UnknownError
        return ranks

    @property
    def batch(self) -> int:
        return self.product(self.batch_keys)

    @property
    def step(self) -> int:
        return self.product(self.step_keys)

    @property
    def by_tokens(self) -> bool:
        """Whether micro-batches are cut by a token budget."""
        return False

    @property
    def micro(self) -> int:
        return self.job.size(self.micro_key)

    @property
    def longest(self) -> int:
        raise NotImplementedError

    @property
    def sequence_split(self) -> int:
        """The GPUs that share one sequence's tokens."""
        return self.job.size(self.split_keys[-1], 1)

    @property
    def vocabulary_split(self) -> int:
        return self.job.size(self.split_keys[0], 1) if self.megatron else 1

    @property
    def tokens(self) -> int:
        """The most that one GPU has in a micro-batch."""
        return self.job.size(self.budget_key) if self.by_tokens else self.micro * self.longest // self.sequence_split


class Verl(Sizes):
    gpu_keys = ("trainer.n_gpus_per_node", "trainer.nnodes")
    batch_keys = ("data.train_batch_size", f"{ROLLOUT}.n")
    step_keys = (f"{ACTOR}.ppo_mini_batch_size", f"{ROLLOUT}.n")
    micro_key = f"{ACTOR}.ppo_micro_batch_size_per_gpu"
    budget_key = f"{ACTOR}.ppo_max_token_len_per_gpu"
    model_key = f"{MODEL}.path"

    @property
    def megatron(self) -> bool:
        if self.job.engine_unknown:
            raise UnknownError
        return bool(self.job.get(f"{ACTOR}.strategy") == "megatron")

    @property
    def fsdp(self) -> bool:
        return not self.megatron and self.job.get(f"{ACTOR}.strategy") in ("fsdp", "fsdp2")

    @property
    def engines(self) -> bool:
        """Whether it runs the engine workers, which replaced the legacy ones in 0.8."""
        key = "trainer.use_legacy_worker_impl"
        return self.job.get(key) == "disable" if key in self.job.defaults else self.job.is_release(">=0.7")

    @property
    def pads_batches(self) -> bool:
        return (self.job.stock and bool(self.job.get("trainer.use_v1"))) or self.job.launch.entry.endswith("_sync")

    @property
    def split_keys(self) -> tuple[str, ...]:
        if self.megatron:
            return tuple(f"{ACTOR}.megatron.{name}" for name in MEGATRON_SPLITS)
        if not self.fsdp:
            raise UnknownError
        outer, inner = (f"{ACTOR}{section}.ulysses_sequence_parallel_size" for section in ("", ".fsdp_config"))
        return (inner if self.engines and self.job.size(outer, 1) == 1 and self.job.chosen(inner) else outer,)

    @property
    def by_tokens(self) -> bool:
        return bool(self.job.get(f"{ACTOR}.use_dynamic_bsz"))

    @property
    def longest(self) -> int:
        return self.job.size("data.max_prompt_length") + self.job.size("data.max_response_length")


class Skyrl(Sizes):
    gpu_keys = ("trainer.placement.policy_num_gpus_per_node", "trainer.placement.policy_num_nodes")
    batch_keys = ("trainer.train_batch_size", "generator.n_samples_per_prompt")
    step_keys = ("trainer.policy_mini_batch_size", "generator.n_samples_per_prompt")
    micro_key = "trainer.micro_train_batch_size_per_gpu"
    budget_key = "trainer.max_tokens_per_microbatch"
    model_key = "trainer.policy.model.path"

    @property
    def megatron(self) -> bool:
        return bool(self.job.get("trainer.strategy") == "megatron")

    @property
    def split_keys(self) -> tuple[str, ...]:
        names = (f"megatron_config.{name}" for name in MEGATRON_SPLITS) if self.megatron else ["sequence_parallel_size"]
        return tuple(f"trainer.policy.{name}" for name in names)

    @property
    def by_tokens(self) -> bool:
        budget = self.job.get(self.budget_key)
        return isinstance(budget, int) and budget > 0

    @property
    def longest(self) -> int:
        prompt = self.job.size("generator.max_input_length", self.job.size("trainer.max_prompt_length"))
        return prompt + self.job.size("generator.sampling_params.max_generate_length")

    @property
    def tokens(self) -> int:
        return super().tokens // self.sequence_split if self.by_tokens else super().tokens


class MegatronLM(Sizes):
    gpu_keys = ("--nproc-per-node", "--nnodes")
    step_keys = ("--global-batch-size",)
    micro_key = "--micro-batch-size"
    model_key = "--tokenizer-model"

    @property
    def megatron(self) -> bool:
        return True

    @property
    def gpus(self) -> int:
        if "--world-size" in self.job.launch.settings:
            return self.job.size("--world-size")
        return self.job.size("--nproc-per-node") * self.job.size("--nnodes", 1)

    @property
    def split_keys(self) -> tuple[str, ...]:
        # These take GPUs, or divide them, in ways that are not covered.
        if any(
            self.job.get(flag) for flag in ("--encoder-pipeline-model-parallel-size", "--ds-sequence-parallel-size")
        ):
            raise UnknownError
        return tuple(f"--{name.replace('_', '-')}" for name in MEGATRON_SPLITS)

    @property
    def longest(self) -> int:
        return self.job.size("--seq-length")


class Nemo(Sizes):
    """With a Hugging Face model, Lightning does the batching."""

    gpu_keys = ("devices", "num_nodes")
    step_keys = ("micro_batch_size", "accumulate_grad_batches", "devices", "num_nodes")
    micro_key = "micro_batch_size"
    model_key = "model_name"

    @property
    def gpus(self) -> int:
        return self.job.size("devices") * self.job.size("num_nodes", 1)

    @property
    def split_keys(self) -> tuple[str, ...]:
        if "model" not in self.job.launch.settings:
            raise UnknownError
        return ("tensor_parallel_size", "context_parallel_size")

    @property
    def step(self) -> int:
        return self.micro * self.job.size("accumulate_grad_batches", 1) * self.dp

    @property
    def longest(self) -> int:
        return self.job.size("seq_length")


def sizes_of(job: Job) -> Sizes:
    kinds: dict[str | None, type[Sizes]] = {"verl": Verl, "skyrl": Skyrl, "megatron": MegatronLM, "nemo": Nemo}
    return kinds[job.launch.trainer](job)
