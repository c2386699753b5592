"""Evaluate the shell's `$((...))` by way of Python's parser."""

import ast
import operator
import re
from collections.abc import Callable

Lookup = Callable[[str], str | None]
_LIMIT = 1 << 63


def _divide(a: int, b: int) -> int:
    """Divide as C and the shell do, rounding towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_BINARY: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda a, b: a - b * _divide(a, b),
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else _LIMIT,
    ast.LShift: lambda a, b: a << b if b < 64 else _LIMIT,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def calculate(expression: str, lookup: Lookup) -> int | None:
    """Return an expression's value, or None if it needs an unknown variable or an operator that is not covered."""
    try:
        return _value_of(expression, lookup, depth=0)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return None


def _value_of(expression: str | None, lookup: Lookup, depth: int) -> int:
    if expression is None or depth > 4 or len(expression) > 500:
        raise ValueError(expression)
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split()) or "0"
    for _ in range(python.count("?")):  # the innermost first
        python = re.sub(r"(^|(?<=\())((?:[^()?:]|\([^()?]*\))+)\?([^?:]+):", r"(\3) if (\2) else ", python, count=1)

    def walk(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(value)) if not isinstance(value, bool):
                result = value
            case ast.Name(id=name):
                result = _value_of(lookup(name), lookup, depth + 1)
            case ast.UnaryOp(op=ast.USub(), operand=inner) if not isinstance(inner, ast.UnaryOp):
                result = -walk(inner)
            # Python binds -a ** b the other way.
            case ast.BinOp(left=a, op=op, right=b) if not re.search(r"(^|[(*/])\s*-\s*\w+\s*\*\*", python):
                result = _BINARY[type(op)](walk(a), walk(b))
            case ast.Compare(left=a, ops=[comparison], comparators=[b]):
                result = int(_BINARY[type(comparison)](walk(a), walk(b)))
            case ast.BoolOp(op=joint, values=values):
                result = int((all if isinstance(joint, ast.And) else any)(map(walk, values)))
            case ast.IfExp(test=test, body=a, orelse=b):
                result = walk(a) if walk(test) else walk(b)
            case _:
                raise ValueError(expression)
        if abs(result) >= _LIMIT:
            raise ValueError(expression)
        return result

    return walk(ast.parse(python, mode="eval").body)
