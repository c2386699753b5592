"""Work that the fork server does once, so that no process of a run repeats it."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Mapping
from types import FunctionType

from rlpatch.core import bindings, engine


def install() -> None:
    """Prepare the server's memory and exit handlers so that its forks are cheap."""
    _index_functions()
    for finalizer in list(vars(weakref.finalize)["_registry"]):  # torch would unregister its operators in every fork
        finalizer.atexit = False


def _index_functions() -> None:
    """Index the modules that hold each function, so that patching in a fork visits only those.

    Patching otherwise looks at every name in every module, which in a fork would copy most of the server's memory.
    """
    holders, indexed = defaultdict(list), set(sys.modules)
    for name, module in list(sys.modules.items()):
        for value in list(bindings.names_in(module).values()):
            if type(value) is FunctionType:
                holders[id(value)].append(name)
    rebound: set[str] = set()

    def rebind(replacements: Mapping[int, object]) -> None:
        rebound.update(name for function_id in replacements for name in holders.get(function_id, ()))
        if replacements:
            bindings.rebind_functions(replacements, map(sys.modules.get, (sys.modules.keys() - indexed) | rebound))

    vars(engine)["rebind_functions"] = rebind
