"""Describe a job's settings in one way for every trainer, for the patches' `decide` and for the launch rules.

Each trainer's package has a subclass that knows its keys. It reads a running job's config and a launch script alike. A
script may leave a value open, and whatever depends on that value then raises `UnknownError`.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rlpatch.batching.objections import Objections
from rlpatch.config.engine import Engine
from rlpatch.config.lookup import Config, UnknownError
from rlpatch.config.model import Model, read_model
from rlpatch.core import CannotTell, Decision, Incompatible, Options

UNKNOWN_WORKERS = CannotTell("rlpatch does not know this backend's workers")


@dataclass(frozen=True)
class Observed:
    """Facts that a running job has seen for itself. Where a field is None, the config decides."""

    dp: int | None = None
    by_tokens: bool | None = None
    packs_rows: bool | None = None  # end to end, without padding
    has_critic: bool | None = None
    uses_engines: bool | None = None
    model: Model | None = None
    transformer: Mapping[str, Any] | None = None  # the loaded Megatron model's settings


@dataclass(frozen=True)
class Overlap:
    """The user's settings for overlapping communication. None means that the user has not set that one."""

    grad_reduce: bool | None = None
    param_gather: bool | None = None
    tensor_parallel: bool | None = None
    late_gradients: str | None = None  # a setting under which a weight's gradient comes after its backward pass


