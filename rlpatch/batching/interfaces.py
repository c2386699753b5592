"""Declare what the batch pipeline needs from a trainer and from Megatron. `rlpatch.trainers` implements it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rlpatch.batching.objections import Objections
from rlpatch.batching.prefix_tree import SharedTokens, TokenMemory
from rlpatch.core import Incompatible
from rlpatch.planning.memory import Kept, Load

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.distributed import ProcessGroup

    Outputs = dict[str, Tensor]  # the model's for one sample, such as its log-probs and entropy, with tokens first

# These depend on the trainer, so only its adapter looks inside them.
MicroBatch = Any  # a TensorDict in verl, and a dict in SkyRL
ModelOutput = Any  # what the forward step returns: tensors by name in verl, and the logits in SkyRL
LossResult = Any  # what Megatron keeps of one micro-batch's loss: its metrics, or its log-probs
ForwardStep = Callable[..., tuple[Any, "Loss"]]  # the trainer's `forward_step_func`
Loss = Callable[..., tuple[Any, ...]]  # the loss function that it returns beside the model's output
LOG_PROBS, ENTROPY = "log_probs", "entropy"  # keys of `Outputs`


class SampleInfo(NamedTuple):
    """What the planner knows of one sample. Every DP rank gets this for every sample."""

    length: int
    num_response_tokens: int = 0  # at its end; the log-probs of these are read
    is_masked: bool = False  # its loss mask is empty
    is_zero_advantage: bool = False  # under its loss mask
    num_image_patches: int = 0
    image_digest: int = 0
    prefix_hashes: bytes = b""  # see `prefix_tree.prefix_hashes`

    @property
    def is_filler(self) -> bool:
        """Return whether this is one of the one-token fillers that SkyRL pads micro-batches with."""
        return self.length < 2


@dataclass
class Sample:
    """One sample's data, with all that it needs to join another micro-batch on any rank."""

    fields: dict[str, Any]
    origin: dict[str, Any]  # what stock's micro-batch held in common, and the loss weights that it gave this one


@dataclass(frozen=True)
class Pipeline:
    """The shape of Megatron's pipeline parallelism."""

    stages: int = 1
    chunks: int = 1  # of the model, in each stage
    multiple: int = 1  # the number of micro-batches must be a multiple of this

    @property
    def in_flight(self) -> int:
        """Return the most micro-batches whose activations a stage holds at once."""
        return self.stages if self.chunks == 1 else self.stages + self.multiple

    def chunks_held(self, stage: int) -> int:
        """Return how many forward passes through a model chunk this stage runs before its first backward pass."""
        later = self.stages - stage - 1
        return 1 + (later if self.chunks == 1 else 2 * later + (self.chunks - 1) * self.multiple)

    @property
    def bubble(self) -> float:
        """Return the time that the stages spend waiting for one another, in micro-batches."""
        return (self.stages - 1) / self.chunks


@dataclass(frozen=True)
class Padding:
    """How the trainer pads a micro-batch. `planning.padding.PaddedRows` explains each field."""

    alignment: int = 1
    total_multiple: int = 1
    rectangular: bool = False
    least_width: int = 0
    filler_rows: bool = False


@dataclass(frozen=True)
class BudgetSetting:
    """The trainer's setting that a pass's token budget comes from."""

    kind: str  # train, log_prob or ref
    key: str  # in the trainer's config
    ranks_per_sequence: int  # the budget is the setting times this
    parameters: Callable[[], int]  # counts the model's parameters on this rank
    switch: str = ""  # the setting that turns the budget on, if it is off


