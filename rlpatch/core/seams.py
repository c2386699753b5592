"""The places in a training job that patches attach to, and what a patch may know at each.

A seam means the same in every trainer and release. `rlpatch.trainers` maps it to upstream's functions.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


class Seam(enum.Enum):
    """Where a comment names a class, that is the type of `Call.facts`."""

    # Ray
    CONNECT = enum.auto()  # Connection
    DISCONNECT = enum.auto()
    CONNECT_CLIENT = enum.auto()
    SUBMIT_JOB = enum.auto()  # Submission

    # torch
    JOIN_GROUP = enum.auto()  # Group
    COLLECTIVE = enum.auto()  # str: the argument that holds the tensor or tensors written in place
    MEET = enum.auto()  # a collective at which ranks wait for one another; bool: whether the call blocks
    AUTOGRAD = enum.auto()

    # A training rank
    LOAD_MODEL = enum.auto()  # Rank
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
    OPTIMIZER = enum.auto()
    WEIGHT_SYNC = enum.auto()
    OFFLOAD = enum.auto()
    CLEANUP = enum.auto()
    CHECKPOINT = enum.auto()

    # The trainer's adapter for vLLM or SGLang
    ROLLOUT_WAKE = enum.auto()
    ROLLOUT_SLEEP = enum.auto()
    WEIGHT_TRANSFER = enum.auto()
    GENERATE = enum.auto()

    # The driver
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


@dataclass(frozen=True)
class Schedule:
    training: bool
    micro_batches: int


@dataclass(frozen=True)
class LoggedStep:
    step: int
    seconds: float  # the trainer's own figure for the step
    seconds_after: float  # timed work between the end of the step and its logging: validation
    phases: Mapping[str, float]
    metrics: Mapping[str, Any]
    add_metrics: Callable[[Mapping[str, float]], None] = field(repr=False)
