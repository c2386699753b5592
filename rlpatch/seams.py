"""The places in a training job that patches attach to, and what a patch may know at each.

A seam means the same in every trainer and release. `rlpatch.trainers` maps it to upstream's functions.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlpatch.batching import interfaces
from rlpatch.core import Seam, Site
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
    final_logs: Callable[[str], str]  # waits for the job with this id to end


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
    notes: Mapping[str, Any] = field(default_factory=dict)  # from the driver: see `Setup.note`
    replicas: "Callable[[], Replicas | None]" = lambda: None  # the policy, once it has loaded


@dataclass(frozen=True)
class Pass:
    """One batch through the model, with a backward pass if `training`."""

    training: bool
    tokens: Any  # an int, or a 0-d tensor that may still be on the device
    modules: Sequence[Any]
    # Inside, these modules give the scorer their logits, where no site of theirs does.
    handing_over: "Callable[[Sequence[Any], Scorer], AbstractContextManager[None]]" = lambda *_: nullcontext()


class Replicas(Protocol):
    """A trained model, and its copies on the other DP ranks."""

    @property
    def overlaps_grad_reduce(self) -> bool: ...

    @property
    def overlaps_param_gather(self) -> bool: ...

    @property
    def has_late_gradients(self) -> bool:
        """Whether an overlapped reduction would start before a delayed weight gradient is in its bucket."""

    def reduce_only_after_last_micro_batch(self) -> None: ...

    def adopt_buckets(self) -> None:
        """They are rlpatch's doing, so optimizer checkpoints must not show them."""

    def reduce_in_order(self) -> None:
        """In adopted buckets, a parameter may then go without a gradient, on any rank and in any step."""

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
    prompts: Callable[[], list[str]]  # names each row's prompt


@dataclass(frozen=True)
class Deal:
    """The driver is about to deal a batch to the DP ranks."""

    job: Job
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


class Batch(Protocol):
    """The samples of one training step, in the driver, as their old log-probs are about to be computed."""

    @property
    def job(self) -> Job: ...

    @property
    def lengths(self) -> list[int]: ...

    @property
    def unit(self) -> int:
        """The workers take only a multiple of this many samples."""

    def unknown_reader(self) -> str | None:
        """Return a function that will see the old log-probs before the update, and is not a known release's."""

    def optimizer_steps(self) -> list[list[int]]:
        """Return the rows of each optimizer step."""

    def ask_workers(self, question: Callable[[object], Any]) -> list[Any]:
        """Return its answers in the processes that hold the policy or the reference model. It is given the worker."""

    def leave_out(self, rows: list[int]) -> "LeftOut":
        """Run the call without these rows, which get placeholders."""


@dataclass(frozen=True)
class LeftOut:
    result: object  # of the call
    # Puts the rows' log-probs and entropy in the batch, and adds the metrics that depend on them, and these others.
    complete: Callable[[Mapping[int, Mapping[str, Any]], Mapping[str, float]], None]
    abandon: Callable[[], None]  # if the update never comes


@dataclass(frozen=True)
class Driver:
    """The trainer, as it begins to work on a batch."""

    notes: Mapping[str, Any]
    drop_reference: Callable[[], None]
    # Before verl 0.7, the seams of a batch are attributes of an object. This wraps them with the function.
    wrap_late: "Callable[[Callable[[Seam[Any], Site[Any], Callable[..., Any]], Callable[..., Any]]], None]"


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
    note: Callable[[str], None] = lambda _: None  # goes to the workers with the config
    notes: Mapping[str, Any] = field(default_factory=dict)  # that the config already has
    drop_unread_reference: Callable[[], None] = lambda: None  # turns off each KL term whose coefficient is zero
    drop_outputs: Callable[[], None] = lambda: None  # turns off loggers, validation, dumps and checkpoints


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
SCHEDULE: Seam[Schedule] = Seam("schedule")  # the batch pipeline may run several for one of the trainer's
WHOLE_SCHEDULE: Seam[Schedule] = Seam("whole_schedule")  # the trainer's own call, around all those
ZERO_GRADIENTS: Seam[int] = Seam("zero_gradients")  # gives the id of the model chunk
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
BUCKET_STATE: Seam[Callable[[], object]] = Seam("bucket_state")  # optimizer state by bucket; gives what runs the call
SWAP_WEIGHTS: Seam[None] = Seam("swap_weights")  # any other reader or replacer of the weights
LOGITS: Seam[Callable[[Scorer], object]] = Seam("logits")  # makes or reshapes logits; gives what runs the call
SCORE: Seam[Callable[[Scorer], object]] = Seam("score")  # turns logits into log-probs or entropy; likewise
END_STEP: Seam[Hashable] = Seam("end_step")  # a call that a worker gets once in each step; gives which worker

