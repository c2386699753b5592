"""The moments in a training job that several patches share, or that each trainer reaches through other functions.

A seam means the same in every trainer and release. `rlpatch.trainers` maps it to upstream's functions, and fills in
the types here, which a handler reads as `call.facts`. A fix for one upstream function needs no seam: its patch names
the `Site` itself.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rlpatch.batching import interfaces
from rlpatch.core import Seam, Site
from rlpatch.job import Job

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module

# An attribute of a model chunk and of its buffers: rlpatch, and not the user, split their gradients into buckets.
OWN_BUCKETS = "rlpatch_made_buckets"


@dataclass(frozen=True)
class Connection:
    """A process is connecting to Ray."""

    starts_job: bool
    runtime_env: dict[str, Any]
    set_runtime_env: Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Submission:
    """A job is being sent to a Ray cluster."""

    runtime_env: dict[str, Any]
    set_runtime_env: Callable[[dict[str, Any]], None]
    final_logs: Callable[[str], str]  # waits for the job with this id to end


@dataclass(frozen=True)
class Group:
    """The process group that this rank has just joined."""

    rank: int
    # Stores the value unless another rank was first, and returns what is stored. Never waits for a rank.
    first_value: Callable[[str, str], str]


@dataclass(frozen=True)
class Position:
    """A rank's place in the parallel layout."""

    rank: int = 0
    dp: int = 0
    tp: int = 0
    pp: int = 0
    cp: int = 0


@dataclass(frozen=True)
class Rank:
    """A worker that is loading its model."""

    role: str
    position: Callable[[], Position]  # valid once the model has loaded
    leak_guard: str | None = None  # what the trainer itself does about leaked hooks
    notes: Mapping[str, Any] = field(default_factory=dict)  # from the driver: see `Setup.note`
    replicas: Callable[[], Replicas | None] = lambda: None  # the policy, once it has loaded


@dataclass(frozen=True)
class Pass:
    """One batch through the model, with a backward pass if `training`."""

    training: bool
    tokens: int | Tensor  # a tensor may still be on the device
    modules: Sequence[Module]
    # Inside this context, models whose `forward` is no site of `LOGITS` have their logits taken by a module hook.
    hook_logits: Callable[[Sequence[Module], LogitsOps], AbstractContextManager[None]] = lambda *_: nullcontext()
    is_whole_step: bool = False  # no other pass adds to its gradients, and no other DP rank holds its samples
    edited_loss: Callable[[], str | None] = lambda: None  # names a function that may scale the loss its own way


class Replicas(Protocol):
    """A trained model, and its copies on the other DP ranks."""

    @property
    def overlaps_grad_reduce(self) -> bool:
        """Return whether gradients are reduced during the backward pass."""

    @property
    def overlaps_param_gather(self) -> bool:
        """Return whether updated weights are gathered during the next forward pass."""

    @property
    def has_late_gradients(self) -> bool:
        """Return whether an overlapped reduction would start before a delayed weight gradient is in its bucket."""

    def reduce_only_after_last_micro_batch(self) -> None:
        """Keep the reduction from starting before the last micro-batch of a pass."""

    def adopt_buckets(self) -> None:
        """Mark the gradient buckets as rlpatch's, so that optimizer checkpoints are laid out without them."""

    def reduce_in_order(self) -> None:
        """Reduce adopted buckets in a fixed order, so that any parameter may go without a gradient on any rank."""

    def stop_overlapping(self) -> None:
        """Turn overlap off for the rest of the job. If parameter gathering overlapped, this is a collective."""

    @property
    def has_begun_to_reduce(self) -> bool:
        """Return whether an earlier pass of this optimizer step has already started the reduction."""

    def take_back_reduction(self) -> None:
        """Undo that reduction, and from now on reduce only at the optimizer step. This waits for the DP ranks."""

    def gather_parameters(self) -> None:
        """Gather the updated weights from the DP ranks now. This is a collective."""

    def checksums(self) -> list[tuple[ProcessGroup, Tensor]]:
        """Return checksums of this rank's weights, for `agree`."""

    def agree(self, checksums: list[tuple[ProcessGroup, Tensor]]) -> bool:
        """Return whether all DP ranks hold the same weights. This is a collective."""


@dataclass(frozen=True)
class Schedule:
    """One run of Megatron's forward-backward schedule."""

    training: bool
    micro_batches: int
    replicas: Callable[[], Replicas | None]


Plan = list[list[int]]  # the samples in each micro-batch
Steps = list[list[list[int]]]  # steps[s][r]: the positions in a batch that rank r trains on in optimizer step s


