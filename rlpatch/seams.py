"""The places in a training job that patches attach to, and what a patch may know at each.

A seam means the same in every trainer and release. `rlpatch.trainers` maps it to upstream's functions.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlpatch.core import Seam, Site
from rlpatch.job import Job
from rlpatch.planning.regrouping import Outline, Pipeline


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
    is_random: Callable[[], bool] = lambda: False  # whether it then draws random numbers in training, as for dropout
    trials: "Callable[[], Trials | None]" = lambda: None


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


class Trials(Protocol):
    """A trained model, for runs that must leave no trace."""

    @property
    def obstacle(self) -> str | None: ...

    def gradients(self) -> Iterable[Any]:
        """This rank's part of them, as the optimizer is about to step."""

    def saved_buffers(self) -> Callable[[], None]:
        """Gives what puts them back."""

    def saved_random_state(self) -> Callable[[], None]: ...

    def without_own_overlap(self) -> AbstractContextManager[None]: ...

    def rounding_otherwise(self, seed: int) -> AbstractContextManager[None]: ...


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
    prompts: Callable[[], list[str]] | None = None  # names each row's prompt, if the trainer scatters them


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
    switch: str = ""  # the setting that turns the budget on, if it is off


@dataclass(frozen=True)
class Padding:
    """What the trainer adds to a micro-batch. `planning.padding.PaddedRows` explains each field."""

    alignment: int = 1
    total_multiple: int = 1
    rectangular: bool = False
    least_width: int = 0
    filler_rows: bool = False


@dataclass
class Row:
    """One row of a micro-batch, with all that it needs to join another on any rank."""

    fields: dict[str, Any]
    origin: dict[str, Any]  # what stock's micro-batch held for all its rows, and the weights that it gave this one
    stands_for: float = 1.0  # in logged means, if it is one of a sample of dead rows


class Format(Protocol):
    """How one kind of worker keeps its micro-batches and their results."""

    def outline(self, micro_batch: Any) -> list[Outline]: ...

    def tokens(self, micro_batch: Any) -> list[Any]:
        """Each row's ids, without padding, as a numpy array. Rows with other images get other ids."""

    def log_probs(self, output: Any, result: Any, micro_batch: Any) -> list[Any]:
        """Of each row's scored tokens, from what its loss function was given and returned."""

    def counted_tokens(self, micro_batch: Any) -> int:
        """What its loss function tells Megatron under `calculate_per_token_loss`."""

    def split(self, micro_batch: Any, count: int) -> list[Row]:
        """`count` is the number of micro-batches that stock has made."""

    def join(self, rows: list[Row], count: int, is_whole: bool, like: Any) -> Any:
        """One of `count` micro-batches. `like` is one that stock has made on this rank."""

    def weighing(self, rows: list[Row], count: int) -> AbstractContextManager[object]:
        """Inside, the loss gives each of these rows the weight that it had in stock's micro-batch."""

    def by_row(self, result: Any, rows: int) -> list[Any]:
        """What each row's own rank must get back from a micro-batch's result."""

    def as_stock(self, results: list[Any], by_row: list[list[Any]], share: float) -> list[Any]:
        """The results that stock's micro-batches would have had. `by_row` has None for a row that was left out.

        `share` of the tokens that the loss counts were computed.
        """


@dataclass(frozen=True)
class Packing:
    """A pass whose rows may be split by a token budget."""

    job: Job
    padding: Padding = Padding()
    budget: BudgetSetting | None = None
    format: Format | None = None  # None if its micro-batches must stay as the trainer makes them
    tokens: int | None = None  # the budget as configured; None if micro-batches are set by rows
    training: bool = False
    model: "SharableModel | None" = None


class SharableModel(Protocol):
    @property
    def key(self) -> Hashable:
        """The same in every pass through this model."""

    @property
    def obstacle(self) -> str | None:
        """What in the loaded model keeps its rows from sharing tokens."""

    @property
    def shared_memory(self) -> float:
        """The activations of a token that is not computed, against those of any other."""

    @property
    def logits_are_watched(self) -> bool:
        """Whether a hook that is not rlpatch's gets them, on this rank."""

    @property
    def is_16_bit(self) -> bool: ...

    @property
    def context_ranks(self) -> int:
        """That each row is split among, so that equal tokens may not meet."""

    def sharer(self, padding: Padding, scorer: "Scorer | None", shared_memory: float) -> "Sharer":
        """`shared_memory` is the largest of any rank, since all must share or not alike."""


class Batch(Protocol):
    """The rows of one training step, in the driver, before their old log-probs are computed or as they are trained."""

    @property
    def job(self) -> Job: ...

    @property
    def lengths(self) -> list[int]: ...

    @property
    def unit(self) -> int:
        """The workers take only a multiple of this many rows."""

    def ask_workers(self, question: Callable[[object], Any]) -> list[Any]:
        """Its answers in the processes that hold the policy. It is given the worker."""

    def score_only(self, rows: list[int]) -> object:
        """Run the log-prob call on these rows, and return its result with NaN for the others."""

    def steps(self) -> list[list[int]]:
        """The rows of each optimizer step."""

    def liveness(self) -> tuple[list[bool], list[int]]:
        """Whether each row has an advantage, and its tokens that the loss counts."""

    def unscored(self) -> list[bool]:
        """Whether each row's old log-probs are NaN."""

    def score_now(self, rows: list[int]) -> None:
        """Compute these rows' old log-probs, and put them in the batch."""

    def proceed(self, metrics: Mapping[str, float]) -> object:
        """Run the call, with the batch as it now is, and add to the trainer's metrics."""


