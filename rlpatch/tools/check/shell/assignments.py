"""The ways a script sets a variable: assignments, declarations and arithmetic."""

import re

from rlpatch.config.launch import HOLE
from rlpatch.tools.check.shell.lexer import ASSIGNMENT
from rlpatch.tools.check.shell.paths import Path
from rlpatch.tools.check.shell.text import Text
from rlpatch.tools.check.shell.words import LONGEST, Scope, fields, whole, words_in

Hidden = dict[str, list[Text] | None]  # the values behind the running function's locals
_UPDATE = re.compile(r"\s*(?:(\w+)\s*([-+*/%]?)=(?!=)(.*)|(\w+)(\+\+|--)|(\+\+|--)(\w+))\s*", re.S)


def assign(scope: Scope, path: Path, word: Text) -> str:
    """Carry out `name=value`, `name+=value` or `name=(...)`, and return the name."""
    match = ASSIGNMENT.match(word.chars)
    assert match
    (name, index, appends), value = match.groups(), word[match.end() :]
    before = scope.values.get(name, []) if appends else []
    path.steps += sum(len(item.chars) for item in before) // 2000
    if index is not None or re.match(r"\(\s*\[[^]]*\]=", value.chars):
        scope.set(name, Text.on(word.line, HOLE))
    elif value.chars.startswith("("):
        items = before + [field for item in words_in(value[1:-1]) for field in fields(item, scope)]
        fits = sum(len(item.chars) + 1 for item in items) <= LONGEST
        scope.values[name] = items if fits else [Text.on(word.line, HOLE)]
    else:
        scope.set(name, Text.join([*before[:1], whole(value, scope)]))
        scope.values[name] += before[1:]
        path.steps += len(scope.values[name][0].chars) // 200
    return name


def declare(scope: Scope, path: Path, hidden: Hidden, keyword: str, words: list[Text]) -> int:
    """Carry out `export`, `local`, `declare`, `readonly` or `typeset`, and return its exit status."""
    flags = "".join(word.chars for word in words if word.chars.startswith("-"))
    for word in (word for word in words if not word.chars.startswith("-")):
        match = ASSIGNMENT.match(word.chars)
        text = word if match else whole(word, scope)
        name, equals, _ = (match[1], "", "") if match else text.chars.partition("=")
        if keyword == "local":
            hidden.setdefault(name, scope.values.get(name))
        if match:
            assign(scope, path, word)
        elif equals:
            scope.set(name, text[len(name) + 1 :])
        elif keyword == "local" or "a" in flags:
            scope.values[name] = []
        if "i" in flags:
            calculate(scope, Text.on(word.line, f"{name}={name}"))
        if keyword == "export" or "x" in flags:
            scope.exported.add(name)
    return 0


def calculate(scope: Scope, expression: Text) -> bool | None:
    """Carry out `((...))` or `let`, and return whether it succeeds, or None if that is unknown."""
    update = _UPDATE.fullmatch(expression.chars)
    if update is None:
        value = scope.number(expression.chars)
        return None if value is None else bool(value)
    name, step = update[1] or update[4] or update[7], update[5] or update[6]
    if step:  # ++ or --
        formula = f"{name}{step[0]}1"
    elif update[2]:  # += and the like
        formula = f"{name}{update[2]}({update[3]})"
    else:
        formula = update[3]
    value = scope.number(formula)
    scope.set(name, Text.on(expression.line, HOLE if value is None else str(value)))
    return True
