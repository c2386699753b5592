"""Find out whether the trainer's code, or the job's own, keeps anything from one call to the next.

Such code must be called exactly as stock calls it. As each of its functions is entered, `Observer` saves the variables,
attributes and containers that the function names. What the next call changes again is state, and is put back.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any

from rlpatch.core import origins

if TYPE_CHECKING:
    from torch import Tensor

DEPTH = 4  # of attributes and containers, from a variable that a function names
MOST_ITEMS = 1 << 16  # of a container or a tensor, for it to be copied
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
_ABSENT = object()


class SideEffectError(BaseException):
    """Stops a call before it does what cannot be undone. The watched code's own `except Exception` lets it pass."""


@dataclass
class Saved:
    """One variable, attribute, container or tensor, as it was."""

    owner: object  # held, so that its id is not used again
    has_changed: Callable[[], bool]
    restore: Callable[[], object]
    save_again: Callable[[], Saved]  # as it is by then


def save_contents(value: object, names: frozenset[str], depth: int = DEPTH) -> Iterator[tuple[object, Saved]]:
    """Yield a key and a saved copy for all that can be reached from `value`, through attributes with these names."""
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and not value.requires_grad and value.numel() <= MOST_ITEMS:
            yield id(value), _save_tensor(value)
    elif isinstance(value, numpy.ndarray):
        if value.size <= MOST_ITEMS and value.flags.writeable and not value.dtype.hasobject:
            yield id(value), _save_array(value)
    elif isinstance(value, dict | list | set | deque):
        if len(value) <= MOST_ITEMS:
            yield id(value), _save_container(value)
        for item in itertools.islice(value.values() if isinstance(value, dict) else value, 256 * (depth > 0)):
            yield from save_contents(item, names, depth - 1)
    elif depth and not _is_library_module(value):
        for name in names:
            yield from _save_attribute(value, name, names, depth)


def _is_library_module(value: object) -> bool:
    if not isinstance(value, ModuleType):
        return False
    package = value.__name__.partition(".")[0]
    return package in origins.LIBRARIES or origins.is_standard(package)


def _attributes(value: object) -> Any:
    with contextlib.suppress(AttributeError, TypeError):
        return (type if isinstance(value, type) else object).__getattribute__(value, "__dict__")
    return None


def _save_attribute(owner: Any, name: str, names: frozenset[str], depth: int) -> Iterator[tuple[object, Saved]]:
    if (attributes := _attributes(owner)) is None:
        return
    yield (id(owner), name), _save_variable(owner, attributes, name)
    value = attributes.get(name, _ABSENT)
    if value is _ABSENT:  # a class attribute, or a buffer of a torch module
        places = (*map(_attributes, type(owner).__mro__), attributes.get("_buffers", {}))
        value = next((place[name] for place in places if name in place), _ABSENT)
    if value is not _ABSENT:
        yield from save_contents(value, names, depth - 1)


def _save_variable(owner: object, variables: dict[str, Any], name: str) -> Saved:
    """Save an attribute or a global. `variables` is its owner's dict."""
    old = variables.get(name, _ABSENT)

    def restore() -> None:
        if isinstance(owner, type) and old is _ABSENT:
            delattr(owner, name)
        elif isinstance(owner, type):
            setattr(owner, name, old)
        elif old is _ABSENT:
            variables.pop(name, None)
        else:
            variables[name] = old

    return Saved(
        owner,
        lambda: _differ(variables.get(name, _ABSENT), old),
        restore,
        lambda: _save_variable(owner, variables, name),
    )


def _differ(new: object, old: object) -> bool:
    is_plain = type(new) is type(old) and isinstance(new, int | float | str)
    return new != old if is_plain and new is not old else new is not old


def _save_tensor(tensor: Tensor) -> Saved:
    old = tensor.clone()
    has_changed = lambda: tensor.shape == old.shape and not ((tensor == old) | (old != old)).all()  # noqa: E731
    return Saved(tensor, has_changed, lambda: tensor.data.copy_(old), lambda: _save_tensor(tensor))


def _save_array(array: Any) -> Saved:
    old, copy_to = array.copy(), sys.modules["numpy"].copyto
    return Saved(
        array, lambda: array.tobytes() != old.tobytes(), lambda: copy_to(array, old), lambda: _save_array(array)
    )


def _save_container(container: Any) -> Saved:
    def contents() -> list[Any]:
        return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)

    def has_changed() -> bool:
        now = contents()
        return len(now) != len(old) or any(map(_differ, now, old))

    def restore() -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(old[::2], old[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(old)

    old = contents()
    return Saved(container, has_changed, restore, lambda: _save_container(container))


def _save_nonlocals(frame: FrameType) -> Iterator[tuple[object, Saved]]:
    """Yield the free variables that a frame writes. The frame has only their values, and its function the cells."""
    written = _written_nonlocals(frame.f_code)
    for function in gc.get_referrers(frame.f_code) if written else ():
        if isinstance(function, FunctionType):
            for name, cell in zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True):
                if name in written and name in frame.f_locals:
                    yield id(cell), _save_cell(cell)


def _save_cell(cell: CellType) -> Saved:
    old = cell.cell_contents
    return Saved(
        cell,
        lambda: _differ(cell.cell_contents, old),
        lambda: setattr(cell, "cell_contents", old),
        lambda: _save_cell(cell),
    )


@functools.cache
def _written_nonlocals(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"} & set(code.co_freevars)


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
            self._between_calls[key] = self._current[key].save_again()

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
        attributes = [_attributes(value) or {} for value in (*lasting, *values) if not _is_library_module(value)]
        if any(
            map(_cannot_be_put_back, (*lasting, *(namespace.get(name) for namespace in attributes for name in names)))
        ):
            self._note(frame, "draws from a counter or a generator of its own")
        reachable = [
            *(((id(variables), name), _save_variable(variables, variables, name)) for name in names),
            *_save_nonlocals(frame),
            *(pair for value in (*lasting, *values) for pair in save_contents(value, names)),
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
