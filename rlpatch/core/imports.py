"""Run a function once a module has finished importing."""

import sys
from collections.abc import Callable
from types import ModuleType

import wrapt


def is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action(module)` now if it is imported, otherwise as soon as it is. Imports nothing."""
    module = sys.modules.get(name)
    if module is not None and not is_imported(name):
        _when_import_ends(module, action)
    elif module is not None or name not in sys.modules:  # None in sys.modules forbids the import
        wrapt.register_post_import_hook(action, name)


def _when_import_ends(module: ModuleType, action: Callable[[ModuleType], object]) -> None:
    # wrapt would fire at once, on a half-built module. importlib's last act is to clear this flag.
    spec = module.__spec__
    assert spec is not None
    plain = type(spec)

    def set_attribute(self: object, name: str, value: object) -> None:
        plain.__setattr__(spec, name, value)
        if name == "_initializing" and not value:
            object.__setattr__(self, "__class__", plain)
            if module.__name__ in sys.modules:  # a failed import is removed
                action(module)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})