class BatchAdapter(Protocol):
    """How one kind of worker keeps its micro-batches, calls its loss, and returns its results."""

    def describe(self, micro_batch: MicroBatch) -> list[SampleInfo]:
        """Return each sample's info, without its image digest and prefix hashes."""

    def token_ids(self, micro_batch: MicroBatch) -> list[NDArray[Any]]:
        """Return each sample's ids, without padding."""

    def images(self, micro_batch: MicroBatch) -> Sequence[Mapping[str, Tensor] | None]:
        """Return each sample's inputs to the vision tower."""

    def split(self, micro_batch: MicroBatch, count: int) -> list[Sample]:
        """Return the samples of one of the `count` micro-batches that stock has made on this rank."""

    def collate(self, samples: list[Sample], count: int, like: MicroBatch, *, is_whole: bool = False) -> MicroBatch:
        """Join samples into one of this rank's `count` micro-batches.

        `like` is any of stock's micro-batches. `is_whole` says that these samples made up one of stock's, too.
        """

    def copy(self, micro_batch: MicroBatch) -> MicroBatch:
        """Return a copy on the device, which the trainer's code may change."""

    def stock_weights(self, samples: list[Sample], count: int) -> AbstractContextManager[object]:
        """Return a context in which the loss gives each sample the weight that it had in stock's micro-batch."""

    def num_counted_tokens(self, micro_batch: MicroBatch) -> int:
        """Return the count that its loss gives Megatron under `calculate_per_token_loss`."""

    def replay_blocker(self, loss: Loss, output: ModelOutput, micro_batch: MicroBatch) -> Incompatible | None:
        """Return why `outputs` and `evaluate` cannot be used with this loss, if so."""

    def outputs(self, loss: Loss, output: ModelOutput, micro_batch: MicroBatch) -> list[Outputs]:
        """Split the model's output by sample, with its autograd graph. The job's own loss is not called."""

    def evaluate(self, loss: Loss, micro_batch: MicroBatch, outputs: list[Outputs]) -> tuple[Any, ...]:
        """Call the loss once, on any micro-batch and its samples' outputs, and return what it gives Megatron."""

    def response_spans(self, micro_batch: MicroBatch) -> list[slice]:
        """Return where the response is in each sample's outputs."""

    def output_lengths(self, micro_batch: MicroBatch) -> list[int]:
        """Return the length of each sample's outputs, with any padding."""

    def old_log_probs(self, micro_batch: MicroBatch) -> list[Tensor]:
        """Return views of each sample's old log-probs, which end where its response ends. Empty if it has none."""

    def with_entropy(self, forward_step: ForwardStep) -> ForwardStep:
        """Return a forward step whose outputs include the entropy. `evaluate` hides that from the loss again."""

    @property
    def computes_entropy(self) -> bool:
        """Return whether stock's own forward step computes the entropy."""

    def response_log_probs(self, result: LossResult, micro_batch: MicroBatch) -> list[Tensor]:
        """Return each sample's response log-probs from a micro-batch's result, or nothing if it has none."""

    def split_result(self, result: LossResult, count: int) -> list[list[Tensor]]:
        """Split the result of a forward-only micro-batch of `count` samples."""

    def join_results(self, like: LossResult, by_sample: list[list[list[Tensor] | None]]) -> list[LossResult]:
        """Undo `split_result` for each of stock's micro-batches. A filler's part is None."""


class Schedule(Protocol):
    """Megatron's schedule, as it is about to run the micro-batches that the trainer has made."""

    @property
    def micro_batches(self) -> list[MicroBatch]:
        """Return the micro-batches that the trainer has made on this rank."""

    @property
    def pipeline(self) -> Pipeline:
        """Return the shape of the pipeline that they will go through."""

    @property
    def stage(self) -> int:
        """Return this rank's pipeline stage."""

    @property
    def dp_group(self) -> ProcessGroup | None:
        """Return the DP ranks' gloo group, or None if Megatron has made none."""

    @property
    def dp_size(self) -> int:
        """Return the number of DP ranks."""

    @property
    def training(self) -> bool:
        """Return whether the trainer has asked for a backward pass."""

    @property
    def reports_outputs(self) -> bool:
        """Return whether this is the one rank among its TP and CP peers whose outputs the driver gets."""

    @property
    def forward_step(self) -> ForwardStep:
        """Return the trainer's `forward_step_func`."""

    def run(
        self,
        micro_batches: list[MicroBatch],
        *,
        forward_only: bool = False,
        forward_step: ForwardStep | None = None,
        before_forward: Callable[[int], None] | None = None,
        wrap_loss: Callable[[int, Loss], Loss] | None = None,
    ) -> list[LossResult]:
        """Run the schedule on these micro-batches, and return each one's result. Only the last stage gets any.

        The two callbacks are given the index of the micro-batch. The schedule may be run any number of times.
        """


class Sharing(NamedTuple):
    """What one micro-batch will share."""

    tokens: SharedTokens
    load: Load
    trims_head: bool


class PrefixSharer(Protocol):
    """Makes a model compute once what the samples of a micro-batch have in common."""

    tokens: int  # that the decoder has been given
    computed: int  # those of them that it computed
    misfits: int  # micro-batches that were not laid out as foreseen, and so shared nothing

    def attached(self) -> AbstractContextManager[object]:
        """Return a context in which the model has the hooks that share prefixes."""

    def foresee(self, token_ids: list[NDArray[Any]], num_response_tokens: list[int] | None) -> Sharing:
        """Work out what a micro-batch will share. Without the response lengths, the head is given every token."""

    def expect(self, sharing: Sharing) -> None:
        """Announce the next micro-batch."""


