"""Read a NeMo 2 script. Its calls are parsed one by one, since a pasted script has often lost its indentation."""

import ast
import contextlib
import math
import re

from rlpatch.config.launch import UNKNOWN, Form, Launch, Setting
from rlpatch.tools.check.shell.arithmetic import calculate

_CALL = re.compile(r"^[^#\n]*?\b(HFAutoModel\w+|\w*DataModule|Trainer|\w+Strategy)(?=\()", re.M)
_ASSIGNMENT = re.compile(r"^[ \t]*([A-Za-z_]\w*) = (.{1,300})$", re.M)
_LONGEST = 200  # lines in a call


def read_python(text: str) -> Launch | None:
    """Return the keyword arguments of a NeMo script's model, data module and trainer, or None for other text."""
    if not re.search(r"^\s*(from|import) nemo\b", text, re.M):
        return None
    names: dict[str, object] = {}
    for match in _ASSIGNMENT.finditer(text):
        node = _parsed(match[2])
        names[match[1]] = _value(node, names) if node and match[1] not in names else UNKNOWN
    launch = Launch("nemo", Form.FRAGMENT)
    for match in list(_CALL.finditer(text))[:50]:
        line, following = (
            text.count("\n", 0, match.start(1)) + 1,
            text[match.start(1) :].split("\n", _LONGEST)[:_LONGEST],
        )
        ends = (count for count, code in enumerate(following, 1) if ")" in code)
        call = next(filter(None, (_parsed("\n".join(following[:count]).rstrip(", ")) for count in ends)), None)
        if isinstance(call, ast.Call):
            launch.line = launch.line or line
            if match[1].startswith("HFAutoModel"):
                launch.settings["model"] = Setting(match[1], line)
            launch.incomplete |= any(keyword.arg is None for keyword in call.keywords)
            for keyword in (argument for argument in call.keywords if argument.arg and argument.arg != "model"):
                launch.settings[str(keyword.arg)] = Setting(_value(keyword.value, names), line + keyword.lineno - 1)
    return launch if launch.settings else None


def _parsed(expression: str) -> ast.expr | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse(expression, mode="eval").body
    return None


def _value(node: ast.expr, names: dict[str, object]) -> object:
    """Return the value of a literal, a known name or integer arithmetic, and otherwise `UNKNOWN`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float | None):
        return UNKNOWN if node.value == math.inf else node.value
    if isinstance(node, ast.Name):
        return names.get(node.id, UNKNOWN)
    product = isinstance(node, ast.BinOp) and "/" not in ast.unparse(node)
    number = calculate(ast.unparse(node), lambda name: repr(names.get(name))) if product else None
    return UNKNOWN if number is None else number
