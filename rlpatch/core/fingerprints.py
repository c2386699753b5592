"""Recognise a function of a release that rlpatch was tested with, by a hash of its syntax tree.

Only the statements that could touch the guarded data count. A fork that has added a line of logging, or that
scales its rewards, therefore keeps its fingerprint. Comments, docstrings, annotations and layout never count.
"""

import ast
import functools
import hashlib
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

Function = ast.FunctionDef | ast.AsyncFunctionDef
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "annotation", "returns", "type_params", "decorator_list")
_NOTHING = re.compile(r"(?!)")


@dataclass(frozen=True)
class Subject:
    """The data that a fingerprint guards, such as the old log-probs, and the ways in which a function can reach it."""

    holders: frozenset[str]  # variables that hold it, or that hold a batch with it
    secret_keys: re.Pattern[str] = _NOTHING  # string constants that name it, in a batch or among the metrics
    fixed_keys: re.Pattern[str] = _NOTHING  # keys of a batch that may be read, but not written
    side_effects: re.Pattern[str] = _NOTHING  # attributes through which the model can be reached
    whole_function: bool = True  # its parameters are holders too, and its control flow and method calls count
    # Only the statements from a call of the first methods to a call of the second, if the function has both.
    window: tuple[frozenset[str], frozenset[str]] | None = None


@functools.cache
def fingerprint(code: CodeType, subject: Subject) -> str | None:
    """Return the function's fingerprint, or None if its source cannot be read."""
    if (function := _definition(code)) is None:
        return None
    holders = set(subject.holders)
    if subject.whole_function:
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        holders |= parameters - {"self", "cls", "config", "timing_raw"}
    lines = window(code, subject) or range(function.lineno, (function.end_lineno or 0) + 1)
    kept = list(_Filter(subject, frozenset(holders), lines).statements(function.body))
    return hashlib.sha256(repr([function.name, kept]).encode()).hexdigest()[:12]


@functools.cache
def window(code: CodeType, subject: Subject) -> range | None:
    """Return the lines of the subject's window in this function, if it has one."""
    if subject.window is None or (function := _definition(code)) is None:
        return None
    calls = [node.func for node in ast.walk(function) if isinstance(node, ast.Call)]
    opening, closing = (
        [call.lineno for call in calls if isinstance(call, ast.Attribute) and call.attr in names]
        for names in subject.window
    )
    return range(min(opening), max(closing) + 1) if opening and closing and min(opening) < max(closing) else None


def functions_in(code: CodeType) -> Iterator[CodeType]:
    """Yield this code, and that of every named function and class in it, however deeply nested."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_name.isidentifier():
            yield from functions_in(constant)


def _definition(code: CodeType) -> Function | None:
    """Return the syntax tree of the function that this code was compiled from, if its source can be read."""
    tree = _parsed("".join(linecache.getlines(code.co_filename)))
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, Function) and node.name == code.co_name:
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            if first_line == code.co_firstlineno:
                return node
    return None


@functools.lru_cache(maxsize=2)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:
        return None


@dataclass(frozen=True)
class _Filter:
    """Picks out the statements of a function that could touch the subject."""

    subject: Subject
    holders: frozenset[str]
    lines: range

    def statements(self, block: list[ast.stmt]) -> Iterator[object]:
        """Yield the statements that count, in a form that is the same in every version of Python."""
        for node in block:
            first = node.pattern.lineno if isinstance(node, ast.match_case) else node.lineno
            last = getattr(node, "end_lineno", None) or self.lines.stop
            if last < self.lines.start or first >= self.lines.stop or isinstance(node, Function):
                continue  # a nested function has a fingerprint of its own
            header = {name: part for name, part in ast.iter_fields(node) if name not in _BLOCKS}
            blocks = [list(self.statements(getattr(node, name, []))) for name in _BLOCKS]
            counts = first in self.lines and self._counts(node, list(header.values()))
            if isinstance(node, ast.With | ast.AsyncWith) and not counts:  # a timer
                yield from blocks[0]
            elif counts or any(blocks):
                yield [type(node).__name__, _canonical(list(header.items())), blocks]

    def _counts(self, statement: ast.AST, parts: list[object]) -> bool:
        """Return whether a statement belongs in the fingerprint. `parts` are its fields other than nested blocks."""
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            return False
        if self.subject.whole_function and isinstance(statement, ast.Return | ast.Continue | ast.Break):
            return True
        return any(map(self._touches, parts))

    def _touches(self, node: object) -> bool:
        """Return whether this node, or any node in this list, could read or change the subject."""
        if isinstance(node, list):
            return any(map(self._touches, node))
        if isinstance(node, ast.Constant):
            return isinstance(node.value, str) and bool(self.subject.secret_keys.search(node.value))
        if isinstance(node, ast.Name):
            return node.id in self.holders
        if not isinstance(node, ast.AST):
            return False
        if isinstance(node, ast.Attribute) and self.subject.side_effects.search(node.attr):
            return True
        if self.subject.whole_function:
            if _is_method_call(node):
                return True
            if (others := self._rest_of_harmless_use(node)) is not None:
                return self._touches(others)
        return any(map(self._touches, ast.iter_child_nodes(node)))

    def _rest_of_harmless_use(self, node: ast.AST) -> list[object] | None:
        """Return the nodes left to check if this one uses a holder harmlessly, as `len(batch)` does, or else None."""
        match node:
            case ast.Subscript(value=holder, slice=ast.Constant(value=str(key)), ctx=use) if self._is_holder(holder):
                is_read = isinstance(use, ast.Load)
                return [node.slice] if is_read or not self.subject.fixed_keys.search(key) else None
            case ast.Subscript(value=ast.Name(id="metrics"), ctx=ast.Store()):
                return [node.slice]
            case ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[ast.Constant(), *_]):
                return list(node.args) if self._is_holder(holder) else None
            case ast.Call(func=ast.Attribute(value=ast.Name(id="metrics"), attr="update")):
                return [*node.args, *node.keywords]
            case ast.Call(func=ast.Name(id="len"), args=[holder]) if self._is_holder(holder):
                return []
            case ast.Compare(left=ast.Constant(), ops=[ast.In() | ast.NotIn()], comparators=[holder]):
                return [node.left] if self._is_holder(holder) else None
            case ast.Attribute(value=holder, attr="non_tensor_batch" | "tags") if self._is_holder(holder):
                return []
        return None

    def _is_holder(self, node: ast.AST) -> bool:
        """Return whether the node is a holder, or an attribute of one such as `batch.meta_info`."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self.holders


def _is_method_call(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"))):
            return True
    return False


def _canonical(node: object) -> object:
    """Return the node as nested lists, without the fields that do not count or that differ between Pythons."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):  # each version of Python cuts its text into other pieces
        return [_canonical(part.value) for part in node.values if isinstance(part, ast.FormattedValue)]
    if isinstance(node, ast.AST):
        return [type(node).__name__, _canonical(list(ast.iter_fields(node)))]
    if isinstance(node, tuple):
        return None if node[0] in _IGNORED_FIELDS else _canonical(node[1])
    if isinstance(node, list):
        return [part for part in map(_canonical, node) if part not in (None, [])]
    return node
