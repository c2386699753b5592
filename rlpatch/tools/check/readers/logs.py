"""Read the config that each trainer prints as it starts."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Iterator

from rlpatch.config.launch import UNKNOWN, CheckError, Form, Launch, Setting
from rlpatch.config.values import scalar
from rlpatch.tools.check.yaml_files import read_yaml
from rlpatch.trainers.verl.job import WORKERS

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PROCESS = re.compile(r"\(\w[\w.]* pid=\d+[^)]*\) ")
_SKYRL_START = re.compile(r" - (\w+):$")
_MEGATRON_ARGUMENT = re.compile(r"(\w+) \.+ (.*)")
_LITERALS = re.compile(
    r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\d][-+.\de]*|None|True|False|-?inf|nan|[][{}():, ])+"""
)
_PROGRESS = re.compile(r" *\d+%| +[\d.]+ [A-Za-z]")
_LONGEST = 5000  # lines


def read_log(text: str) -> Launch | None:
    """Return the launch whose config a log prints first, or None if it prints none."""
    lines = _COLOUR.sub("", text).replace("\xa0", " ").split("\n")  # as copied from a page
    for index, line in enumerate(lines):
        if (column := line.find(f"{{'{WORKERS}': ")) >= 0:
            return _verl(_same_process(lines, index, column))
        if "- arguments -" in line:
            return _megatron(lines, index)
        if "main_base" in line and (match := _SKYRL_START.search(line)):
            return _skyrl(lines, index, match[1])
    return None


def _same_process(lines: list[str], start: int, width: int) -> list[tuple[int, str]]:
    """Return the numbered lines that the process of line `start` wrote from there on, without their Ray prefix."""
    process = [None, *_PROCESS.finditer(lines[start][:width])][-1]
    numbered = list(enumerate(lines[start : start + _LONGEST], start + 1))
    if process is None:
        return [(number, line[width:]) for number, line in numbered]
    # Output that comes between a line and its newline is glued on, behind a prefix of its own.
    pieces = ((number, piece) for number, line in numbered for piece in line.split(process[0])[1:])
    return [(number, _PROCESS.split(piece, maxsplit=1)[0]) for number, piece in pieces]


def _verl(numbered: list[tuple[int, str]]) -> Launch:
    """Read verl's config, which is a pretty-printed dict. Only its last line ends with a brace."""
    numbered = list(itertools.dropwhile(lambda pair: WORKERS not in pair[1], numbered))
    numbered[0] = numbered[0][0], numbered[0][1][numbered[0][1].index(f"{{'{WORKERS}") :]
    cleaned = ((number, _printed_part(line)) for number, line in numbered)
    numbered = [pair for index, pair in enumerate(cleaned) if not index or pair[1].startswith(" ")]
    count = next((count for count, (_, line) in enumerate(numbered, 1) if line.rstrip().endswith("}")), 0)
    try:
        printed = ast.parse("\n".join(line for _, line in numbered[:count]), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise CheckError(f"line {numbered[0][0]}: the config that verl printed here is cut short or garbled") from None
    settings = {key: Setting(value, numbered[position - 1][0]) for key, value, position in _entries(printed, "", 1)}
    return Launch("verl", Form.RESOLVED, numbered[0][0], settings)


def _printed_part(line: str) -> str:
    """Return the part of a line that belongs to the dict, which may be nothing, without any other output."""
    tokens = _LITERALS.match(line)
    text = tokens[0].rstrip() if tokens else ""
    if text.endswith(":") and (odd := re.search(r"[]}]*,?$", line.rstrip())) and odd[0]:  # a value that is no literal
        return f"{text} ...{odd[0]}"
    is_wrapped_text = text.endswith(("'", '"')) and len(text) == len(line.rstrip())
    if is_wrapped_text:
        return text
    return "" if _PROGRESS.match(line) else text[: max(text.rfind(","), text.rfind("}")) + 1]


def _entries(node: ast.expr, key: str, line: int) -> Iterator[tuple[str, object, int]]:
    """Yield the dotted key, value and line of each leaf. A value that is not a JSON literal is `UNKNOWN`."""
    if not (isinstance(node, ast.Dict) and node.keys):
        value: object = UNKNOWN
        with contextlib.suppress(ValueError, TypeError):
            value = json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))
        yield key, value, line
        return
    for name, inner in zip(node.keys, node.values, strict=True):
        if isinstance(name, ast.Constant):
            yield from _entries(inner, f"{key}.{name.value!s}".lstrip("."), name.lineno)


def _skyrl(lines: list[str], start: int, first_key: str) -> Launch | None:
    """Read SkyRL's config, which is YAML whose first key ends a log line."""
    process = _PROCESS.search(lines[start])
    numbered = [(start + 1, f"{first_key}:")]
    for number, line in _same_process(lines, start, process.end() if process else 0)[1:]:
        if not re.match(r" |\w+:( |$)", line):
            break
        numbered.append((number, line))
    settings = read_yaml("\n".join(line for _, line in numbered))
    placed = {key: Setting(setting.value, numbered[(setting.line or 1) - 1][0]) for key, setting in settings.items()}
    return Launch("skyrl", Form.RESOLVED, start + 1, placed) if len(placed) > 1 else None


def _megatron(lines: list[str], start: int) -> Launch | None:
    """Read Megatron-LM's table of arguments."""
    settings = {}
    for number, line in enumerate(lines[start : start + _LONGEST], start + 1):
        if "end of arguments" in line:
            break
        if match := _MEGATRON_ARGUMENT.search(line[:2000]):
            flag, value = match[1].replace("_", "-"), None if match[2] == "None" else scalar(match[2].strip())
            settings[f"--{flag}"] = Setting(value, number)
    return Launch("megatron", Form.RESOLVED, start + 1, settings) if "--micro-batch-size" in settings else None
