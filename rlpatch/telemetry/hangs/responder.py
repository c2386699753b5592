"""A process's side of the watch for hangs. The reporter's thread does all of it but `begin_timer`."""

import math
import time
import weakref
from collections.abc import Callable, Mapping

from rlpatch.seams import TrainerTimer
from rlpatch.telemetry.hangs import phase_note, stacks
from rlpatch.telemetry.hangs.protocol import Answer, CheckIn, Request, Stage, Whereabouts
from rlpatch.telemetry.timeline import Timeline
from rlpatch.telemetry.timers import Timer

# The modules of blocking collectives, only some of which the timeline marks as waiting, and of `ray.get`.
WAITS_FOR_OTHERS = ("torch.distributed.distributed_c10d:", "ray._private.worker:")


class Responder:
    """Checks in when the watchdog has asked for that or the driver's stage has changed, and answers its questions."""

    def __init__(self, process: str, timeline: Callable[[], Timeline], timers: Mapping[str, Timer]) -> None:
        self._process, self._timeline, self._timers = process, timeline, timers
        self._trainer_timers: dict[str, tuple[Stage, weakref.ref[object]]] = {}  # by name, the latest last
        self._driver: stacks.Caller | None = None
        self._reported_stage = Stage.OUTSIDE
        self._request: Request | None = None
        self._due_at = -math.inf  # the watchdog can only miss a process that it has heard from

    def begin_timer(self, timer: TrainerTimer) -> None:
        """Count one of the trainer's own timers as running, from now until the trainer lets go of it."""
        stage = Stage.PAUSE if timer.is_pause else Stage.STEP if timer.is_step else Stage.OUTSIDE
        if stage is not Stage.OUTSIDE:
            self._driver = stacks.current_caller()
        if self._driver:  # ranks and agent loops use the same timers
            self._trainer_timers.pop(timer.name, None)
            self._trainer_timers[timer.name] = stage, weakref.ref(timer.owner)

    def is_due(self) -> bool:
        """Return whether a delivery must go out, even an empty one."""
        has_moved = self._request is not None and self._stage() is not self._reported_stage
        return has_moved or time.monotonic() >= self._due_at

    def check_in(self) -> CheckIn:
        """Return what goes with the next delivery."""
        self._reported_stage = self._stage()
        answer = self._answer(self._request) if self._request and self._request.wants_answer else None
        return CheckIn(self._process, self._reported_stage, self._timeline().note.address, answer)

    def hear(self, request: Request | None) -> None:
        """Take note of the watchdog's reply, which is None if the job has no watchdog."""
        self._request = request
        self._due_at = time.monotonic() + request.after_s if request else math.inf

    def _running_timers(self) -> dict[str, Stage]:
        return {name: stage for name, (stage, owner) in self._trainer_timers.copy().items() if owner() is not None}

    def _stage(self) -> Stage:
        return Stage.foremost(self._running_timers().values())

    def _answer(self, request: Request) -> Answer:
        try:
            seen = {name: phase_note.read(name, address) for name, address in request.neighbours.items()}
            return Answer(self._whereabouts(), {name: place for name, place in seen.items() if place})
        except Exception:  # the training thread may change what is being read, and the record must go on
            return Answer(Whereabouts("working"))

    def _whereabouts(self) -> Whereabouts:
        timeline = self._timeline()
        if activity := timeline.activity:
            phase, stack = activity.phase, stacks.stack_of(timeline.caller)
        else:
            names = [*self._running_timers(), *(name for name, timer in list(self._timers.items()) if timer.is_open)]
            phase, stack = names[-1] if names else "", stacks.stack_of(self._driver)
        if (activity and activity.waiting) or (stack and stack[0].startswith(WAITS_FOR_OTHERS)):
            return Whereabouts("waiting", phase, stack)
        return Whereabouts("working" if phase or stack else "idle", phase, stack)
