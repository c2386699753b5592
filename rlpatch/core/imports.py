"""Run a function once a module has finished importing."""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt

_awaited: set[str] = set()


def is_imported(name: str) -> bool:
    """Return whether the module has been imported to its end."""
    module = sys.modules.get(name)
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action(module)` now if it is imported, otherwise as soon as it is. Imports nothing."""
    module = sys.modules.get(name)
    if module is not None and not is_imported(name):
        _when_import_ends(module, action)
    elif module is not None or name not in sys.modules:  # None in sys.modules forbids the import
        _awaited.add(name)
        _watch_every_load()
        wrapt.register_post_import_hook(action, name)


@functools.cache
def _watch_every_load() -> None:
    """Notify wrapt of modules that its finder never sees: those from an earlier finder, or loaded by their path.

    importlib prepares every module with one private function, which this wraps for the life of the process. If that
    function is missing, `Engine.catch_up` finds such modules later.
    """
    machinery: Any = getattr(importlib, "_bootstrap", None)
    prepare = getattr(machinery, "_init_module_attrs", None)
    if prepare is None:
        return

    @functools.wraps(prepare)
    def prepare_and_watch(spec: ModuleSpec, *args: Any, **kwargs: Any) -> Any:
        module = prepare(spec, *args, **kwargs)
        if spec.name in _awaited and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec)  # type: ignore[assignment]
        return module

    machinery._init_module_attrs = prepare_and_watch


class _NotifyingLoader:
    """Wraps a module's loader, to run the module's post-import hooks once it has been executed."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        """Put the real loader back, execute the module with it, and run the hooks."""
        self._spec.loader = self._loader
        self._loader.exec_module(module)
        if sys.modules.get(self._spec.name) is module:  # a private copy must not use up the real module's hooks
            wrapt.notify_module_loaded(module)


def _when_import_ends(module: ModuleType, action: Callable[[ModuleType], object]) -> None:
    """Call `action(module)` when the import that is under way has succeeded."""
    # wrapt would fire at once, on a half-built module. importlib's last act is to clear this flag.
    spec = module.__spec__
    assert spec is not None
    spec_class = type(spec)

    def set_attribute(self: object, name: str, value: object) -> None:
        spec_class.__setattr__(spec, name, value)
        if name == "_initializing" and not value:
            object.__setattr__(self, "__class__", spec_class)
            if module.__name__ in sys.modules:  # a failed import is removed
                action(module)

    spec.__class__ = type(spec_class.__name__, (spec_class,), {"__setattr__": set_attribute})