@dataclass
class Job(Config):
    """A trainer's config, with properties that answer the same questions for verl, SkyRL and Megatron-LM."""

    observed: Observed = field(default_factory=Observed)

    entry_point: ClassVar[re.Pattern[str] | None] = None  # of the trainer's own loop
    own_keys: ClassVar[re.Pattern[str]]  # matches the keys that no other trainer has
    key_prefix: ClassVar[str] = ""  # left out where keys are shown side by side
    gpu_keys: ClassVar[tuple[str, ...]]
    batch_keys: ClassVar[tuple[str, ...]] = ()  # their product is the samples generated in one step
    step_keys: ClassVar[tuple[str, ...]]  # their product is the samples in one optimizer step
    micro_key: ClassVar[str]
    budget_key: ClassVar[str] = ""
    model_key: ClassVar[str]
    estimator_key: ClassVar[str]
    ddp_key: ClassVar[str]  # the two sections that are handed to Megatron
    transformer_key: ClassVar[str]
    sets_token_budget: ClassVar[str]  # the override that turns the token budget on
    packing_key: ClassVar[str] = ""
    engine_split_key: ClassVar[str]  # the rollout engine's TP
    eager_key: ClassVar[str]
    mismatch_metric: ClassVar[str] = ""  # the mean gap between the engine's and the trainer's probabilities

    def ask(self, decide: Callable[["Job", Options], Decision], options: Options) -> Decision:
        """Return a patch's decision for this job, or `CannotTell` if it depends on a value that is not known."""
        try:
            return decide(self, options)
        except UnknownError as error:
            return CannotTell(f"that depends on {error if error.args else 'a size'}, which is not known")

    def product(self, keys: tuple[str, ...], otherwise: int | None = None) -> int:
        """Return the product of these settings. `otherwise` is used for one that is null or absent."""
        if not keys:
            raise UnknownError
        return math.prod(self.size(key, otherwise) for key in keys)

    # Layout

    @property
    def megatron(self) -> bool:
        """Return whether the policy is trained on Megatron."""
        return False

    @property
    def has_known_workers(self) -> bool:
        """Return whether rlpatch can patch this backend's workers."""
        return False

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Return the keys whose product is the GPUs that work on the same samples: TP, PP and CP on Megatron."""
        raise NotImplementedError

    @property
    def gpus(self) -> int:
        """Return the number of GPUs that train the policy."""
        return self.product(self.gpu_keys)

    @property
    def dp(self) -> int:
        """Return the data-parallel size: the number of groups of ranks that get different samples."""
        if self.observed.dp:
            return self.observed.dp
        ranks, remainder = divmod(self.gpus, self.product(self.split_keys, 1))
        if remainder:
            raise UnknownError
        return ranks

    @property
    def replicas(self) -> int:
        """Return the number of copies of each weight, among which gradients are reduced: DP times CP."""
        return self.dp * self.sequence_split

    @property
    def sequence_split(self) -> int:
        """Return the number of GPUs that share one sequence's tokens: CP on Megatron, and Ulysses on FSDP."""
        return self.size(self.split_keys[-1], 1)

    @property
    def vocabulary_split(self) -> int:
        """Return the number of GPUs that share one token's logits: TP on Megatron, and otherwise 1."""
        return self.size(self.split_keys[0], 1) if self.megatron else 1

    @property
    def overlap(self) -> Overlap:
        """Return what the user has set for overlapping communication with computation."""
        raise NotImplementedError

    @property
    def shards_weights(self) -> bool:
        """Return whether Megatron-FSDP takes the place of Megatron's DDP."""
        return any(self.get(f"{self.ddp_key}.use_{name}_fsdp") for name in ("megatron", "custom"))

    @property
    def why_overlap_cannot_be_set(self) -> Decision | None:
        """Return why the trainer would ignore or refuse the settings for overlap, or None."""
        return None

    @property
    def gathers_before_export(self) -> bool:
        """Return whether the trainer itself gathers the updated weights before it exports or saves them."""
        return False

    # Batching

    @property
    def batch(self) -> int:
        """Return the number of samples that are generated in one training step."""
        return self.product(self.batch_keys)

    @property
    def step(self) -> int:
        """Return the number of samples in one optimizer step, over all DP ranks."""
        return self.product(self.step_keys)

    @property
    def micro(self) -> int:
        """Return the number of samples in a training micro-batch, where there is no token budget."""
        return self.size(self.micro_key)

    @property
    def by_tokens(self) -> bool:
        """Return whether training's micro-batches are cut by a token budget."""
        return False

    @property
    def has_token_budget(self) -> bool:
        """Return whether any pass, in training or for log-probs, has a token budget."""
        return self.observed.by_tokens or self.by_tokens

    @property
    def balances_batch(self) -> bool:
        """Return whether the trainer itself gives its DP ranks equal work."""
        return False

    @property
    def scatters_groups(self) -> bool:
        """Return whether a prompt's samples may land in different mini-batches."""
        return False

    @property
    def packs_rows(self) -> bool:
        """Return whether a micro-batch's samples are packed end to end, without padding."""
        return True

    @property
    def has_batch_pipeline(self) -> bool:
        """Return whether the workers can rearrange the trainer's micro-batches. See `rlpatch.batching`."""
        return self.megatron

    @property
    def recompute_granularity(self) -> str | None:
        """Return the `recompute_granularity` that Megatron gets."""
        granularity: str | None = self.get(f"{self.transformer_key}.recompute_granularity")
        return granularity

    @property
    def longest(self) -> int:
        """Return the most tokens that a sample may have, in its prompt and response together."""
        raise NotImplementedError

    @property
    def tokens(self) -> int:
        """Return the most tokens that one GPU has in a training micro-batch."""
        return self.size(self.budget_key) if self.by_tokens else self.micro * self.longest // self.sequence_split

    # Loss

    @property
    def transformer(self) -> Mapping[str, Any]:
        """Return the loaded model's TransformerConfig fields, or else those that the config will lead to."""
        raise NotImplementedError

    def model_objections(self, *, training: bool) -> Objections:
        """Return what the model's settings allow. A running job adds what it measures."""
        raise NotImplementedError

    def loss_forecast(self) -> Objections:
        """Return what a running job will find out about upstream's own loss. Only `rlpatch check` goes by this."""
        raise NotImplementedError

    def forecast(self, *, training: bool = True) -> Objections:
        """Return the shortcuts that a pass is expected to allow, by the config alone."""
        expected = self.loss_forecast() if training else Objections()
        return (self.model_objections(training=training) | expected).implied()

    @property
    def dispatch_blocker(self) -> Incompatible | None:
        """Return why the driver cannot give the DP ranks other samples, even if the user forces it, or None."""
        return None

    @property
    def old_log_probs_blocker(self) -> Decision | None:
        """Return why the old log-prob pass cannot be shortened, or None if the settings allow that."""
        raise NotImplementedError

    @property
    def uses_reference(self) -> bool:
        """Return whether a KL loss or a KL reward needs the reference model."""
        return False

    @property
    def has_kl_reward(self) -> bool:
        """Return whether a KL penalty is taken from the rewards, so that equal scores get unequal advantages."""
        return False

    @property
    def has_unread_reference(self) -> bool:
        """Return whether a KL term is on with a coefficient of zero, so that the reference pass has no effect."""
        return False

    @property
    def fused_head(self) -> bool:
        """Return whether log-probs come straight from the hidden states, so that the logits are never whole."""
        return False

    @property
    def reference_lacks_fused_head(self) -> bool:
        """Return whether a reference model makes whole logits even where the policy's head is fused."""
        return False

    @property
    def logits_copies(self) -> float | None:
        """Return how many 16-bit copies of the logits the stock trainer holds at its peak, or None if unknown.

        Megatron casts the logits to fp32, so there each copy counts twice.
        """
        return None

    # Generation

    @property
    def engine(self) -> Engine | None:
        """Return the vLLM or SGLang that the job starts, if any."""
        return None

    @property
    def rollout_replicas(self) -> int:
        """Return the number of copies of the model that generate."""
        raise UnknownError

    @property
    def generates_in_turn(self) -> bool:
        """Return whether each step generates a batch, and only then trains on it."""
        return True

    @property
    def filters_groups(self) -> bool:
        """Return whether groups with equal rewards are replaced before they reach training."""
        return False

    @property
    def has_own_drafts(self) -> bool:
        """Return whether the trainer sets up speculative decoding, as it does for MTP."""
        return False

    @property
    def drafts_blocker(self) -> str | None:
        """Return which of the job's settings would fail or change its samples under speculative decoding, or None."""
        return None

    @property
    def settings_for_trials(self) -> dict[str, object]:
        """Return the settings with which every run gets the same prompts, and logs `mismatch_metric`."""
        return {}

    # Model and checkpoints

    @property
    def model(self) -> Model:
        """Return the policy's name and its Hugging Face config."""
        return self.observed.model or read_model(self.text(self.model_key))

    @property
    def vocabulary(self) -> int | None:
        """Return the size of the vocabulary, or None if the model's config cannot be read."""
        config = self.model.config
        return config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")

    @property
    def router_doubt(self) -> str:
        """Return a caveat for a forecast about an MoE model that is not loaded yet, or else an empty string.

        The bridges give each family of MoE models its own router settings, which the config does not show.
        """
        if self.observed.transformer is None and self.model.has_experts and self.megatron:
            return "Only the loaded model can tell how its MoE router is balanced."
        return ""

    @property
    def has_adapters(self) -> bool:
        """Return whether the model has LoRA adapters or a head for multi-token prediction."""
        raise NotImplementedError

    @property
    def frees_checkpoints(self) -> str | None:
        """Return the override that makes saved optimizer state independent of the gradient buckets.

        Return None if it is so already, or if the job neither saves nor loads a checkpoint.
        """
        raise NotImplementedError
