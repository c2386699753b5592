"""Find out whether the trainer's code, or the job's own, keeps anything from one call to the next.

Such code must be called exactly as stock calls it. As each of its functions is entered, `Observer` saves the variables,
attributes and containers that the function names. What the next call changes again is state, and is put back.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType, GeneratorType
from typing import Any

from rlpatch.batching import saved_values
from rlpatch.batching.saved_values import Saved
from rlpatch.core import origins

COLLECTIVES = ("all_", "broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv")
OUTPUT = {"open", "write", "writelines", "send", "sendall"}  # built-in functions
# What these do is either harmless or their own business, so nothing inside them is watched.
UNWATCHED = (
    "importlib",
    "_frozen_importlib",
    "logging",
    "loguru",
    "warnings",
    "linecache",
    "triton",
    "torch._inductor",
)
# The trainers' router replay keeps each micro-batch's routes. The pipeline clears them after every run of its own.
KNOWN_STATE = ("router_replay", "replay_utils")
RANDOM = {
    *("random", "rand", "randn", "rand_like", "randn_like", "randint", "randperm", "bernoulli", "bernoulli_"),
    *("multinomial", "normal_", "uniform_", "dropout"),
}
WRAPPING = ("rlpatch.core.hook", "rlpatch.core.call")
COMMUNICATING = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")


class SideEffectError(BaseException):
    """Stops a call before it does what cannot be undone. The watched code's own `except Exception` lets it pass."""


def _cannot_be_put_back(value: object) -> bool:
    generators = (sys.modules["torch"].Generator, random.Random)
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        generators += (numpy_random.Generator, numpy_random.RandomState)  # type: ignore[assignment]
    return isinstance(value, (itertools.count, itertools.cycle, GeneratorType, *generators))


