"""Messages for the person who runs the job. They go through the logger `rlpatch`.

Trainers reconfigure the root logger, so this one does not propagate, and has its own handler on standard error.
"""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator

_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}
_said_topics: set[str] = set()
_bypasses_logger = False
_users_thresholds: list[int] = []  # what `logging.disable` was set to outside each open `muted` block


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, since Ray, trainers and pytest all replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write the record as `rlpatch: warning: text`."""
        _write(f"{_PREFIXES.get(record.levelno, '')}{self.format(record)}")


logger = logging.getLogger("rlpatch")
_handler = _StderrHandler()
logger.addHandler(_handler)
logger.propagate = False
if logger.level == logging.NOTSET:  # the user may have set it before importing rlpatch
    logger.setLevel(logging.INFO)

# Nothing logs here. If it is disabled, `dictConfig` has disabled every logger, and the user has not singled ours out.
_canary = logger.getChild("canary")


def tell(text: str) -> None:
    """Log one line. Its level is INFO, unless it starts with `warning: ` or `error: `."""
    if _bypasses_logger:
        _write(text)
        return
    _repair_logger()
    level = next((level for level, prefix in _PREFIXES.items() if text.startswith(prefix)), logging.INFO)
    with _disabled_up_to(_users_thresholds[0]) if _users_thresholds else contextlib.nullcontext():
        logger.log(level, text.removeprefix(_PREFIXES.get(level, "")))


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Discard the job's prints and log messages up to warnings, during calls that stock does not make.

    rlpatch's own messages still get through, since most are given only once.
    """
    _users_thresholds.append(logging.root.manager.disable)
    try:
        with _disabled_up_to(logging.WARNING), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        _users_thresholds.pop()


def is_new_topic(topic: str) -> bool:
    """Return whether nothing has been said on this topic yet, and count it as said from now on."""
    is_new = topic not in _said_topics
    _said_topics.add(topic)
    return is_new


def warn_once(topic: str, text: str) -> None:
    """Log a warning, unless this process or the job's driver has already given one on this topic."""
    if is_new_topic(topic):
        tell(f"warning: {text}")


def warn_once_for_job(topic: str, text: str) -> None:
    """Warn once, and only on rank 0. Use it for what every rank finds out alike."""
    if is_first_rank():
        warn_once(topic, text)


def is_first_rank() -> bool:
    """Return whether this process is rank 0, or has no rank, as a driver has none."""
    return os.environ.get("RANK", "0") == "0"


def warned_topics() -> list[str]:
    """Return the topics that have been mentioned, so that another process can `mute` them."""
    return sorted(_said_topics)


def mute(topics: list[str]) -> None:
    """Say nothing on these topics, because another process of the job already has."""
    _said_topics.update(topics)


def forget_warnings() -> None:
    """Let every topic be mentioned again."""
    _said_topics.clear()


def bypass_logger(*, enabled: bool) -> None:
    """Write every message straight to standard error, however `logging` is configured, or stop doing so."""
    global _bypasses_logger
    _bypasses_logger = enabled


@contextlib.contextmanager
def _disabled_up_to(level: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)


def _repair_logger() -> None:
    """Reverse the side effects of `logging.config.dictConfig`, which Hydra calls as a job starts."""
    if _canary.disabled:
        logger.disabled = _canary.disabled = False
    if not logger.hasHandlers():  # a config that only sets the logger's level also removes its handler
        logger.addHandler(_handler)


def _write(text: str) -> None:
    if sys.stderr is None:
        return
    with contextlib.suppress(OSError, ValueError):  # a closed or full stream must not stop training
        sys.stderr.write(f"rlpatch: {text}\n")  # in one piece, so that the lines of several ranks do not mix
        sys.stderr.flush()
