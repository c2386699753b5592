"""Save variables, attributes, containers and small tensors, so that a change to them can be seen and undone."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from rlpatch.core import origins

if TYPE_CHECKING:
    from torch import Tensor

DEPTH = 4  # of attributes and containers, from a variable that a function names
MOST_ITEMS = 1 << 16  # of a container or a tensor, for it to be copied
MOST_FOLLOWED = 256  # of a container's items, for their own contents to be saved
_ABSENT = object()


def _differ(new: object, old: object) -> bool:
    is_plain = type(new) is type(old) and isinstance(new, int | float | str)
    return new != old if is_plain and new is not old else new is not old


@dataclass
class Saved:
    """A copy of one value. It holds exactly one reference to the value's owner, which `abandoned` relies on."""

    owner: Any  # held, so that its id is not used again
    read: Callable[[Any], Any]  # from the owner
    write: Callable[[Any, Any], object]  # to the owner
    differ: Callable[[Any, Any], bool] = _differ
    old: Any = field(init=False)

    def __post_init__(self) -> None:
        self.old = self.read(self.owner)

    def has_changed(self) -> bool:
        """Return whether the value is no longer the saved one."""
        return self.differ(self.read(self.owner), self.old)

    def restore(self) -> None:
        """Put the saved value back."""
        self.write(self.owner, self.old)


def abandoned(copies: Iterable[Saved]) -> set[int]:
    """Return the ids of the owners that only these copies keep alive. A dict or a list cannot be held weakly."""
    lone = Saved(object(), id, max)  # shows how this Python counts a single reference
    copies = [lone, *copies]
    held = Counter(id(saved.owner) for saved in copies)
    others = {id(saved.owner): sys.getrefcount(saved.owner) - held[id(saved.owner)] for saved in copies}
    none = others.pop(id(lone.owner))
    return {owner for owner, count in others.items() if count == none}


def save_contents(value: object, names: frozenset[str], depth: int = DEPTH) -> Iterator[tuple[object, Saved]]:
    """Yield a key and a saved copy for all that can be reached from `value`, through attributes with these names."""
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and not value.requires_grad and value.numel() <= MOST_ITEMS:
            yield id(value), Saved(value, torch.clone, lambda tensor, old: tensor.data.copy_(old), _tensors_differ)
    elif isinstance(value, numpy.ndarray):
        if value.size <= MOST_ITEMS and value.flags.writeable and not value.dtype.hasobject:
            yield id(value), Saved(value, numpy.copy, numpy.copyto, lambda new, old: new.tobytes() != old.tobytes())
    elif isinstance(value, dict | list | set | deque):
        if len(value) <= MOST_ITEMS:
            yield id(value), Saved(value, _items_of, _refill, _items_differ)
        items = value.values() if isinstance(value, dict) else value
        for item in itertools.islice(items, MOST_FOLLOWED if depth else 0):
            yield from save_contents(item, names, depth - 1)
    elif depth and not is_library_module(value):
        for name in names:
            yield from _save_attribute(value, name, names, depth)


def save_variable(owner: object, name: str) -> tuple[object, Saved]:
    """Return a key and a saved copy of an object's attribute, or of a global if `owner` is a dict of globals."""

    def variables_of(owner: Any) -> Any:
        return owner if isinstance(owner, dict) else attributes_of(owner)

    def write(owner: Any, old: object) -> None:
        if isinstance(owner, type) and old is _ABSENT:
            delattr(owner, name)
        elif isinstance(owner, type):
            setattr(owner, name, old)
        elif old is _ABSENT:
            variables_of(owner).pop(name, None)
        else:
            variables_of(owner)[name] = old

    return (id(owner), name), Saved(owner, lambda owner: variables_of(owner).get(name, _ABSENT), write)


def save_nonlocals(frame: FrameType) -> Iterator[tuple[object, Saved]]:
    """Yield the free variables that a frame writes. The frame has only their values, and its function the cells."""
    written = _written_nonlocals(frame.f_code)
    for function in gc.get_referrers(frame.f_code) if written else ():
        if isinstance(function, FunctionType):
            for name, cell in zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True):
                if name in written and name in frame.f_locals:
                    yield id(cell), Saved(cell, lambda cell: cell.cell_contents, _set_cell)


def is_library_module(value: object) -> bool:
    """Return whether this is a module of the standard library, or of a library that is trusted."""
    if not isinstance(value, ModuleType):
        return False
    package = value.__name__.partition(".")[0]
    return package in origins.LIBRARIES or origins.is_standard(package)


def attributes_of(value: object) -> Any:
    """Return an object's `__dict__`, or None if it has none, without running any of its own code."""
    with contextlib.suppress(AttributeError, TypeError):
        return (type if isinstance(value, type) else object).__getattribute__(value, "__dict__")
    return None


def _save_attribute(owner: Any, name: str, names: frozenset[str], depth: int) -> Iterator[tuple[object, Saved]]:
    if (attributes := attributes_of(owner)) is None:
        return
    yield save_variable(owner, name)
    value = attributes.get(name, _ABSENT)
    if value is _ABSENT:  # a class attribute, or a buffer of a torch module
        places = (*map(attributes_of, type(owner).__mro__), attributes.get("_buffers", {}))
        value = next((place[name] for place in places if name in place), _ABSENT)
    if value is not _ABSENT:
        yield from save_contents(value, names, depth - 1)


def _tensors_differ(new: Tensor, old: Tensor) -> bool:
    return new.shape == old.shape and not ((new == old) | (old != old)).all()


def _items_of(container: Any) -> list[Any]:
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)


def _items_differ(new: list[Any], old: list[Any]) -> bool:
    return len(new) != len(old) or any(map(_differ, new, old))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _set_cell(cell: CellType, value: object) -> None:
    cell.cell_contents = value


@functools.cache
def _written_nonlocals(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"} & set(code.co_freevars)