@dataclass
class Observer:
    """Finds side effects. Watch two or more calls of the same code on different samples, then call `restore`."""

    side_effect: str | None = None  # the first one found, as "FUNCTION does this"
    graph_change: str | None = None  # the first function that put a hook or a node of its own in the autograd graph
    functions: dict[CodeType, str] = field(default_factory=dict)  # all that were watched, with their names
    was_stopped: bool = False
    _first: dict[object, Saved] = field(default_factory=dict)
    _recurring: set[object] = field(default_factory=set)
    _current: dict[object, Saved] = field(default_factory=dict)
    _between_calls: dict[object, Saved] = field(default_factory=dict)  # as the last call left what it changed
    _open: dict[FrameType, dict[object, Saved]] = field(default_factory=dict)  # as each running function found them
    _changed_by: dict[object, str] = field(default_factory=dict)  # a library may also swap something for a while
    _unwatched: FrameType | None = None
    _may_stop: bool = False

    @property
    def randomness(self) -> str | None:
        """Return the first watched function that may draw random numbers, judged by the names that it uses.

        A GPU's generator cannot tell, since attention moves it anyway.
        """
        return next((name for code, name in self.functions.items() if not RANDOM.isdisjoint(code.co_names)), None)

    @property
    def first_own_function(self) -> str | None:
        """Return the first watched function that is not the trainer's."""
        return next((name for name in self.functions.values() if name.partition(".")[0] not in origins.TRAINERS), None)

    @contextlib.contextmanager
    def watching(self, *, may_stop: bool) -> Iterator[None]:
        """Return a context in which one call is watched.

        With `may_stop`, `SideEffectError` is raised before a write to a file, a collective or the like.
        """
        self._current, self._open, self._unwatched, self._may_stop = {}, {}, None, may_stop
        self._forget_temporaries()
        compiler = sys.modules["torch"].compiler
        # A compiled function would hide its calls, and the compiler would trace the observer.
        eager = compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
        profiler = sys.getprofile()
        try:
            with eager:
                sys.setprofile(self._on_event)
                try:
                    yield
                finally:
                    sys.setprofile(profiler if callable(profiler) else None)
        finally:
            self._compare()

    def restore(self) -> None:
        """Put back what lasted from one call to the next, or everything if a call was stopped."""
        for key, saved in self._first.items():
            if key in self._changed_by and (self.was_stopped or key in self._recurring) and saved.has_changed():
                saved.restore()
        self._first, self._current, self._open, self._changed_by, self._recurring = {}, {}, {}, {}, set()
        self._between_calls = {}

    def _forget_temporaries(self) -> None:
        """Let go of what the last call made and dropped. Its activations and logits would stay on the device."""
        while gone := saved_values.abandoned([*self._first.values(), *self._between_calls.values()]):
            for key in [key for key, saved in self._first.items() if id(saved.owner) in gone]:
                del self._first[key]
                self._between_calls.pop(key, None)
                self._changed_by.pop(key, None)
                self._recurring.discard(key)

    def _compare(self) -> None:
        for key, saved in self._current.items():
            if key in self._between_calls and saved.has_changed() and not self._between_calls[key].has_changed():
                # It is as the last call left it. So it was first seen while a context manager had swapped it.
                self._changed_by.pop(key, None)
            elif key in self._first:
                self._recurring.add(key)
                if (function := self._changed_by.get(key)) and saved.has_changed():
                    self.side_effect = self.side_effect or f"{function} keeps state from one call to the next"
        self._first = self._current | self._first
        for key in self._current.keys() & self._changed_by.keys():
            self._between_calls[key] = replace(self._current[key])  # saves it again, as it is now

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._unwatched:
            if event == "return" and frame is self._unwatched:
                self._unwatched = None
        elif event == "call":
            self._on_call(frame)
        elif event == "return" and frame in self._open:
            self._note_changes(frame)
        elif event == "c_call" and getattr(argument, "__name__", "") in OUTPUT and not _prints(argument):
            self._note(_watched_caller(frame, ("torch", "numpy", "ray")), "writes to a file or a socket")

    def _on_call(self, frame: FrameType) -> None:
        module, name = origins.module_of(frame), frame.f_code.co_name
        if module.startswith(UNWATCHED) or any(part in module for part in KNOWN_STATE):
            self._unwatched = frame
        elif not origins.is_library(frame):
            self._save_what_it_names(frame)
        elif module.startswith("ray.") and name == "_remote":
            self._note(_watched_caller(frame, ("ray",)), "calls a Ray actor or task")
        elif module in COMMUNICATING and name.startswith(COLLECTIVES):
            caller = _watched_caller(frame, origins.LIBRARIES - {"rlpatch"} if self._may_stop else ("torch",))
            # A trainer's forward step has its own, among the ranks that work on the same samples.
            if caller and (self._may_stop or origins.package_of(caller) not in origins.TRAINERS):
                self._note(caller, "makes a collective")
        elif module == "torch._tensor" and name == "register_hook":
            if caller := _watched_caller(frame):
                self.graph_change = self.graph_change or origins.name_of(caller)
        elif module == "torch.autograd.function" and name == "apply" and (node := frame.f_locals.get("cls")):
            is_known = node.__module__.partition(".")[0] in origins.LIBRARIES | origins.TRAINERS
            if node.__name__.endswith("AutoScaler") or not is_known:
                self.graph_change = self.graph_change or f"{node.__module__}.{node.__qualname__}"

    def _save_what_it_names(self, frame: FrameType) -> None:
        code = frame.f_code
        self.functions[code] = origins.name_of(frame)
        values = list(frame.f_locals.values()) if code.co_flags & 1 else []  # not a module's or a class's body
        names, variables = frozenset(code.co_names), frame.f_globals
        lasting = [variables[name] for name in names if name in variables]
        lasting += [frame.f_locals[name] for name in code.co_freevars if name in frame.f_locals]
        owners = [value for value in (*lasting, *values) if not saved_values.is_library_module(value)]
        namespaces = filter(None, map(saved_values.attributes_of, owners))
        attributes = [namespace.get(name) for namespace in namespaces for name in names]
        if any(map(_cannot_be_put_back, (*lasting, *attributes))):
            self._note(frame, "draws from a counter or a generator of its own")
        reachable = [
            *(saved_values.save_variable(variables, name) for name in names),
            *saved_values.save_nonlocals(frame),
            *(pair for value in owners for pair in saved_values.save_contents(value, names)),
        ]
        self._open[frame] = dict(reachable)
        for key, saved in reachable:
            self._current.setdefault(key, saved)

    def _note_changes(self, frame: FrameType) -> None:
        for key, saved in self._open.pop(frame).items():
            if key not in self._changed_by and saved.has_changed():
                self._changed_by[key] = origins.name_of(frame)

    def _note(self, frame: FrameType | None, what: str) -> None:
        if frame is not None:
            self.side_effect = self.side_effect or f"{origins.name_of(frame)} {what}"
            if self._may_stop:
                self.was_stopped = True
                for running in list(reversed(self._open)):
                    self._note_changes(running)
                raise SideEffectError


def _prints(method: Any) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return any(getattr(method, "__self__", None) is getattr(stream, "__wrapped__", stream) for stream in streams)


def _watched_caller(frame: FrameType | None, passable: Collection[str] = ("torch",)) -> FrameType | None:
    """Return the watched function that made this call, through the passable libraries and no others."""
    is_in_patch = False  # between a patch's wrapper and the function that it wraps
    while frame is not None and origins.is_library(frame):
        package, module = origins.package_of(frame), origins.module_of(frame)
        if module in WRAPPING:
            is_in_patch = frame.f_code.co_name != "wrapper"
        elif not (is_in_patch or origins.is_standard(package) or package in passable):
            return None
        frame = frame.f_back
    return frame