@dataclass(frozen=True)
class PartitionedBatch:
    """A batch in the driver, in the order that decides each sample's DP rank and optimizer step."""

    lengths: list[int]
    steps: Steps
    reorder: Callable[[list[int]], object]  # puts sample order[p] at position p, and returns the call's result
    prompts: Callable[[], list[str]]  # names each sample's prompt


@dataclass(frozen=True)
class Partition:
    """The driver is about to partition a batch among the DP ranks."""

    job: Job
    whole_passes: int  # forward passes that will reuse this order
    batch: Callable[[], PartitionedBatch]  # runs upstream's call first
    add_metrics: Callable[[Mapping[str, float]], None]


class Split(Protocol):
    """A rank is about to split its samples into micro-batches by a token budget."""

    lengths: list[int]
    budget: int
    min_budget: int  # the lowest that upstream accepts for this batch
    multiple: int  # the number of micro-batches must be a multiple of this, for virtual pipelines
    max_count: int  # the most micro-batches that upstream accepts from this rank

    def run_with_budget(self, tokens: int) -> object:
        """Run upstream's call with another budget, and return its result."""

    def run_with_plan(self, count: int, plan_for: Callable[[int], Plan]) -> object:
        """Run upstream's call with `plan_for` as its partitioner, for at least `count` micro-batches."""

    def plan(self) -> Plan:
        """Return the micro-batches that upstream's call made."""


class Batch(Protocol):
    """The samples of one training step, in the driver, as their old log-probs are about to be computed."""

    @property
    def job(self) -> Job:
        """Return the running job's config."""

    @property
    def lengths(self) -> list[int]:
        """Return each sample's number of tokens."""

    @property
    def unit(self) -> int:
        """Return the number that the size of any batch for the workers must be a multiple of."""

    def unknown_reader(self) -> str | None:
        """Return a function that will see the old log-probs before the update, and is not a known release's."""

    def optimizer_steps(self) -> list[list[int]]:
        """Return the samples of each optimizer step."""

    def ask_workers(self, question: Callable[[object], Any]) -> list[Any]:
        """Call `question(worker)` in each process that holds the policy or the reference, and return the answers."""

    def leave_out(self, samples: list[int]) -> LeftOut:
        """Run upstream's call without these samples, which get placeholders for their log-probs."""


@dataclass(frozen=True)
class LeftOut:
    """A log-prob pass that left some samples out, and how to finish it after the update."""

    result: object  # of the call
    # Takes the samples' log-probs and entropy, and extra metrics. Fills in the batch and the step's metrics.
    complete: Callable[[Mapping[int, Mapping[str, Tensor]], Mapping[str, float]], None]
    abandon: Callable[[], None]  # if the update never comes


@dataclass(frozen=True)
class Driver:
    """The trainer, as it begins to work on a batch."""

    notes: Mapping[str, Any]
    drop_reference: Callable[[], None]
    # Before verl 0.7, some seams are attributes of the worker group: each with its site, and the object that has it.
    attributes: Sequence[tuple[Seam[Any], Site[Any], object]]


@dataclass(frozen=True)
class LogProbRequest:
    """The driver is about to ask the workers for log-probs."""

    unknown_reader: str | None  # a function that gets the answer and, unlike known ones, may read the prompts' part
    tell_workers: Callable[[str | None], AbstractContextManager[None]]  # inside, the request carries that name


