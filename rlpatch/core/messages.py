"""Lines for the person who runs the job. They bypass `logging`, which trainers reconfigure."""

import contextlib
import os
import sys

_warned: set[str] = set()


def tell(text: str) -> None:
    # A closed or full stderr must not stop training.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:  # `print` would fall back on the job's own output
            print(f"rlpatch: {text}\n", end="", file=sys.stderr, flush=True)


def warn_once(topic: str, text: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        tell(f"warning: {text}")


def warn_once_for_job(topic: str, text: str) -> None:
    """For what every rank finds out alike."""
    if os.environ.get("RANK", "0") == "0":
        warn_once(topic, text)


def warned_topics() -> list[str]:
    return sorted(_warned)


def mute(topics: list[str]) -> None:
    """Keep quiet about what another process of the job has already said."""
    _warned.update(topics)


def forget_warnings() -> None:
    _warned.clear()
