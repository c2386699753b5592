"""Make what is saved resumable, and make a resumed job go on where it stopped. The files keep stock's format.

Why: a load without the optimizer's state leaves its master weights at the base model, and the first step copies those
back (NVIDIA/Megatron-LM#174). A load with the CPU optimizer overwrites the loaded weights, and restarts Adam's step
count (NVIDIA/Megatron-LM#1842). verl never finalizes an asynchronous save (volcengine/verl#8000). SkyRL names one the
latest, and deletes older ones, before it is whole (NovaSky-AI/SkyRL#2145).
Remove when: every supported release does these things itself.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from rlpatch import seams
from rlpatch.core import Call, CannotTell, Decision, LivePatch, NotNeeded, Options, Outcome, Patch
from rlpatch.core.hook import wrap_attribute
from rlpatch.core.messages import warn_once, warn_once_for_job
from rlpatch.job import Job
from rlpatch.patches.checkpoint import optimizer_state

NAMES_ONLY_WHOLE_SAVES = (
    "checkpoint finalizes each asynchronous save before it is named the latest and older ones are deleted. "
    "Stock does not, so a job that is killed could have had nothing to resume from"
)


@dataclass
class Checkpoints:
    """The save that the driver has yet to publish, and what has been put right in this process."""

    pending: seams.AsyncSave | None = None
    is_in_loop: bool = False
    published: int = 0
    corrected: set[str] = field(default_factory=set)


def decide(job: Job, _: Options) -> Decision:
    """Return whether a job's checkpoints are Megatron's. Whether it will resume depends on its folder."""
    if not job.megatron:
        return NotNeeded("it is for Megatron's checkpoints")
    return CannotTell("it acts when the job resumes, or saves asynchronously")


def load(call: Call[seams.Load | None, Checkpoints]) -> object:
    """Load the checkpoint, and then bring every copy of the weights and the step count in line with it."""
    if call.facts is None:
        return call.proceed()
    with optimizer_state.loading_fp32_weights(), optimizer_state.loading_reshardable_state():
        result = call.proceed()
    if stale := optimizer_state.restore(call.facts.optimizer, has_loaded_state=call.facts.has_optimizer_state):
        call.state.corrected.update(stale)
        text = f"checkpoint has restored {' and '.join(stale)}, which stock's load loses"
        warn_once_for_job("checkpoint load", f"{text}, so this job's results differ from stock's")
    return result


def write(call: Call[seams.Write | None, Checkpoints]) -> object:
    """Run a worker's asynchronous save in a way that can be finalized, if every rank will."""
    if call.facts is None:
        return call.proceed()
    with call.commit():
        return call.facts()


def watch_loop(call: Call[seams.Loop, Checkpoints]) -> object:
    """Wrap the loop of a trainer that saves asynchronously. It may be a subclass's own, so no site can name it."""
    result = call.proceed()
    if loop := call.facts():
        wrap_attribute(call.live, seams.TRAINING_LOOP, *loop)
    return result


class _Loop:
    """Publishes the last save as the training loop returns. After an error the workers may be gone, so it does not."""

    def __init__(self, call: Call[None, Checkpoints]) -> None:
        self._call, self._is_nested = call, call.state.is_in_loop

    def __enter__(self) -> None:
        self._call.state.is_in_loop = True

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._call.state.is_in_loop = self._is_nested
        if error is None:
            _publish(self._call, wait=True)


def save(call: Call[seams.AsyncSave | None, Checkpoints]) -> object:
    """Start a save, and hold back its naming and the deletion of older ones."""
    if (started := call.facts) is None:
        return call.proceed()
    _publish(call, wait=True)
    with call.no_fallback(), started.holding_back():
        result = call.proceed()
    call.state.pending = started
    if not call.state.is_in_loop:  # nothing says that the driver will come by again
        _publish(call, wait=True)
    return result


def before_update(call: Call[bool, Checkpoints]) -> object:
    """Publish the last save if it has been written. The workers are idle now, and have had a whole rollout to write."""
    if pending := call.state.pending:
        _publish(call, wait=pending.reads_live_state)
    return call.proceed()


def _publish(call: Call[Any, Checkpoints], *, wait: bool) -> None:
    """Finalize the pending save, and name it the latest. A failed write raises, as it does in a synchronous save."""
    checkpoints = call.state
    with call.collective():
        if checkpoints.pending and checkpoints.pending.finalize(wait=wait):
            whole, checkpoints.pending = checkpoints.pending, None
            whole.publish()
            checkpoints.published += 1
            warn_once("checkpoint save", NAMES_ONLY_WHOLE_SAVES)


def describe(live: LivePatch[Checkpoints], applied: Outcome) -> Outcome:
    """Report what was restored, and how many saves were published."""
    done = [f"restored {stale}" for stale in sorted(live.state.corrected)]
    if live.state.published:
        done.append(f"named {live.state.published} asynchronous saves the latest, each once it was whole")
    if not done:
        return NotNeeded("no load or asynchronous save has needed it so far").outcome(applied.calls)
    return replace(applied, reason="; ".join(done))


PATCH = Patch(
    "checkpoint",
    "A resumed job goes on where it stopped, and an asynchronous save is named the latest only once it is whole",
    wraps={
        **seams.LOAD_CHECKPOINT.to(load),
        **seams.WRITE_CHECKPOINT.to(write),
        **seams.BUILD_TRAINER.to(watch_loop),
        **seams.REQUEST_SAVE.to(save),
        **seams.UPDATE_POLICY.to(before_update),
    },
    around=seams.TRAINING_LOOP.to(_Loop),
    decide=decide,
    state=Checkpoints,
    describe=describe,
    is_collective=True,
)
