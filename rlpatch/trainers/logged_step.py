"""Both trainers end a step by logging one dict, with their own timers under a prefix."""

from collections.abc import Callable
from dataclasses import dataclass

from rlpatch.core import UpstreamCall
from rlpatch.seams import LoggedStep, TrainerTimer


@dataclass(frozen=True)
class TimerNames:
    """How a trainer names its own timers in the metrics that it logs."""

    prefix: str
    rollout: str
    validation: str  # runs after the step's own timer has stopped
    other_pauses: tuple[str, ...]  # saves, and other long work that only some steps have

    def starting(self, name: object, owner: object) -> TrainerTimer:
        """Return the facts about a timer of this name that is about to start."""
        return TrainerTimer(str(name), name == "step", name == self.validation or name in self.other_pauses, owner)


def step_reader(names: TimerNames) -> Callable[[UpstreamCall], LoggedStep | None]:
    """Return a site's `read` function for a trainer's `log(data, step)`."""

    def read(call: UpstreamCall) -> LoggedStep | None:
        data = call.argument("data")
        timers = {
            key.removeprefix(names.prefix): float(value)
            for key, value in data.items()
            if isinstance(key, str) and key.startswith(names.prefix)
        }
        if "step" not in timers:
            return None
        return LoggedStep(
            step=int(call.argument("step")),
            seconds=timers.pop("step"),
            seconds_after=timers.get(names.validation, 0.0),
            phases={"rollout" if name == names.rollout else name: seconds for name, seconds in timers.items()},
            metrics={key: value for key, value in data.items() if not str(key).startswith(names.prefix)},
            add_metrics=lambda extra: call.replace("data", {**data, **extra}),
        )

    return read
