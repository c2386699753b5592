"""Python imports this at start-up in every process under `rlpatch run`, which puts it on the path."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_this_hides() -> None:
    others = [
        entry for entry in sys.path if not os.path.abspath(entry).endswith(os.path.join("rlpatch", "cli", "boot"))
    ]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _apply() -> None:
    if importlib.util.find_spec("rlpatch") is None:
        if importlib.util.find_spec("ray") is not None:  # any other Python is only a helper
            advice = "Install it there; with uv, add `--with`."
            print(
                f"rlpatch: warning: not installed in {sys.executable}, which runs unpatched. {advice}", file=sys.stderr
            )
        return
    import rlpatch

    try:
        import rlpatch.auto
    except rlpatch.SettingsError as error:  # site would swallow it, and the job would run unpatched
        print(f"rlpatch: error: {error}", file=sys.stderr, flush=True)
        os._exit(2)


try:
    _run_the_one_this_hides()
finally:
    _apply()
