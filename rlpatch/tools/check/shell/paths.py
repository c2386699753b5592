"""One execution path through a script, and the search for the others."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rlpatch.tools.check.shell.text import Text

MOST_PATHS = 150
MOST_STEPS = 150_000  # over all of a script's paths


@dataclass(frozen=True)
class Command:
    """A command that starts training."""

    words: list[Text]
    environment: dict[str, Text]
    guessed: bool  # a default was used after a file that might have set that variable

    @property
    def line(self) -> int:
        """Return the line on which the command starts."""
        return self.words[0].line


@dataclass
class Path:
    """What happens under one set of answers to the questions that the script leaves open."""

    answers: dict[str, bool] = field(default_factory=dict)
    asked: dict[str, bool] = field(default_factory=dict)
    launches: list[Command] = field(default_factory=list)
    strays: list[Text] = field(default_factory=list)  # settings that stand where a command should
    unread: list[Text] = field(default_factory=list)  # files that it sources or runs, but that were not found
    written: dict[str, Text] = field(default_factory=dict)  # files that it makes from here-documents
    defaults: dict[str, str] = field(default_factory=dict)
    sure_defaults: int | None = None  # how many came before the first sourced file that was not found
    may_crash: bool = True
    crashed: Command | None = None  # the launch that is supposed to fail on this path
    pipe: Text | None = None  # the command whose status replaced the crashed launch's
    last: Text | None = None  # the last command
    status: int | None = None  # None if it is unknown
    steps: int = 0

    def ask(self, question: str, *, usually: bool) -> bool:
        """Return this path's answer to a condition that cannot be evaluated, or `usually` if it has none yet."""
        return self.asked.setdefault(question, self.answers.get(question, usually))


def explore(follow: Callable[[Path], None]) -> Iterator[Path]:
    """Yield paths until each open condition has been taken both ways, or the budget is spent.

    `follow` runs the script on a path. A condition is tried again on a path that launches or crashes, if it was first
    met on one that does not.
    """
    waiting: deque[dict[str, bool]] = deque([{}])
    tried: set[tuple[str, bool, bool, bool]] = set()
    steps = 0
    for _ in range(MOST_PATHS):
        if not waiting or steps > MOST_STEPS:
            return
        path = Path(waiting.popleft())
        follow(path)
        steps += path.steps
        yield path
        for question, answer in path.asked.items():
            situation = bool(path.launches), path.crashed is not None
            if (question, not answer, *situation) not in tried:
                tried |= {(question, answer, *situation), (question, not answer, *situation)}
                waiting.append(path.asked | {question: not answer})