class LayerKeeper(Protocol):
    """Makes a model keep the activations of layers that stock would recompute, in one training pass."""

    counts: list[int]  # the layers that each micro-batch keeps in each chunk
    kept: dict[int, Kept]  # by the index of the micro-batch, once it has run
    checkpoints: int  # that stock would have made, each weighted by its tokens
    avoided: int  # those of them that were kept

    def keep(self, counts: list[int]) -> None:
        """Set how many layers each micro-batch may keep. All ranks of a stage must be given the same."""

    def attached(self) -> AbstractContextManager[object]:
        """Return a context in which the model keeps those layers."""

    def expect(self, index: int) -> None:
        """Announce the next micro-batch."""

    def layer_bytes(self) -> dict[int, list[int]]:
        """Return what keeping each layer takes, from the last to the first, for some of the micro-batches."""


class Model(Protocol):
    """The model chunks of a pass, on this rank."""

    @property
    def key(self) -> Hashable:
        """Return a value that is the same in every pass through this model."""

    @property
    def tolerance(self) -> float:
        """Return how far rounding alone may move a log-prob on average, when its micro-batch changes shape."""

    @property
    def context_ranks(self) -> int:
        """Return the number of CP ranks that split each sample. Equal tokens on different ranks are not shared."""

    @property
    def token_memory(self) -> TokenMemory:
        """Return the memory that a computed and a shared token take, relative to a token in stock."""

    def objections(self, *, training: bool) -> Objections:
        """Return the shortcuts that the model's layers and hooks allow."""

    def sharer(self, padding: Padding, logits_ops: Any, memory: TokenMemory) -> PrefixSharer:
        """Return a prefix sharer for this model. All ranks must be given the same `memory`.

        `logits_ops` is the state of the `logits` patch, or None if that is off.
        """

    @property
    def shares_attention(self) -> bool:
        """Return whether a shared token's attention is computed only once, too."""

    @property
    def recomputes_layers(self) -> bool:
        """Return whether stock recomputes whole layers in the backward pass."""

    def keeper(self, loads: Sequence[Load]) -> LayerKeeper:
        """Return a layer keeper for a pass with these micro-batches."""

    @property
    def exchanges_tokens(self) -> bool:
        """Return whether this rank's experts get tokens from other ranks."""

    @property
    def logits_bytes(self) -> float:
        """Return the most memory that one token's logits take on this rank while the `logits` patch is on."""

    def gradients(self, *, reduced: bool) -> Iterable[Tensor]:
        """Return the gradients that this rank has accumulated, or with `reduced`, only its shards of them."""

    @property
    def has_begun_to_reduce(self) -> bool:
        """Return whether an overlapped reduction of the gradients has started on this rank."""

    def discard_gradients(self, *, finish_reduction: bool = False) -> None:
        """Zero the gradients. If any rank has begun to reduce them, all must pass `finish_reduction`."""

    def without_reduction(self) -> AbstractContextManager[object]:
        """Return a context in which a training schedule does not reduce the gradients."""

    @property
    def reduces_in_schedule(self) -> bool:
        """Return whether the schedule reduces the gradients, and not the trainer's optimizer step."""

    def with_reduction(self, *, overlapped: bool) -> AbstractContextManager[object]:
        """Return a context for a training schedule, at whose end the gradients have been reduced."""

    def clear_caches(self) -> None:
        """Free what the model has cached for the lengths that it has run."""

    def save_state(self, *, only_buffers: bool = False) -> Callable[[], None]:
        """Save all that a pass changes but the gradients, and return a function that restores it."""

    def perturbed(self, seed: int) -> AbstractContextManager[object]:
        """Return a context in which the decoder's input moves by up to one rounding step, at random.

        Every later operation then rounds differently, which shows how much rounding alone moves the gradient.
        """

    @property
    def logits_width(self) -> int:
        """Return the number of logits for each token on this rank, or 0 if its stage makes none."""


@dataclass(frozen=True)
class PassContext:
    """One call of a worker that sends a batch through a model."""

    training: bool
    objections: Objections = Objections()  # noqa: RUF009 - frozen. What the config rules out
    padding: Padding = Padding()
    token_budget: int | None = None  # as configured; None if micro-batches have a set number of samples
    budget_setting: BudgetSetting | None = None  # None for a critic
    adapter: BatchAdapter | None = None  # None on FSDP, and where micro-batches must stay as the trainer makes them
    model: Model | None = None
    loss_key: Hashable = None  # changes when the worker is given another loss
    hf_config: Mapping[str, Any] | None = None  # the model's Hugging Face config
    unknown_callers: Callable[[], Sequence[str]] = tuple  # functions on the stack that are not a known release's

    @property
    def may_be_packed(self) -> bool:
        """Return whether `pack` may act. Samples that keep their padding need a token budget from the user."""
        return bool(self.token_budget) or not self.padding.rectangular

    @property
    def kind(self) -> str:
        """Return the kind of pass: `train`, `log_prob`, `ref` or `critic`."""
        return self.budget_setting.kind if self.budget_setting else "critic"
