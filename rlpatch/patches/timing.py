"""Time each phase on each rank, and add the summary to the trainer's own log.

docs/timing.md says what each phase covers.
"""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field

from rlpatch import seams
from rlpatch.core import Call, LivePatch, Option, Patch
from rlpatch.seams import LoggedStep, Position
from rlpatch.step_ends import StepCount, after
from rlpatch.telemetry import process_group, recorder
from rlpatch.telemetry.timeline import Activity

Timed = AbstractContextManager[object] | None

TRAINING, LOG_PROB = Activity("train_other"), Activity("log_prob")
FORWARD, BACKWARD = Activity("forward", computing=True), Activity("backward", computing=True)
LOG_PROB_FORWARD = LOG_PROB._replace(computing=True)


@dataclass
class Progress:
    loaded: set[str] = field(default_factory=set)  # roles
    loading: int = 0
    loop_steps: StepCount = field(default_factory=StepCount)
    step_began: float = field(default_factory=time.time)


def phase(activity: Activity) -> Callable[[object], Timed]:
    return lambda _: recorder.current().timeline.span(activity)


def timer(name: str) -> Callable[[object], Timed]:
    return lambda _: recorder.current().timer(name)


def _in_log_prob() -> bool:
    now = recorder.current().timeline.activity
    return now is not None and now.phase == LOG_PROB.phase


def join_group(call: Call[seams.Group, Progress]) -> object:
    result = call.proceed()
    recorder.current().identify_by_default("worker", call.facts.rank)
    return result


@contextlib.contextmanager
def load_model(call: Call[seams.Rank, Progress]) -> Iterator[None]:
    """A process may hold several workers, and a worker may load others inside it."""
    roles = call.state
    roles.loading += 1
    try:
        yield
    finally:
        roles.loading -= 1
    if not roles.loading:
        roles.loaded.add(call.facts.role)
        recorder.current().identify("+".join(sorted(roles.loaded)), asdict(call.facts.position()))


@contextlib.contextmanager
def _counted(training: bool, count: str, amount: object) -> Iterator[None]:
    timeline = recorder.current().timeline
    with timeline.span(TRAINING if training else LOG_PROB):
        timeline.count(count if training else f"log_prob_{count}", amount)
        yield


def model_pass(call: Call[seams.Pass, Progress]) -> Timed:
    return _counted(call.facts.training, "tokens", call.facts.tokens)


def schedule(call: Call[seams.Schedule, Progress]) -> Timed:
    return _counted(call.facts.training, "micro_batches", call.facts.micro_batches)


def forward(_: object) -> Timed:
    return recorder.current().timeline.span(LOG_PROB_FORWARD if _in_log_prob() else FORWARD)


def micro_batch(call: Call[None, Progress]) -> Timed:
    recorder.current().timeline.count("log_prob_micro_batches" if _in_log_prob() else "micro_batches", 1)
    return forward(call)


def autograd(_: object) -> Timed:
    timeline = recorder.current().timeline
    return timeline.span(BACKWARD) if timeline.activity == TRAINING else None


def pipeline(_: object) -> Timed:
    return recorder.current().timeline.span(Activity("log_prob" if _in_log_prob() else "pipeline", waiting=True))


def barrier(call: Call[bool, Progress]) -> Timed:
    timeline = recorder.current().timeline
    now = timeline.activity
    # Inside the model there are several collectives for each layer: too many to time.
    if now is None or now.computing or now.waiting or not call.facts:
        return None
    return timeline.span(Activity(now.phase, waiting=True))


def cleanup(_: object) -> Timed:
    here = recorder.current()
    return here.timeline.span(Activity("cleanup")) if here.holds_model else None


def log_metrics(call: Call[LoggedStep | None, Progress]) -> object:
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
    _join_loop()
    call.state.step_began = time.time()


def end_loop_step(live: LivePatch[Progress], source: Hashable = None) -> None:
    progress = live.state
    if progress.loop_steps.advances(source):
        _join_loop()
        recorder.current().end_loop_step(progress.loop_steps.step, progress.step_began, leads=process_group.rank() == 0)
        progress.step_began = time.time()


def start(live: LivePatch[Progress]) -> None:
    recorder.current().start(device_events=bool(live.options["device_events"]))


PATCH = Patch(
    "timing",
    "Each rank reports its phases to a Ray actor, which writes the run record",
    options={
        "logger": Option(True, "add rlpatch/* to the trainer's own metrics"),
        "device_events": Option(True, "time with CUDA events on a GPU; false uses the host's clock"),
        "wait_s": Option(1.0, "the longest the driver waits for a step's summary"),
        "short_step_s": Option(3.0, "a shorter step does not wait, and logs the summary of the step before"),
        "diagnose": Option(True, "warn of faults during training"),
    },
    wraps={**seams.JOIN_GROUP.to(join_group), **seams.LOG_METRICS.to(log_metrics)},
    around={
        **seams.LOAD_MODEL.to(load_model),
        **seams.UPDATE.to(phase(TRAINING)),
        **seams.LOG_PROB.to(phase(LOG_PROB)),
        **seams.PASS.to(model_pass),
        **seams.SCHEDULE.to(schedule),
        **seams.FORWARD.to(forward),
        **seams.MICRO_BATCH.to(micro_batch),
        **seams.BACKWARD.to(phase(BACKWARD)),
        **seams.AUTOGRAD.to(autograd),
        **seams.PIPELINE.to(pipeline),
        **seams.BARRIER.to(barrier),
        **seams.GRAD_SYNC.to(phase(Activity("grad_sync", waiting=True))),
        **seams.GRAD_NORM.to(phase(Activity("grad_norm"))),
        **seams.OPTIMIZER.to(phase(Activity("optimizer"))),
        **seams.WEIGHT_SYNC.to(phase(Activity("weight_sync"))),
        **seams.OFFLOAD.to(phase(Activity("offload"))),
        **seams.CHECKPOINT.to(phase(Activity("checkpoint"))),
        **seams.CLEANUP.to(cleanup),
        **seams.ROLLOUT_WAKE.to(timer("rollout_wake")),
        **seams.ROLLOUT_SLEEP.to(timer("rollout_sleep")),
        **seams.WEIGHT_TRANSFER.to(timer("weight_transfer")),
        **seams.GENERATE.to(timer("generate")),
        **seams.BEGIN_LOOP.to(after(begin_loop)),
        **seams.END_LOOP_STEP.to(after(lambda call: end_loop_step(call.live, seams.END_LOOP_STEP))),
    },
    state=Progress,
    start=start,
    stop=lambda _: recorder.current().stop(),
    on_step=end_loop_step,
)
