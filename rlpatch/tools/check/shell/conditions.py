"""Evaluate the conditions of `test`, `[` and `[[`."""

import operator
from fnmatch import fnmatchcase

from rlpatch.config.launch import HOLE

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def holds(words: list[str], *, patterns: bool) -> bool | None:
    """Return whether a condition is true, or None if that cannot be known.

    With `patterns`, as in `[[`, the right side of `==` is a glob.
    """
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for index, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in joints and not depth and 0 < index < len(words) - 1:
                sides = holds(words[:index], patterns=patterns), holds(words[index + 1 :], patterns=patterns)
                if decisive in sides:
                    return decisive
                return None if None in sides else not decisive
    match words:
        case [left, "=" | "==" | "!=" as comparison, right]:
            if HOLE in left + right:
                return None
            return (fnmatchcase(left, right) if patterns else left == right) != (comparison == "!=")
        case ["!", *rest]:
            inner = holds(rest, patterns=patterns)
            return None if inner is None else not inner
        case ["(", *rest, ")"]:
            return holds(rest, patterns=patterns)
        case [left, comparison, right] if comparison in _NUMERIC:
            try:
                return bool(_NUMERIC[comparison](int(left), int(right)))
            except ValueError:
                return None
        case ["-z", text]:
            return holds(["!", "-n", text], patterns=patterns)
        case ["-n", text] | [text]:
            return None if text and not text.strip(HOLE) else bool(text)
    return None if words else False
