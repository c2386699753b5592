"""Faults of the script itself: a crash that it hides, and settings that never reach the trainer."""

from collections.abc import Iterator, Sequence

from rlpatch.config.launch import Finding
from rlpatch.tools.check.shell.paths import Path
from rlpatch.tools.check.wording import first_few

_MANUAL = "https://www.gnu.org/software/bash/manual/bash.html"


def findings(paths: Sequence[Path]) -> Iterator[Finding]:
    """Yield the faults on any path through a script, once for each rule and line."""
    on_all_paths = (finding for path in paths for finding in (*_masked(path), *_strays(path)))
    yield from {(finding.rule, finding.line): finding for finding in on_all_paths}.values()


def _masked(path: Path) -> Iterator[Finding]:
    """Flag a path on which the trainer crashes and the script still exits with 0."""
    if path.crashed is None or path.status != 0:
        return
    if path.pipe:
        yield Finding(
            "masked-by-pipe",
            "warning",
            (),
            f"The trainer is piped into {path.pipe.chars} without pipefail, so a crashed run gets the exit status of "
            f"{path.pipe.chars}, 0, and the scheduler reports success.",
            "Put `set -o pipefail` above it, or log with `rlpatch run --log FILE`.",
            f"{_MANUAL}#Pipelines",
            line=path.pipe.line,
        )
    # A script that goes on to another run, as a sweep or a retry does, means to outlive a crash.
    elif path.crashed is path.launches[-1]:
        yield Finding(
            "masked-by-trailing-command",
            "warning",
            (),
            f"If the trainer on line {path.crashed.line} crashes, the script goes on and exits with the status of a "
            "later command, 0, so the scheduler reports success.",
            "Add `set -e`, or keep the trainer's status with `status=$?` and end with `exit $status`.",
            f"{_MANUAL}#Exit-Status",
            line=path.last.line if path.last else path.crashed.line,
        )


def _strays(path: Path) -> Iterator[Finding]:
    """Flag settings that the shell takes for a command, because the line above them does not continue."""
    if path.strays and path.launches:
        keys = tuple(dict.fromkeys(word.chars.partition("=")[0].lstrip("+") for word in path.strays))
        yield Finding(
            "broken-continuation",
            "warning",
            keys,
            f"{first_few(keys, 1)} never reached the trainer: the command "
            "ends before this line, which the shell takes for another command.",
            "End each line above it with a backslash, with no space, comment or blank line after that.",
            f"{_MANUAL}#Escape-Character",
            line=path.strays[0].line,
        )
