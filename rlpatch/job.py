"""One description of a job, for the patches' `decide` and for the launch rules.

Each trainer's package has a subclass that knows its keys. It reads a running job's config and a launch script alike.
A script may leave a value open, and whatever depends on that value then raises `UnknownError`.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rlpatch.batching.constraints import Constraints
from rlpatch.config.lookup import Config, UnknownError
from rlpatch.config.model import Model, read_model
from rlpatch.core import CannotTell, Decision, Incompatible, Options

UNKNOWN_WORKERS = CannotTell("rlpatch does not know this backend's workers")


@dataclass(frozen=True)
class Observed:
    """What a running job can see for itself. None leaves it to the config."""

    dp: int | None = None
    by_tokens: bool | None = None
    packs_rows: bool | None = None  # end to end, without padding
    has_critic: bool | None = None
    uses_engines: bool | None = None
    model: Model | None = None
    transformer: Mapping[str, Any] | None = None  # the loaded Megatron model's settings


@dataclass(frozen=True)
class Overlap:
    """What the user has set. None means nothing."""

    grad_reduce: bool | None = None
    param_gather: bool | None = None
    tensor_parallel: bool | None = None
    late_gradients: str | None = None  # a setting under which a weight's gradient comes after its backward pass


@dataclass
class Job(Config):
    observed: Observed = field(default_factory=Observed)

    entry_point: ClassVar[re.Pattern[str] | None] = None  # of the trainer's own loop
    own_keys: ClassVar[re.Pattern[str]]  # those that no other trainer has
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
    sets_token_budget: ClassVar[str]  # the setting that turns it on
    packing_key: ClassVar[str] = ""
    engine_split_key: ClassVar[str]  # the rollout engine's TP
    eager_key: ClassVar[str]

    def ask(self, decide: Callable[["Job", Options], Decision], options: Options) -> Decision:
        try:
            return decide(self, options)
        except UnknownError as error:
            return CannotTell(f"that depends on {error if error.args else 'a size'}, which is not known")

    def product(self, keys: tuple[str, ...], otherwise: int | None = None) -> int:
        if not keys:
            raise UnknownError
        return math.prod(self.size(key, otherwise) for key in keys)

    # Layout

    @property
    def megatron(self) -> bool:
        return False

    @property
    def has_known_workers(self) -> bool:
        """Whether rlpatch has sites in this backend's workers."""
        return False

    @property
    def split_keys(self) -> tuple[str, ...]:
        """Their product is the GPUs that work on the same samples. On Megatron they are TP, PP and CP."""
        raise NotImplementedError

    @property
    def gpus(self) -> int:
        return self.product(self.gpu_keys)

    @property
    def dp(self) -> int:
        """The groups of ranks that get different samples."""
        ranks, left = (self.observed.dp, 0) if self.observed.dp else divmod(self.gpus, self.product(self.split_keys, 1))
        if left:
            raise UnknownError
        return ranks

    @property
    def replicas(self) -> int:
        """The copies of each weight, among which gradients are reduced. Context parallelism adds to them."""
        return self.dp * self.sequence_split

    @property
    def sequence_split(self) -> int:
        """The GPUs that share one sequence's tokens."""
        return self.size(self.split_keys[-1], 1)

    @property
    def vocabulary_split(self) -> int:
        return self.size(self.split_keys[0], 1) if self.megatron else 1

    @property
    def overlap(self) -> Overlap:
        raise NotImplementedError

    @property
    def shards_weights(self) -> bool:
        """Whether Megatron-FSDP takes the place of Megatron's DDP."""
        return any(self.get(f"{self.ddp_key}.use_{name}_fsdp") for name in ("megatron", "custom"))

    @property
    def why_overlap_cannot_be_set(self) -> Decision | None:
        return None

    @property
    def gathers_before_export(self) -> bool:
        return False

    # Batching

    @property
    def batch(self) -> int:
        return self.product(self.batch_keys)

    @property
    def step(self) -> int:
        return self.product(self.step_keys)

    @property
    def micro(self) -> int:
        return self.size(self.micro_key)

    @property
    def by_tokens(self) -> bool:
        """Whether training's micro-batches are cut by a token budget."""
        return False

    @property
    def has_token_budget(self) -> bool:
        """In any pass."""
        return self.observed.by_tokens or self.by_tokens

    @property
    def packs_rows(self) -> bool:
        """End to end, without padding."""
        return True

    @property
    def has_batch_pipeline(self) -> bool:
        """Whether the workers can rearrange the micro-batches that the trainer has made. See `rlpatch.batching`."""
        return self.megatron

    @property
    def longest(self) -> int:
        raise NotImplementedError

    @property
    def tokens(self) -> int:
        """The most that one GPU has in a micro-batch."""
        return self.size(self.budget_key) if self.by_tokens else self.micro * self.longest // self.sequence_split

    # Loss

    def model_constraints(self, *, training: bool) -> Constraints:
        """Return what the model's settings allow. A running job adds what it measures."""
        raise NotImplementedError

    def loss_forecast(self) -> Constraints:
        """Return what a running job will find out about upstream's own loss. Only `rlpatch check` goes by this."""
        raise NotImplementedError

    def forecast(self, *, training: bool = True) -> Constraints:
        """Return what a pass is expected to allow."""
        expected = self.loss_forecast() if training else Constraints()
        return (self.model_constraints(training=training) | expected).implied()

    @property
    def dispatch_blocker(self) -> Incompatible | None:
        """Why the driver cannot give the DP ranks other samples, even if the user forces it."""
        return None

    @property
    def old_log_probs_blocker(self) -> Decision | None:
        """Which setting needs every sample's old log-probs before the update."""
        raise NotImplementedError

    @property
    def has_unread_reference(self) -> bool:
        """Whether a KL term is switched on with a coefficient of zero."""
        return False

    @property
    def fused_head(self) -> bool:
        """Whether log-probs come straight from the hidden states, so that the logits are never whole."""
        return False

    @property
    def reference_lacks_fused_head(self) -> bool:
        """Whether a reference model makes whole logits even where the policy's head is fused."""
        return False

    @property
    def logits_copies(self) -> float | None:
        """At the stock trainer's peak, in 16-bit logits. Megatron casts them to fp32, so there a copy counts twice."""
        return None

    # Model and checkpoints

    @property
    def model(self) -> Model:
        return self.observed.model or read_model(self.text(self.model_key))

    @property
    def vocabulary(self) -> int | None:
        config = self.model.config
        return config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")

    @property
    def router_doubt(self) -> str:
        """Bridges give each family of MoE models its own router settings."""
        unsure = self.observed.transformer is None and self.model.has_experts and self.megatron
        return "Only the loaded model can tell how its MoE router is balanced." * unsure

    @property
    def has_adapters(self) -> bool:
        """LoRA, or a head for multi-token prediction."""
        raise NotImplementedError

    @property
    def frees_checkpoints(self) -> str | None:
        """If the job saves or loads optimizer state that follows the gradient buckets: the setting that ends that."""
        raise NotImplementedError