# Any other training loop
BEGIN_LOOP: Seam[None] = Seam("begin_loop")
END_LOOP_STEP: Seam[None] = Seam("end_loop_step")

# Planning
DEAL: Seam[Deal] = Seam("deal")
BATCH_PASS: Seam[interfaces.PassContext] = Seam("batch_pass")  # the call inside which the next three happen
SPLIT: Seam[Split | None] = Seam("split")  # None where rows must stay in groups
BUDGET: Seam[Budget | None] = Seam("budget")  # likewise
MICRO_BATCHES: Seam[interfaces.Schedule] = Seam("micro_batches")  # Megatron is about to run those that were made
PARTITION: Seam[Callable[[], None]] = Seam("partition")  # verl's planner; gives what makes its costs plain numbers

# Old log-probs
BEGIN_BATCH: Seam[Driver] = Seam("begin_batch")
OLD_LOG_PROBS: Seam[Batch | None] = Seam("old_log_probs")  # None for another model's pass
MEND_ROWS: Seam[Callable[[], object]] = Seam("mend_rows")  # fails on a single row; gives what runs it so that it works
UPDATE_POLICY: Seam[bool] = Seam("update_policy")  # False for a critic's update
# The driver asks for log-probs. Gives what runs the call so that the workers know if it reads only the responses'.
REQUEST_LOG_PROBS: Seam[Callable[[], object]] = Seam("request_log_probs")

# The trainer's adapter for vLLM or SGLang
ROLLOUT_WAKE: Seam[None] = Seam("rollout_wake")
ROLLOUT_SLEEP: Seam[None] = Seam("rollout_sleep")
WEIGHT_TRANSFER: Seam[None] = Seam("weight_transfer")
GENERATE: Seam[None] = Seam("generate")

# The driver
RUN_ENTRY_POINT: Seam[bool] = Seam("run_entry_point")  # whether the program is a trainer
START_LOGGER: Seam[Callable[[], None]] = Seam("start_logger")  # gives what makes it log to the console alone
CONFIGURE: Seam[Setup | None] = Seam("configure")  # None for a config that has been here before
READ_CONFIG: Seam[LaunchConfig | None] = Seam("read_config")  # likewise
LOG_METRICS: Seam[LoggedStep | None] = Seam("log_metrics")  # None when the metrics do not end a step

# Where one function stands for several seams, their wrappers nest in this order, from the innermost outwards.
NESTING: tuple[Seam[Any], ...] = (
    *(COLLECTIVE, BARRIER),
    *(UPDATE, LOG_PROB, PASS, BATCH_PASS, END_STEP),  # a step ends once its work has been timed
    WEIGHT_SYNC,
    *(MICRO_BATCH, LOGITS),
    *(SPLIT, BUDGET),  # rows are packed to the budget that autotune has chosen
    *(SCHEDULE, MICRO_BATCHES, WHOLE_SCHEDULE),
    *(DEAL, BEGIN_BATCH, REQUEST_LOG_PROBS, OLD_LOG_PROBS),
    *(CONFIGURE, READ_CONFIG),  # the rules see the config before any patch has changed it
)
