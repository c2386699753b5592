"""Find the script inside a bug report or a Markdown page. Other lines are blanked, so that line numbers hold."""

import re
from collections.abc import Iterator

MOST_BLOCKS = 100
_LAUNCH = re.compile(r"\s*(\w+=\S*\s+)*(python[\d.]*|uv run|torchrun|ray job submit|srun|rlpatch run) +\S")
_SHELL = re.compile(r"\s*(#!|(export|set|source|unset) |[A-Za-z_]\w*\+?=|(if|elif) \[|(else|fi)\s*$)")


def _lines(text: str) -> list[str]:
    # Pages turn spaces into no-break ones, and show a prompt.
    return [re.sub(r"^\$ ", "", line) for line in text.replace("\xa0", " ").split("\n")]


def fenced_blocks(text: str) -> Iterator[str]:
    """Yield each fenced code block, at its own line numbers."""
    lines = _lines(text)
    fences = [index for index, line in enumerate(lines) if line.lstrip().startswith("```")]
    for start, end in zip(fences[::2], fences[1::2][:MOST_BLOCKS], strict=False):
        yield _only(lines, set(range(start + 1, end)))


def scripts_in(text: str) -> Iterator[str]:
    """Yield the parts of a text that may be its script, the likeliest first."""
    yield from fenced_blocks(text)
    lines = _lines(text)
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if _SHELL.match(first) or _LAUNCH.match(first):
        yield "\n".join(lines)
    commands = _commands(lines)
    launches = [
        command for command in commands if _LAUNCH.match(" ".join(lines[index].rstrip("\\") for index in command))
    ]
    shell = {
        index for command in commands if _SHELL.match(lines[command[0]]) or command in launches for index in command
    }
    if launches:
        yield _only(lines, set(range(min(shell), launches[-1][-1] + 1)))
        yield _only(lines, shell)


def _commands(lines: list[str]) -> list[list[int]]:
    """Group the indexes of lines that backslashes join."""
    commands: list[list[int]] = []
    for index in range(len(lines)):
        if index and lines[index - 1].rstrip().endswith("\\"):
            commands[-1].append(index)
        else:
            commands.append([index])
    return commands


def _only(lines: list[str], kept: set[int]) -> str:
    return "\n".join(line if index in kept else "" for index, line in enumerate(lines))
