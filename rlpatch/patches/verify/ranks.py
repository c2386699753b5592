"""The ranks' side of a trial: a batch is trained on, its gradient is sketched, and nothing is stepped."""

import contextlib
import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlpatch import regrouping, seams
from rlpatch.core import Call
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.hook import running
from rlpatch.telemetry import device, process_group

WATCHERS = ("timing", "gc", "allocator")  # a trial is not one of their steps
REWOUND = ("balance", "pack", "skip", "prefix")  # what these have seen decides what they do next
MARGIN = 1.1


@dataclass(frozen=True)
class Way:
    paused: frozenset[str] = frozenset()
    nudge: int = 0  # the seed by which the rounding falls anew; with 0 it does not


@dataclass(frozen=True)
class Result:
    sketch: list[float] | None = None  # None from a process that holds no policy
    room: float = 0.0  # bytes that would be left at stock's peak, but for its copies of the logits
    tokens: int = 0  # in stock's fullest micro-batch
    acting: frozenset[str] = frozenset()
    is_tuned: bool = False  # autotune has changed a budget


@dataclass
class Trials:
    model: seams.Trials | None = None
    rewind: list[Callable[[], None]] = field(default_factory=list)
    rewind_random: Callable[[], None] = lambda: None
    undo: contextlib.ExitStack | None = None  # set while a trial is under way
    sketch: Any = None
    held: int = 0  # bytes, between passes
    largest: tuple[int, int] = (1, 1)  # micro-batch in training, in tokens: stock's, and as it ran

    def note(self, report: regrouping.Report) -> None:
        sizes = [max(map(max, each.sizes)) for each in (report.stock, report.chosen)]
        self.largest = max(self.largest[0], sizes[0]), max(self.largest[1], sizes[1])


def _here() -> Trials:
    trials: Trials = running["verify"].state.trials
    return trials


def obstacle(_worker: object = None) -> str | None:
    live = running.get("verify")
    if live is None or live.why_off or live.unusable_sites():
        return "it is not in place in the workers"
    return model.obstacle if (model := _here().model) else "it needs Megatron's own DDP"


def _saved_state(name: str) -> Callable[[], None]:
    state = running[name].state
    kept = {key: copy.copy(value) if isinstance(value, dict | list) else value for key, value in vars(state).items()}
    return lambda: vars(state).update(
        {key: copy.copy(value) if isinstance(value, dict | list) else value for key, value in kept.items()}
    )


def begin(way: Way, _worker: object = None) -> None:
    """In the driver too, since some patches act there."""
    trials = _here()
    if trials.undo is not None:
        return
    if not trials.rewind:
        trials.rewind = [lambda: None, *(_saved_state(name) for name in REWOUND if name in running)]
        if trials.model:
            trials.rewind.append(trials.model.saved_buffers())
            trials.rewind_random = trials.model.saved_random_state()
    trials.undo = undo = contextlib.ExitStack()
    # overlap stays, since it also repairs the overlap that users turn on.
    for live in filter(None, map(running.get, {*WATCHERS, *way.paused} - {"overlap"})):
        live.is_paused = True
        undo.callback(setattr, live, "is_paused", False)
    if trials.model:
        trials.sketch = importlib.import_module("rlpatch.ops.sketch").Sketch(process_group.rank())
        hooks = importlib.import_module("torch.optim.optimizer")
        undo.callback(hooks.register_optimizer_step_pre_hook(_refuse_to_step).remove)
        if "overlap" in way.paused:
            undo.enter_context(trials.model.without_own_overlap())
        if way.nudge:
            undo.enter_context(trials.model.rounding_otherwise(way.nudge))


def end(_worker: object = None) -> Result:
    trials = _here()
    outcomes = {name: live.outcome() for name, live in running.items()}
    acting = frozenset(name for name, each in outcomes.items() if each.state.value == "applied")
    is_tuned = any(each.overrides for each in outcomes.values())
    if trials.undo is not None:
        trials.undo.close()
        trials.undo = None
        for rewind in (*trials.rewind, trials.rewind_random):
            rewind()
    sketch, trials.sketch = trials.sketch, None
    return Result(sketch and sketch.sums.tolist(), _room(trials), trials.largest[0], acting, is_tuned)


def _room(trials: Trials) -> float:
    if not (cuda := device.allocator()):
        return float("inf")
    memory, (free, _) = device.counted(), cuda.mem_get_info()
    in_a_pass = max(memory["device_peak"] - trials.held, 0) * max(trials.largest[0] / trials.largest[1], 1)
    return float(free + memory["device_reserved"] - trials.held - MARGIN * in_a_pass)


def finish(turned_off: dict[str, str], _worker: object = None) -> None:
    end()
    _here().rewind, _here().rewind_random = [], lambda: None
    for name, reason in turned_off.items():
        if live := running.get(name):
            live.fail("verify", reason)


def load_model(call: Call[seams.Rank, Any]) -> object:
    result = call.proceed()
    _here().model = call.facts.trials() or _here().model
    return result


def watch_sizes(call: Call[seams.Packing, Any]) -> contextlib.AbstractContextManager[object] | None:
    if _here().undo is None or not call.facts.training:
        return None
    return regrouping.wishing("verify", call.facts, regrouping.Wish(told=_here().note))


def sketch_in_place_of_step(call: Call[object, Any]) -> object:
    return _sketch(call, (True, 0.0, 0))  # it succeeded, with this norm and this many zeros


def sketch_and_refuse_step(call: Call[object, Any]) -> object:
    return _sketch(call, True)  # the gradients overflowed


def _refuse_to_step(*_: object) -> None:
    raise UnsupportedError("this trainer steps its optimizer in a way that verify cannot hold back. Turn verify off.")


def _sketch(call: Call[object, Any], answer: object) -> object:
    trials = _here()
    if trials.undo is None or trials.model is None:
        return call.proceed()
    with call.bound():
        trials.held = device.counted().get("device_allocated", 0)
        for gradient in trials.model.gradients():
            trials.sketch.add(gradient)
        return call.answer(answer)


def hold_schedule(call: Call[None, Any]) -> object:
    return call.proceed() if _here().undo is None else call.answer(None)
