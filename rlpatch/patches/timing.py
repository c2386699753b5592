"""Time each phase on each rank, and add the summary to the trainer's own log.

docs/timing.md says what each phase covers.
"""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from typing import Any

from rlpatch import seams
from rlpatch.core import Call, HookPoint, LivePatch, Option, Patch, Site
from rlpatch.seams import LoggedStep, Position
from rlpatch.step_ends import StepCount, after
from rlpatch.telemetry import process_group, recorder
from rlpatch.telemetry.timeline import Activity

Timed = AbstractContextManager[object] | None

TRAINING, LOG_PROB = Activity("train_other"), Activity("log_prob")
FORWARD, BACKWARD = Activity("forward", computing=True), Activity("backward", computing=True)
GRAD_SYNC, GRAD_NORM = Activity("grad_sync", waiting=True), Activity("grad_norm")
LOG_PROB_FORWARD = LOG_PROB._replace(computing=True)


@dataclass
class Progress:
    """Which workers this process has loaded, and where a plain training loop stands."""

    loaded: set[str] = field(default_factory=set)  # roles
    loading: int = 0
    loop_steps: StepCount = field(default_factory=StepCount)
    step_began: float = field(default_factory=time.time)
    preempted: int = 0  # samples, since the engine's last decode step


def _span(activity: Activity) -> Timed:
    return recorder.current().timeline.span(activity)


def phase(activity: Activity) -> Callable[[object], Timed]:
    """Return a handler that times its call as this phase."""
    return lambda _: _span(activity)


def _in_log_prob() -> bool:
    now = recorder.current().timeline.activity
    return now is not None and now.phase == LOG_PROB.phase


def join_group(call: Call[seams.Group, Progress]) -> object:
    """Name this process after its rank, until a model gives it a role."""
    result = call.proceed()
    recorder.current().identify_by_default("worker", call.facts.rank)
    return result


@contextlib.contextmanager
def load_model(call: Call[seams.Rank, Progress]) -> Iterator[None]:
    """Name this process after its roles. It may hold several workers, and a worker may load others inside it."""
    progress = call.state
    progress.loading += 1
    try:
        yield
    finally:
        progress.loading -= 1
    if not progress.loading:
        progress.loaded.add(call.facts.role)
        recorder.current().identify("+".join(sorted(progress.loaded)), asdict(call.facts.position()))


@contextlib.contextmanager
def _counted(count: str, amount: object, *, training: bool) -> Iterator[None]:
    timeline = recorder.current().timeline
    with timeline.span(TRAINING if training else LOG_PROB):
        timeline.count(count if training else f"log_prob_{count}", amount)
        yield


def model_pass(call: Call[seams.Pass, Progress]) -> Timed:
    """Time a pass, and count its tokens."""
    return _counted("tokens", call.facts.tokens, training=call.facts.training)


def schedule(call: Call[seams.Schedule, Progress]) -> Timed:
    """Time a run of Megatron's schedule, and count its micro-batches."""
    return _counted("micro_batches", call.facts.micro_batches, training=call.facts.training)


def forward(_: object) -> Timed:
    """Time one model chunk's forward pass on one micro-batch."""
    return _span(LOG_PROB_FORWARD if _in_log_prob() else FORWARD)


def micro_batch(call: Call[None, Progress]) -> Timed:
    """Time and count a micro-batch on a backend without a schedule."""
    recorder.current().timeline.count("log_prob_micro_batches" if _in_log_prob() else "micro_batches", 1)
    return forward(call)


def backward(_: object) -> Timed:
    """Time one model chunk's backward pass on one micro-batch."""
    return _span(BACKWARD)


def autograd(_: object) -> Timed:
    """Time a backward pass that an update runs outside Megatron's schedule."""
    timeline = recorder.current().timeline
    return timeline.span(BACKWARD) if timeline.activity == TRAINING else None


def pipeline(_: object) -> Timed:
    """Time the wait for another pipeline stage."""
    return _span(Activity("log_prob" if _in_log_prob() else "pipeline", waiting=True))


def barrier(call: Call[None, Progress]) -> Timed:
    """Count a blocking collective as waiting, within the current phase."""
    timeline = recorder.current().timeline
    now = timeline.activity
    # Inside the model there are several collectives for each layer: too many to time.
    if now is None or now.computing or now.waiting or call.argument("async_op"):
        return None
    return timeline.span(Activity(now.phase, waiting=True))


def grad_sync(_: object) -> Timed:
    """Time the wait for the gradients to be reduced."""
    return _span(GRAD_SYNC)


def grad_norm(_: object) -> Timed:
    """Time the computing and clipping of the gradient norm."""
    return _span(GRAD_NORM)


def rollout(call: Call[str, Progress]) -> Timed:
    """Time a call to the rollout engine. Several may run at once, so it has a timer and is not on the timeline."""
    return recorder.current().timer(call.facts)


def start_engine(call: Call[str, Progress]) -> object:
    """Have the rollout engine keep its statistics."""
    call.replace(call.facts, True)
    return call.proceed()


def spawn_engine(_: object) -> Timed:
    """Report for the engine processes that this call starts, since they are not Ray's."""
    return recorder.current().reporting_for_children()


def preempt(call: Call[None, Progress]) -> None:
    """Count a sample that loses its place in the engine's cache."""
    call.state.preempted += 1


def note_decode_step(call: Call[seams.DecodeStep | None, Progress]) -> None:
    """Pass the engine's statistics on. The reporter's thread adds them up."""
    if reading := call.facts:
        if call.state.preempted:
            reading, call.state.preempted = reading._replace(preempted=call.state.preempted), 0
        recorder.current().decode_step(reading)


