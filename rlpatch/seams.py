"""The places in a training job that patches attach to, and what a patch may know at each.

A seam means the same in every trainer and release. `rlpatch.trainers` maps it to upstream's functions.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlpatch.core import Seam
from rlpatch.job import Job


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
class DealtBatch:
    lengths: list[int]
    steps: Steps
    reorder: Callable[[list[int]], object]  # puts row order[p] at position p, and returns the call's result


@dataclass(frozen=True)
class Deal:
    """The driver is about to deal a batch to the DP ranks."""

    job: Job
    training: bool
    whole_passes: int  # forward passes that will reuse this order
    batch: Callable[[], DealtBatch]  # may run upstream's call first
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
    """A pass whose rows may be split by a token budget."""

    job: Job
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
    """A job's config, before any worker exists."""

    job: Job
    overlap_gradients: Callable[[bool, int], None]  # takes whether to gather likewise, and a bucket size or 0
    overlap_pipeline: Callable[[], None] | None  # None without a virtual pipeline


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


# Ray
CONNECT: Seam[Connection] = Seam("connect")
DISCONNECT: Seam[None] = Seam("disconnect")
CONNECT_CLIENT: Seam[dict[str, Any]] = Seam("connect_client")  # gives the runtime env
SUBMIT_JOB: Seam[Submission] = Seam("submit_job")

# torch
JOIN_GROUP: Seam[Group] = Seam("join_group")
COLLECTIVE: Seam[str] = Seam("collective")  # gives the argument that holds what is written in place
BARRIER: Seam[bool] = Seam("barrier")  # any collective at which ranks wait for one another; whether this call blocks
AUTOGRAD: Seam[None] = Seam("autograd")
READ_MEMORY: Seam[bool] = Seam("read_memory")  # whether the allocator's statistics are of this process's device
RESET_PEAK: Seam[bool] = Seam("reset_peak")  # likewise

# A training rank
LOAD_MODEL: Seam[Rank] = Seam("load_model")
HOOK_UP: Seam[Replicas | None] = Seam("hook_up")  # the trainer ties a model to Megatron's schedule
UPDATE: Seam[None] = Seam("update")  # all the optimizer steps of one request from the driver
LOG_PROB: Seam[None] = Seam("log_prob")
PASS: Seam[Pass] = Seam("pass")
SCHEDULE: Seam[Schedule] = Seam("schedule")
FORWARD: Seam[None] = Seam("forward")  # one model chunk on one micro-batch
MICRO_BATCH: Seam[None] = Seam("micro_batch")  # the whole model on one micro-batch, where there is no schedule
BACKWARD: Seam[None] = Seam("backward")
PIPELINE: Seam[None] = Seam("pipeline")
GRAD_SYNC: Seam[None] = Seam("grad_sync")
GRAD_NORM: Seam[None] = Seam("grad_norm")
OPTIMIZER: Seam[Callable[[], None] | None] = Seam("optimizer")  # gives what readies new weights to be gathered
WEIGHT_SYNC: Seam[None] = Seam("weight_sync")
OFFLOAD: Seam[None] = Seam("offload")
CLEANUP: Seam[None] = Seam("cleanup")
CHECKPOINT: Seam[None] = Seam("checkpoint")
SWAP_WEIGHTS: Seam[None] = Seam("swap_weights")  # any other reader or replacer of the weights
LOGITS: Seam[Callable[[Scorer], object]] = Seam("logits")  # makes or reshapes logits; gives what runs the call
SCORE: Seam[Callable[[Scorer], object]] = Seam("score")  # turns logits into log-probs or entropy; likewise
END_STEP: Seam[Hashable] = Seam("end_step")  # a call that a worker gets once in each step; gives which worker

# Any other training loop
BEGIN_LOOP: Seam[None] = Seam("begin_loop")
END_LOOP_STEP: Seam[None] = Seam("end_loop_step")

# Planning
DEAL: Seam[Deal | None] = Seam("deal")  # None for a batch that is not dealt to training ranks
PACKED_PASS: Seam[Packing] = Seam("packed_pass")  # the call inside which SPLIT happens
SPLIT: Seam[Split | None] = Seam("split")  # None where rows must stay in groups
BUDGET: Seam[Budget | None] = Seam("budget")  # likewise
PARTITION: Seam[Callable[[], None]] = Seam("partition")  # verl's planner; gives what makes its costs plain numbers

# The trainer's adapter for vLLM or SGLang
ROLLOUT_WAKE: Seam[None] = Seam("rollout_wake")
ROLLOUT_SLEEP: Seam[None] = Seam("rollout_sleep")
WEIGHT_TRANSFER: Seam[None] = Seam("weight_transfer")
GENERATE: Seam[None] = Seam("generate")

# The driver
CONFIGURE: Seam[Setup] = Seam("configure")
READ_CONFIG: Seam[LaunchConfig] = Seam("read_config")
LOG_METRICS: Seam[LoggedStep | None] = Seam("log_metrics")  # None when the metrics do not end a step

# Where one function stands for several seams, their wrappers nest in this order, from the innermost outwards.
NESTING: tuple[Seam[Any], ...] = (
    *(COLLECTIVE, BARRIER),
    *(UPDATE, LOG_PROB, PASS, PACKED_PASS, END_STEP),  # a step ends once its work has been timed
    WEIGHT_SYNC,
    *(MICRO_BATCH, LOGITS),
    *(SPLIT, BUDGET),  # rows are packed to the budget that autotune has chosen
    *(CONFIGURE, READ_CONFIG),  # the rules see the config before any patch has changed it
)
