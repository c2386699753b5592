"""The places in a training job that patches attach to, and what a patch may know at each.

A seam means the same in every trainer and release. `rlpatch.trainers` maps it to upstream's functions.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol


class Seam(enum.Enum):
    """Where a comment names a class, that is the type of `Call.facts`."""

    # Ray
    CONNECT = enum.auto()  # Connection
    DISCONNECT = enum.auto()
    CONNECT_CLIENT = enum.auto()  # dict: the runtime env
    SUBMIT_JOB = enum.auto()  # Submission

    # torch
    JOIN_GROUP = enum.auto()  # Group
    COLLECTIVE = enum.auto()  # str: the argument that holds the tensor or tensors written in place
    MEET = enum.auto()  # a collective at which ranks wait for one another; bool: whether the call blocks
    AUTOGRAD = enum.auto()
    READ_MEMORY = enum.auto()  # the allocator's statistics; bool: whether they are of this process's device
    RESET_PEAK = enum.auto()  # bool, likewise

    # A training rank
    LOAD_MODEL = enum.auto()  # Rank
    HOOK_UP = enum.auto()  # the trainer ties a model to Megatron's schedule; Replicas or None
    UPDATE = enum.auto()  # all the optimizer steps of one request from the driver
    LOG_PROB = enum.auto()
    PASS = enum.auto()  # Pass
    SCHEDULE = enum.auto()  # Schedule
    FORWARD = enum.auto()  # one model chunk on one micro-batch
    MICRO_BATCH = enum.auto()  # the whole model on one micro-batch, where there is no schedule
    BACKWARD = enum.auto()
    PIPELINE = enum.auto()
    GRAD_SYNC = enum.auto()
    GRAD_NORM = enum.auto()
    OPTIMIZER = enum.auto()  # on Megatron, a function that readies the updated weights to be gathered
    WEIGHT_SYNC = enum.auto()
    OFFLOAD = enum.auto()
    CLEANUP = enum.auto()
    CHECKPOINT = enum.auto()
    SWAP_WEIGHTS = enum.auto()  # any other reader or replacer of the weights
    LOGITS = enum.auto()  # makes or reshapes logits; a function that runs the call, given a Scorer
    SCORE = enum.auto()  # turns logits into log-probs or entropy, perhaps by collectives; likewise
    END_STEP = enum.auto()  # a call that a worker gets once in each step; Hashable: which worker

    # Any other training loop
    BEGIN_LOOP = enum.auto()
    END_LOOP_STEP = enum.auto()

    # Planning
    DEAL = enum.auto()  # Deal, or None for a batch that is not dealt to training ranks
    PACKED_PASS = enum.auto()  # Packing: the call inside which SPLIT happens
    SPLIT = enum.auto()  # Split, or None where rows must stay in groups
    BUDGET = enum.auto()  # Budget, or None where rows must stay in groups: just outside SPLIT
    PARTITION = enum.auto()  # verl's own planner; a function that turns its costs into plain numbers

    # The trainer's adapter for vLLM or SGLang
    ROLLOUT_WAKE = enum.auto()
    ROLLOUT_SLEEP = enum.auto()
    WEIGHT_TRANSFER = enum.auto()
    GENERATE = enum.auto()

    # The driver
    CONFIGURE = enum.auto()  # Setup, or None if the backend is not Megatron
    READ_CONFIG = enum.auto()  # LaunchConfig
    LOG_METRICS = enum.auto()  # LoggedStep, or None when the metrics do not end a step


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


@dataclass(frozen=True)
class Group:
    """The process group that this rank has just joined."""

    rank: int
    # Stores the value unless another rank was first, and returns what is stored. Never waits for a rank.
    first_value: Callable[[str, str], str]


@dataclass(frozen=True)
class Position:
    rank: int = 0
    dp: int = 0
    tp: int = 0
    pp: int = 0
    cp: int = 0


@dataclass(frozen=True)
class Rank:
    role: str
    position: Callable[[], Position]  # valid once the model has loaded
    leak_guard: str | None = None  # what the trainer itself does about leaked hooks


@dataclass(frozen=True)
class Pass:
    """One batch through the model, with a backward pass if `training`."""

    training: bool
    tokens: Any  # an int, or a 0-d tensor that may still be on the device
    modules: Sequence[Any]


class Replicas(Protocol):
    """A trained model, and its copies on the other DP ranks."""

    @property
    def overlaps_grad_reduce(self) -> bool: ...

    @property
    def overlaps_param_gather(self) -> bool: ...

    def reduce_only_after_last_micro_batch(self) -> None: ...

    def hiding_overlap(self) -> AbstractContextManager[object]:
        """Inside, a trainer that would refuse to overlap this model's gradient reduction takes it to be off."""

    def stop_overlapping(self) -> None:
        """For good. If parameter gathering overlapped, this is a collective."""

    @property
    def has_begun_to_reduce(self) -> bool:
        """Whether an earlier pass of this optimizer step took its last micro-batch for the step's last."""

    def take_back_reduction(self) -> None:
        """Let gradients add up again, and from now on reduce them only at the end. This waits for the DP ranks."""

    def gather_parameters(self) -> None: ...

    def checksums(self) -> Any: ...

    def agree(self, checksums: Any) -> bool:
        """Whether all hold the same weights. This is a collective."""