class Trial(Protocol):
    """A batch that is about to be trained on, in the driver. An order says which row to put at each position."""

    @property
    def job(self) -> Job: ...

    def ask_workers(self, question: Callable[[object], Any]) -> list[Any]: ...

    def ask_all(self, question: Callable[[object], Any]) -> list[Any]:
        """Also the processes that hold the reference model."""

    def train_on_copy(self, order: list[int] | None) -> None:
        """Compute its log-probs again, and update the policy. The batch and the trainer's metrics stay as they are."""

    def score_again(self, order: list[int] | None) -> None:
        """Compute its log-probs again, for the real update."""


@dataclass(frozen=True)
class Driver:
    """The trainer, as it begins to work on a batch."""

    notes: Mapping[str, Any]
    drop_reference: Callable[[], None]
    # Before verl 0.7, the seams of a batch are attributes of an object. This wraps them with the function.
    wrap_late: "Callable[[Callable[[Seam[Any], Site[Any], Callable[..., Any]], Callable[..., Any]]], None]"


@dataclass(frozen=True)
class MicroBatches:
    """Megatron's schedule is about to run the micro-batches that the trainer has made."""

    stock: list[Any]
    pipeline: Pipeline
    peers: Any  # the DP ranks, as a process group on the host; None if there is no such group
    # Runs the schedule on other micro-batches. The function is given each one's number and loss function.
    run: Callable[[list[Any], Callable[[int, Callable[..., Any]], Callable[..., Any]]], list[Any]]
    run_telling: Callable[[Callable[[Any], None]], list[Any]]  # runs stock's, and tells the function each as it begins
    # Runs one micro-batch forward, with both those functions. The call itself is still to be made.
    probe: Callable[[Any, Callable[[Any], None], Callable[[int, Callable[..., Any]], Callable[..., Any]]], None]


class Sharer(Protocol):
    """Makes a model compute once what the rows of a micro-batch have in common."""

    tokens: int  # that it has been given
    computed: int
    misfits: int  # micro-batches that were not laid out as foreseen, and so shared nothing

    def attached(self) -> AbstractContextManager[object]: ...

    def expect(self, rows: list[Any] | None, scored: list[int]) -> None:
        """The next micro-batch. Nothing is shared without its rows, and the head sees all if `scored` is empty."""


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
SCHEDULE: Seam[Schedule] = Seam("schedule")
FORWARD: Seam[None] = Seam("forward")  # one model chunk on one micro-batch
MICRO_BATCH: Seam[None] = Seam("micro_batch")  # the whole model on one micro-batch, where there is no schedule
BACKWARD: Seam[None] = Seam("backward")
PIPELINE: Seam[None] = Seam("pipeline")
GRAD_SYNC: Seam[None] = Seam("grad_sync")
GRAD_NORM: Seam[None] = Seam("grad_norm")
OPTIMIZER: Seam[Callable[[], None] | None] = Seam("optimizer")  # gives what readies new weights to be gathered
PREPARE_GRADIENTS: Seam[None] = Seam("prepare_gradients")  # every optimizer step begins so, even a trainer's own
LEARNING_RATE: Seam[None] = Seam("learning_rate")  # its schedule moves on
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
DEAL: Seam[Deal | None] = Seam("deal")  # None for a batch that is not dealt to training ranks
PACKED_PASS: Seam[Packing] = Seam("packed_pass")  # the call inside which SPLIT happens
SPLIT: Seam[Split | None] = Seam("split")  # None where rows must stay in groups
BUDGET: Seam[Budget | None] = Seam("budget")  # likewise
REGROUP: Seam[MicroBatches] = Seam("regroup")  # inside PACKED_PASS, once the trainer has split its rows
REBUDGET: Seam[MicroBatches] = Seam("rebudget")  # just before that
SHARE: Seam[MicroBatches] = Seam("share")  # just after it
PARTITION: Seam[Callable[[], None]] = Seam("partition")  # verl's planner; gives what makes its costs plain numbers

# Old log-probs
BEGIN_BATCH: Seam[Driver] = Seam("begin_batch")
OLD_LOG_PROBS: Seam[Batch | None] = Seam("old_log_probs")  # None for another model's pass
MEND_ROWS: Seam[Callable[[], object]] = Seam("mend_rows")  # fails on a single row; gives what runs it so that it works
MISMATCH: Seam[Callable[[], object]] = Seam("mismatch")  # against the rollout's; gives what runs it on the scored rows
UPDATE_POLICY: Seam[Batch] = Seam("update_policy")
TRIAL: Seam[Trial | None] = Seam("trial")  # just before that; None for a critic's update
# Gives what runs the call so that the loss takes its old log-probs from a function of the old, the new and the live.
POLICY_LOSS: Seam[Callable[[Callable[[Any, Any, Callable[[], Any]], Any]], object]] = Seam("policy_loss")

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
    *(UPDATE, LOG_PROB, POLICY_LOSS, PASS, PACKED_PASS, END_STEP),  # a step ends once its work has been timed
    WEIGHT_SYNC,
    *(MICRO_BATCH, LOGITS),
    *(SPLIT, BUDGET),  # rows are packed to the budget that autotune has chosen
    *(SCHEDULE, SHARE, REGROUP, REBUDGET),
    *(DEAL, BEGIN_BATCH, OLD_LOG_PROBS, UPDATE_POLICY, TRIAL),
    *(CONFIGURE, READ_CONFIG),  # the rules see the config before any patch has changed it
)
