"""Python imports this at start-up in every process under `rlpatch run`, which puts it on the path."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_this_hides() -> None:
    others = [
        entry
        for entry in sys.path
        if not os.path.normpath(entry).endswith(os.path.join("rlpatch", "bootstrap", "boot"))
    ]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _say(kind: str, text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"rlpatch: {kind}: {text}\n"))


def _stop(text: str) -> None:
    _say("error", text)
    os._exit(2)  # site would swallow an exception, and the job would run unpatched


def _is_set(variable: str, default: str) -> bool:
    return (os.environ.get(variable, "").strip().lower() or default) in ("1", "true", "yes", "on")


def _cannot_apply(problem: str) -> None:
    if not any(map(importlib.util.find_spec, ("ray", "verl", "skyrl"))):  # any other Python is only a helper
        return
    advice = "Install it there; with uv, add `--with`."
    if _is_set("RLPATCH", "on") and _is_set("RLPATCH_STRICT", "off"):
        _stop(f"{problem}, and `strict` forbids running unpatched. {advice}")
    _say("warning", f"{problem}, which runs unpatched. {advice}")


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
    _run_the_one_this_hides()
finally:
    _apply()