@dataclass(frozen=True)
class Schedule:
    training: bool
    micro_batches: int
    replicas: Callable[[], Replicas | None]


Plan = list[list[int]]
Steps = list[list[list[int]]]  # steps[s][r]: the positions in a batch that rank r trains on in optimizer step s


@dataclass(frozen=True)
class Batch:
    lengths: list[int]
    steps: Steps
    reorder: Callable[[list[int]], object]  # puts row order[p] at position p, and returns the call's result
    keep: Callable[[], object]  # returns the call's result with the rows as they are


@dataclass(frozen=True)
class Deal:
    """The driver is about to deal a batch to the DP ranks."""

    training: bool
    grouping: str | None  # why the rows must stay where they are, unless the user forces it
    obstacle: str | None  # why they must stay in any case
    whole_passes: int  # forward passes that will reuse this order
    model_config: Mapping[str, Any]
    batch: Callable[[], Batch]  # may run upstream's call first
    add_metrics: Callable[[Mapping[str, float]], None]


@dataclass(frozen=True)
class Split:
    """A rank is about to split its rows into micro-batches by a token budget."""

    lengths: list[int]
    budget: int
    multiple: int  # the count must be a multiple of this, for virtual pipelines
    most: int  # the most micro-batches that upstream takes from this rank
    # Runs upstream's call for a count that all ranks share. The function gives this rank's plan for a count.
    run: Callable[[int, Callable[[int], Plan]], object]


@dataclass(frozen=True)
class Budget:
    """A rank is about to use a token budget."""

    tokens: int
    least: int  # the lowest budget that works for this batch
    run: Callable[[int], object]  # runs upstream's call with another budget
    lengths: list[int]
    plan: Callable[[], Plan]  # afterwards: the rows in each micro-batch


@dataclass(frozen=True)
class BudgetSetting:
    """Where a pass's token budget comes from."""

    kind: str  # train, log_prob or ref
    key: str  # in the trainer's config
    ranks_per_sequence: int  # the budget is the setting times this
    parameters: Callable[[], int]  # how many this rank holds
    paired: bool = False  # a step's log-prob and training passes must be split alike


@dataclass(frozen=True)
class Padding:
    """What the trainer adds to a micro-batch. `planning.padding.PaddedRows` explains each field."""

    alignment: int = 1
    total_multiple: int = 1
    rectangular: bool = False
    least_width: int = 0
    filler_rows: bool = False


@dataclass(frozen=True)
class Packing:
    grouping: str | None  # why the result would change if rows went to other micro-batches
    padding: Padding = Padding()
    budget: BudgetSetting | None = None


class Scorer(Protocol):
    """Gives log-probs and entropy from logits that it has been handed. See `rlpatch.ops.deferred`."""

    @property
    def is_taking(self) -> bool: ...

    def take(self, logits: Any) -> Any:
        """Returns what the trainer should get in their place."""

    def leave(self, reason: str) -> None:
        """Says why a model gave no logits."""

    def holds(self, tensor: object) -> bool: ...

    def real(self, tensor: Any) -> Any: ...

    def padded(self, logits: Any, place: Callable[[Any], Any]) -> Any:
        """`place` copies rows, each at most once, into a new tensor of zeros."""

    def log_probs(self, logits: Any, labels: Any, group: Any, copy: bool = False) -> Any:
        """Of any logits, handed over or not. None, on every rank alike, if the trainer's own code must do it.

        The ranks of `group` have equal slices of the vocabulary. With `copy`, backward does not need the logits.
        """

    def entropy(self, logits: Any, group: Any) -> Any: ...


@dataclass(frozen=True)
class Setup:
    """A Megatron job's config, before any worker exists."""

    dp: int
    virtual_pipeline: bool
    not_dense_text: str | None  # which parameters may get no gradient
    ddp: Mapping[str, Any]  # what the user set
    transformer: Mapping[str, Any]
    has_adapters: bool
    buckets_in_checkpoints: str | None  # how to make checkpoints independent of the gradient buckets, if they are not
    obstacle: str | None
    set_ddp: Callable[[str, object], None]
    set_transformer: Callable[[str, object], None]


@dataclass(frozen=True)
class LaunchConfig:
    """A job's whole config, on any backend, before any worker exists."""

    trainer: str  # its distribution's name
    values: Mapping[str, Any]  # plain nested dicts


@dataclass(frozen=True)
class LoggedStep:
    step: int
    seconds: float  # the trainer's own figure for the step
    seconds_after: float  # timed work between the end of the step and its logging: validation
    phases: Mapping[str, float]
    metrics: Mapping[str, Any]
    add_metrics: Callable[[Mapping[str, float]], None] = field(repr=False)