class LogitsOps(Protocol):
    """Computes log-probs and entropy in chunks, from logits that it has wrapped in a lazy tensor.

    See `rlpatch.ops.deferred` for that tensor.
    """

    @property
    def is_taking(self) -> bool:
        """Return whether `take` will wrap logits now."""

    def take(self, logits: Tensor) -> Tensor:
        """Return the lazy tensor that the trainer should get for these logits, or the logits if it cannot have one."""

    def leave(self, reason: str) -> None:
        """Record why a model gave no logits, for the patch's status."""

    def holds(self, tensor: object) -> bool:
        """Return whether this is a lazy tensor that has not been computed."""

    def real(self, tensor: Tensor) -> Tensor:
        """Return the real tensor for a lazy one, and any other tensor as it is."""

    def padded(self, logits: Tensor, place: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `place` lazily. It must copy the logits' rows, each at most once, into a new tensor of zeros."""

    def log_probs(
        self, logits: Tensor, labels: Tensor, group: ProcessGroup | None, *, copy: bool = False
    ) -> Tensor | None:
        """Return the labels' log-probs, or None on every rank alike if the trainer's own code must compute them.

        The logits may be lazy or real. The ranks of `group` have equal slices of the vocabulary. With `copy`, the
        backward pass does not need the logits.
        """

    def entropy(self, logits: Tensor, group: ProcessGroup | None) -> Tensor | None:
        """Return each token's entropy, or None on every rank alike if the trainer's own code must compute it."""


@dataclass(frozen=True)
class Setup:
    """A job's config, before any worker exists."""

    job: Job
    overlap_gradients: Callable[[bool, int], None]  # takes `param_gather`, and a bucket size or 0
    overlap_pipeline: Callable[[], None] | None  # None without a virtual pipeline
    note: Callable[[str], None] = lambda _: None  # adds a marker that goes to the workers with the config
    notes: Mapping[str, Any] = field(default_factory=dict)  # the markers that the config already has
    drop_unread_reference: Callable[[], None] = lambda: None  # turns off each KL term whose coefficient is zero
    drop_outputs: Callable[[], None] = lambda: None  # turns off loggers, validation, dumps and checkpoints
    set_values: Callable[[Mapping[str, object]], None] = lambda _: None  # by dotted key


@dataclass(frozen=True)
class LaunchConfig:
    """A job's whole config, on any backend, before any worker exists."""

    trainer: str  # its distribution's name
    values: Mapping[str, Any]  # plain nested dicts


@dataclass(frozen=True)
class Load:
    """A worker is about to load a trained model's weights from a checkpoint."""

    optimizer: Any  # Megatron's
    has_optimizer_state: bool  # that is loaded too


class AsyncSave(Protocol):
    """A checkpoint that the driver asks for, and that the workers write while the job goes on."""

    @property
    def reads_live_state(self) -> bool:
        """Return whether the write must end before the optimizer's next step, which would change what it reads."""

    def holding_back(self) -> AbstractContextManager[None]:
        """Return a context in which the save is started, but not named the latest, and no older one is deleted."""

    def finalize(self, *, wait: bool) -> bool:
        """Have the workers finalize what they have written, and return whether the checkpoint is now whole."""

    def publish(self) -> None:
        """Do what was held back."""


Write = Callable[[], object]  # runs upstream's call, and sees to it that the save gets finalized
# Once the trainer is built, gives its loop's site and its class. None if it does not save asynchronously.
Loop = Callable[[], tuple[Site[None], object] | None]


@dataclass(frozen=True)
class LoggedStep:
    """The metrics with which a trainer ends a step."""

    step: int
    seconds: float  # the trainer's own figure for the step
    seconds_after: float  # timed work between the end of the step and its logging: validation
    phases: Mapping[str, float]
    metrics: Mapping[str, Any]
    add_metrics: Callable[[Mapping[str, float]], None] = field(repr=False)


@dataclass(frozen=True)
class TrainerTimer:
    """One of the trainer's own timers, which is about to start."""

    name: str
    is_step: bool
    is_pause: bool  # a validation or a save, whose time says nothing about a step's
    owner: object  # the trainer makes one for each timed block, and lets go of it when the block ends


class DecodeStep(NamedTuple):
    """What the rollout engine's scheduler says after one of its steps."""

    ended: float  # Unix time
    model: str
    engine: int  # tells apart the replicas that one server has
    sampled: int  # samples that got a token
    running: int
    waiting: int
    is_drained: bool  # no sample is left
    cache: float  # the fraction of the KV cache that is in use
    preempted: int  # samples that lost their place in the cache
    drafted: int  # tokens
    accepted: int
    sample_limit: int
    is_eager: bool  # it runs without CUDA graphs


# Ray
CONNECT: Seam[Connection] = Seam("connect")
DISCONNECT: Seam[None] = Seam("disconnect")
CONNECT_CLIENT: Seam[dict[str, Any]] = Seam("connect_client")  # gives the runtime env
SUBMIT_JOB: Seam[Submission] = Seam("submit_job")

# A training rank
JOIN_GROUP: Seam[Group] = Seam("join_group")
LOAD_MODEL: Seam[Rank] = Seam("load_model")
UPDATE: Seam[None] = Seam("update")  # all the optimizer steps of one request from the driver
LOG_PROB: Seam[None] = Seam("log_prob")  # one request for log-probs
PASS: Seam[Pass] = Seam("pass")
MICRO_BATCH: Seam[None] = Seam("micro_batch")  # the whole model on one micro-batch, where there is no schedule
OPTIMIZER: Seam[Callable[[], None] | None] = Seam("optimizer")  # gives what readies new weights to be gathered
WEIGHT_SYNC: Seam[None] = Seam("weight_sync")
OFFLOAD: Seam[None] = Seam("offload")
CHECKPOINT: Seam[None] = Seam("checkpoint")
WRITE_CHECKPOINT: Seam[Write | None] = Seam("write_checkpoint")  # None if it needs no finalizing
LOAD_CHECKPOINT: Seam[Load | None] = Seam("load_checkpoint")  # None without a Megatron optimizer
SWAP_WEIGHTS: Seam[None] = Seam("swap_weights")  # any other reader or replacer of the weights
END_STEP: Seam[Hashable] = Seam("end_step")  # a call that a worker gets once in each step; gives which worker
# These two give a function that runs the call with rlpatch's log-prob code in place of the trainer's.
LOGITS: Seam[Callable[[LogitsOps], object]] = Seam("logits")  # makes or reshapes logits
SOFTMAX: Seam[Callable[[LogitsOps], object]] = Seam("compute_log_probs")  # turns logits into log-probs or entropy

# Micro-batches
BATCH_PASS: Seam[interfaces.PassContext] = Seam("batch_pass")  # the call inside which the next four happen
SPLIT: Seam[Split | None] = Seam("split")  # None where samples must stay in groups
# Megatron's schedule, three times: outside the batch pipeline, at it, and inside it, where it may run several times.
WHOLE_SCHEDULE: Seam[Schedule] = Seam("whole_schedule")
MICRO_BATCHES: Seam[interfaces.Schedule] = Seam("micro_batches")
SCHEDULE: Seam[Schedule] = Seam("schedule")

# The trainer's adapter for vLLM or SGLang
ROLLOUT: Seam[str] = Seam("rollout")  # gives the phase: rollout_wake, rollout_sleep, weight_transfer or generate
SPAWN_ENGINE: Seam[None] = Seam("spawn_engine")  # starts processes whose statistics never reach this one

# The rollout engine
START_ENGINE: Seam[str] = Seam("start_engine")  # gives the parameter that turns its statistics on
DECODE_STEP: Seam[DecodeStep | None] = Seam("decode_step")  # its facts are read after the call
PREEMPT: Seam[None] = Seam("preempt")  # of one sample, in an engine whose decode steps do not count those

# The driver
CONFIGURE: Seam[Setup | None] = Seam("configure")  # None for a config that has been here before
READ_CONFIG: Seam[LaunchConfig | None] = Seam("read_config")  # likewise
BUILD_TRAINER: Seam[Loop] = Seam("build_trainer")
TRAINING_LOOP: Seam[None] = Seam("training_loop")  # its site comes from `BUILD_TRAINER`
REQUEST_SAVE: Seam[AsyncSave | None] = Seam("request_save")  # None for a synchronous save
BEGIN_BATCH: Seam[Driver] = Seam("begin_batch")
PARTITION: Seam[Partition] = Seam("partition")
REQUEST_LOG_PROBS: Seam[LogProbRequest] = Seam("request_log_probs")  # the policy's or the reference model's
OLD_LOG_PROBS: Seam[Batch | None] = Seam("old_log_probs")  # None for another model's pass
UPDATE_POLICY: Seam[bool] = Seam("update_policy")  # False for a critic's update
TRAINER_TIMER: Seam[TrainerTimer] = Seam("trainer_timer")
LOG_METRICS: Seam[LoggedStep | None] = Seam("log_metrics")  # None when the metrics do not end a step

# Any other training loop
BEGIN_LOOP: Seam[None] = Seam("begin_loop")
END_LOOP_STEP: Seam[None] = Seam("end_loop_step")

# Where one function stands for several seams, their wrappers nest in this order, from the innermost outwards.
NESTING: tuple[Seam[Any], ...] = (
    *(UPDATE, LOG_PROB, PASS, BATCH_PASS, END_STEP),  # a step ends once its work has been timed
    WEIGHT_SYNC,
    *(WRITE_CHECKPOINT, CHECKPOINT, LOAD_CHECKPOINT, SWAP_WEIGHTS),
    *(MICRO_BATCH, LOGITS),
    *(SCHEDULE, MICRO_BATCHES, WHOLE_SCHEDULE),
    *(PARTITION, BEGIN_BATCH, REQUEST_LOG_PROBS, OLD_LOG_PROBS),
    *(CONFIGURE, READ_CONFIG),  # the rules see the config before any patch has changed it
)