def cleanup(_: object) -> Timed:
    """Time a flush of the device's cache, in a process that holds a model."""
    here = recorder.current()
    return here.timeline.span(Activity("cleanup")) if here.holds_model else None


def trainer_timer(call: Call[seams.TrainerTimer, Progress]) -> None:
    """Follow the driver through its steps, validations and saves, so that only a late step is called a hang."""
    recorder.current().begin_trainer_timer(call.facts)


def log_metrics(call: Call[LoggedStep | None, Progress]) -> object:
    """End the step in the record, and add its summary to the trainer's metrics."""
    step = call.facts
    if step is not None:
        options = call.live.options
        summary = recorder.current().end_step(step, float(options["wait_s"]), float(options["short_step_s"]))
        if summary and options["logger"]:
            step.add_metrics(summary)
    return call.proceed()


def _join_loop() -> None:
    if not recorder.current().holds_model:
        recorder.current().identify("trainer", asdict(Position(process_group.rank(), dp=process_group.rank())))


def begin_loop(call: Call[None, Progress]) -> None:
    """Start the first step of a training loop that is neither verl's nor SkyRL's."""
    _join_loop()
    call.state.step_began = time.time()


def end_loop_step(live: LivePatch[Progress], source: Hashable = None) -> None:
    """Record a step of such a loop."""
    progress = live.state
    if progress.loop_steps.advances(source):
        _join_loop()
        recorder.current().end_loop_step(progress.loop_steps.step, progress.step_began, leads=process_group.rank() == 0)
        progress.step_began = time.time()


def start(live: LivePatch[Progress]) -> None:
    """Start this process's recorder."""
    recorder.current().start(device_events=bool(live.options["device_events"]))


C10D = "torch.distributed.distributed_c10d"
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
P2P = "megatron.core.pipeline_parallel.p2p_communication"
TIMED_FUNCTIONS: dict[HookPoint, Callable[[Call[Any, Progress]], Timed]] = {
    Site(f"{SCHEDULES}:forward_step", takes="forward_step_func model"): forward,
    Site(f"{SCHEDULES}:backward_step", takes="input_tensor output_tensor"): backward,
    Site("torch.autograd:backward"): autograd,
    Site(f"{P2P}:_communicate", "<0.14", "recv_prev recv_next"): pipeline,
    Site(f"{P2P}:P2PCommunicator._communicate", ">=0.14", "recv_prev recv_next"): pipeline,
    # Not the other collectives: a weight sync makes several of those for each parameter, and they are its work.
    Site(f"{C10D}:barrier", takes="async_op"): barrier,
    Site(f"{C10D}:all_reduce", takes="async_op"): barrier,
    Site("megatron.core.distributed.finalize_model_grads:finalize_model_grads", takes="model"): grad_sync,
    Site("megatron.core.optimizer.clip_grads:get_grad_norm_fp32", takes="grads_for_norm"): grad_norm,
    Site("megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32", takes="parameters"): grad_norm,
    Site("torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.clip_grad_norm_"): grad_norm,
    Site("verl.utils.fsdp_utils:fsdp2_clip_grad_norm_", takes="parameters"): grad_norm,
    Site("torch.cuda.memory:empty_cache"): cleanup,
    Site("verl.utils.memory_utils:aggressive_empty_cache", ">=0.6"): cleanup,
}

PATCH = Patch(
    "timing",
    "Each rank reports its phases to a Ray actor, which writes the run record",
    options={
        "logger": Option(True, "add rlpatch/* to the trainer's own metrics"),
        "device_events": Option(True, "time with CUDA events on a GPU; false uses the host's clock"),
        "wait_s": Option(1.0, "the longest the driver waits for a step's summary"),
        "short_step_s": Option(3.0, "a shorter step does not wait, and logs the summary of the step before"),
        "diagnose": Option(True, "warn of faults during training"),
        "hang_s": Option(120.0, "the least time after which a step is called a hang; 0 never does"),
        "hang_factor": Option(3.0, "a hang also takes this many times the longest recent step", minimum=1),
        "hang_pause_s": Option(7200.0, "the limit for start-up, the first step, a validation or a save"),
    },
    wraps={
        **seams.JOIN_GROUP.to(join_group),
        **seams.LOG_METRICS.to(log_metrics),
        **seams.START_ENGINE.to(start_engine),
    },
    around={
        **TIMED_FUNCTIONS,
        **seams.LOAD_MODEL.to(load_model),
        **seams.UPDATE.to(phase(TRAINING)),
        **seams.LOG_PROB.to(phase(LOG_PROB)),
        **seams.PASS.to(model_pass),
        **seams.SCHEDULE.to(schedule),
        **seams.MICRO_BATCH.to(micro_batch),
        **seams.OPTIMIZER.to(phase(Activity("optimizer"))),
        **seams.WEIGHT_SYNC.to(phase(Activity("weight_sync"))),
        **seams.OFFLOAD.to(phase(Activity("offload"))),
        **seams.CHECKPOINT.to(phase(Activity("checkpoint"))),
        **seams.ROLLOUT.to(rollout),
        **seams.SPAWN_ENGINE.to(spawn_engine),
        **seams.DECODE_STEP.to(after(note_decode_step)),
        **seams.PREEMPT.to(preempt),
        **seams.TRAINER_TIMER.to(trainer_timer),
        **seams.BEGIN_LOOP.to(after(begin_loop)),
        **seams.END_LOOP_STEP.to(after(lambda call: end_loop_step(call.live, seams.END_LOOP_STEP))),
    },
    state=Progress,
    start=start,
    stop=lambda _: recorder.current().stop(),
    on_step=end_loop_step,
)
