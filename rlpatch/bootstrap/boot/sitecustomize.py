"""Python imports this at start-up in every process under `rlpatch run`, which puts it on the path."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed_sitecustomize() -> None:
    """Run the user's or the system's own `sitecustomize`, which this file hides."""
    others = [
        entry
        for entry in sys.path
        if not os.path.normpath(entry).endswith(os.path.join("rlpatch", "bootstrap", "boot"))
    ]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _print(kind: str, text: str) -> None:
    """Write a message without rlpatch's logger, which may not be importable here."""
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"rlpatch: {kind}: {text}\n"))


def _stop(text: str) -> None:
    _print("error", text)
    os._exit(2)  # site would swallow an exception, and the job would run unpatched


def _is_set(variable: str, default: str) -> bool:
    return (os.environ.get(variable, "").strip().lower() or default) in ("1", "true", "yes", "on")


def _cannot_apply(problem: str) -> None:
    """Warn that this Python runs unpatched, or exit under `strict`."""
    if not any(map(importlib.util.find_spec, ("ray", "verl", "skyrl"))):  # any other Python is only a helper
        return
    advice = "Install it there; with uv, add `--with`."
    if _is_set("RLPATCH", "on") and _is_set("RLPATCH_STRICT", "off"):
        _stop(f"{problem}, and `strict` forbids running unpatched. {advice}")
    _print("warning", f"{problem}, which runs unpatched. {advice}")


def _apply() -> None:
    if importlib.util.find_spec("rlpatch") is None:
        _cannot_apply(f"not installed in {sys.executable}")
        return
    try:
        import rlpatch.auto  # noqa: F401
    except Exception as error:
        if type(error).__name__ == "SettingsError":
            _stop(str(error))
        _cannot_apply(f"cannot start ({type(error).__name__}: {error}) in {sys.executable}")


try:
    _run_shadowed_sitecustomize()
finally:
    _apply()
