"""A rehearsal in the terminal."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console

from rlpatch.core.messages import tell
from rlpatch.tools.report.terminal import console, patch_table, plain, table

LONGEST_VALUE = 60


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], object]]:
    """On standard error: one line that changes on a terminal, and a line for each change elsewhere."""
    if sys.stderr and sys.stderr.isatty():
        with Console(stderr=True).status("") as status:
            yield status.update
        return
    said: set[str] = set()

    def say(text: str) -> None:
        if text not in said:
            said.add(text)
            tell(text)

    yield say


def show_rehearsal(result: dict[str, Any]) -> None:
    out = console()
    if result["changed"]:
        changes = ((key, *map(_value, pair)) for key, pair in result["changed"].items())
        out.print(table("Settings that were changed", ("setting", "from", "to"), changes))
    if result["left_out"]:
        out.print(table("Not rehearsed", ("what",), ((what,) for what in result["left_out"])))
    if result["patches"]:
        out.print(patch_table(result["patches"]))
    if result["metrics"]:
        values = ((name, *map(_value, pair)) for name, pair in result["metrics"].items())
        out.print(table("Metrics that differ", ("metric", "stock", "patched"), values))
    for line in _verdict(result).splitlines():
        out.print(plain(line), soft_wrap=True)


def _value(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= LONGEST_VALUE else f"...{text[3 - LONGEST_VALUE :]}"


def _verdict(result: dict[str, Any]) -> str:
    verdict, log = result["verdict"], f"The log is {result['log']}"
    if verdict == "stock_fails":
        return f"The launch does not train here, without rlpatch: {result['error']}\n{log}"
    if verdict == "patched_fails":
        return f"The launch trains without rlpatch, and fails with it: {result['error']}\n{log}"
    if result["gap"] is None:
        return f"THE GRADIENTS DIFFER: {result['error'] or 'some are missing, or not finite'}\n{log}"
    gap = f"over {result['optimizer_steps']} optimizer steps, the gap is {result['gap']:.1e} of the largest gradient"
    if verdict == "equal":
        return f"The gradients and the metrics are equal: {gap}, within {result['tolerance']:.0e}."
    if result["gap"] <= result["tolerance"]:
        return f"THE METRICS DIFFER, though the gradients are equal: {gap}.\n{log}"
    return f"THE GRADIENTS DIFFER: {gap}, in {result['parameter']}.\n{result['corrects'] or log}"
