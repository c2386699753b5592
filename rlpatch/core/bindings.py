"""Point every reference to a function at its replacement. To undo that, swap the two and do it again."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, FunctionType, ModuleType

_module_globals = vars(ModuleType)["__dict__"].__get__  # lazy modules import on any attribute access


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the duration of the block. This also works on a frozen config, and on a class."""
    original = getattr(owner, name)
    assign: Callable[[str, object], None]
    if isinstance(owner, type):
        owner = next(base for base in owner.__mro__ if name in vars(base))
        original, assign = vars(owner)[name], functools.partial(setattr, owner)
    else:
        assign = vars(owner).__setitem__ if name in vars(owner) else owner.__setattr__
    assign(name, value)
    try:
        yield
    finally:
        assign(name, original)


@contextlib.contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an object or a class an attribute of its own for the duration of the block, above any that it inherits."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)


def names_in(module: object) -> dict[str, object]:
    """Return a module's globals without triggering a lazy import, or an empty dict if it is not a module."""
    return _module_globals(module) if issubclass(type(module), ModuleType) else {}


def rebind_functions(replacements: Mapping[int, object], modules: Iterable[object] | None = None) -> None:
    """Replace, by id, functions in every module: `from x import y` leaves a copy in the importer.

    A name that someone has since bound to a wrapper of their own no longer matches, and is left alone.
    """
    if not replacements:
        return
    for names in map(names_in, list(sys.modules.values() if modules is None else modules)):
        if replacements.keys().isdisjoint(map(id, list(names.values()))):  # a quick test, as nearly all modules pass it
            continue
        for name, value in list(names.items()):
            if id(value) in replacements:
                names[name] = replacements[id(value)]


def rebind_method(owner: type, name: str, old: object, new: object) -> None:
    """Replace a method in its class, and in subclasses that forward to it by closure.

    `ray.remote` makes such a subclass. Left holding the old function, it would send that to its
    actors by value, and they would run unpatched.
    """
    method = vars(owner).get(name)
    if method is old:
        setattr(owner, name, new)
    elif isinstance(method, FunctionType) and method is not new and _forwards_for_subclass(owner, method, old):
        for cell in method.__closure__ or ():
            if _contents(cell) is old:
                cell.cell_contents = new
                vars(method)["__wrapped__"] = new
    subclass: type
    for subclass in type.__subclasses__(owner):
        rebind_method(subclass, name, old, new)


def _forwards_for_subclass(owner: type, method: FunctionType, old: object) -> bool:
    """Return whether `method` is a wrapper of `old` that a decorator has put on the class."""
    defined_elsewhere = method.__qualname__.rpartition(".")[0] != owner.__qualname__
    return defined_elsewhere and vars(method).get("__wrapped__") is old


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # an empty cell
        return None
