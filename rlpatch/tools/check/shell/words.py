"""Variables, and the expansion of words: quotes, parameters, arithmetic and splitting."""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from rlpatch.config.launch import HOLE
from rlpatch.tools.check.shell.arithmetic import calculate
from rlpatch.tools.check.shell.lexer import end_of_part, scan
from rlpatch.tools.check.shell.text import Text

LONGEST = 100_000  # characters in a value, so that `a=$a$a` cannot fill the memory
_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!-])")
_PARAMETER = re.compile(r"(#(?=.))?([A-Za-z_]\w*|\d+|[@*#?])(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:|$)")
_LITERAL = re.compile(r"""[^\\'"`$]+""")
_IN_DOCUMENT = re.compile(r"(?:[^\\`$]|\\[^\\`$\n]|\$(?![\w{(@*#?$!-]))+")
_CAT = re.compile(r"\s*cat +<<-? *(?P<mark>\S+)[ \t]*\n")
_CUT = re.compile(
    r"""(?P<echo>\s*echo [^|]*)\| *cut(?: +-d *["']?(?P<mark>[^\s"'\\])["']?| +-f *(?P<field>[1-9])){2}\s*"""
)
_ASSIGNED = re.compile(r"\b([A-Za-z_]\w*)\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)([A-Za-z_]\w*)")
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
# A scheduler sets these, so the script's default is no guide to them.
_FROM_SCHEDULER = re.compile(r"(SLURM|PBS|LSB|OMPI|PMI|PET|MLP|ARNOLD|SM|MA)_\w+|WORLD_SIZE|(NODE_|LOCAL_)?RANK")


@dataclass
class Scope:
    """The shell's variables and positional arguments.

    A variable that is absent may come from outside. It is unknown, but the script's default for it holds.
    """

    values: dict[str, list[Text]] = field(default_factory=dict)  # a plain variable has one item, an unset one none
    exported: set[str] = field(default_factory=set)
    arguments: list[Text] | None = None  # None if nobody has said what they are
    defaults: dict[str, str] = field(default_factory=dict)  # those that were used

    def copy(self) -> "Scope":
        """Return a scope for a subshell. The record of the defaults that were used stays shared."""
        return Scope(dict(self.values), set(self.exported), self.arguments, self.defaults)

    def set(self, name: str, value: Text) -> None:
        """Assign a plain variable. A value that is too long becomes unknown."""
        self.values[name] = [value if len(value.chars) <= LONGEST else Text.on(value.line, HOLE)]

    def restore(self, earlier: Mapping[str, list[Text] | None]) -> None:
        """Put back earlier values. None removes the variable."""
        for name, items in earlier.items():
            self.values.pop(name, None)
            if items is not None:
                self.values[name] = items

    def forget(self, names: Iterable[str]) -> None:
        """Make these variables unknown."""
        self.values.update({name: [Text.on(0, HOLE)] for name in names})

    def forget_changes(self, earlier: Mapping[str, list[Text]]) -> None:
        """Make each variable that differs from `earlier` unknown, as after a loop of unknown length."""
        self.forget([name for name, items in self.values.items() if name.isidentifier() and items != earlier.get(name)])

    @property
    def separators(self) -> str:
        """Return the characters that split words, from `IFS`."""
        given = self.values.get("IFS")
        return given[0].chars if given and given[0].known else " \t\n"

    def items(self, name: str, line: int) -> list[Text] | None:
        """Return the items of a variable or a positional parameter, or None if it may come from outside."""
        if name in ("@", "*"):
            return self.arguments or []
        if name == "#" or name.isdigit():
            if self.arguments is None or name == "0":
                return None
            return [Text.on(line, str(len(self.arguments)))] if name == "#" else self.arguments[int(name) - 1 :][:1]
        return self.values.get(name, [Text.on(line, HOLE)] if _FROM_SCHEDULER.fullmatch(name) else None)

    def number(self, expression: str) -> int | None:
        """Return the value of an arithmetic expression, or None. The variables that it assigns become unknown."""

        def lookup(name: str) -> str | None:
            items = self.items(name, 0)
            return None if items is None else "".join(item.chars for item in items[:1])

        self.forget(before or after for before, after in _ASSIGNED.findall(expression[:500]))
        return calculate(expression, lookup)


def fields(word: Text, scope: Scope) -> list[Text]:
    """Expand one word of a command, and return the arguments that it splits into."""
    return _Expansion(scope, split=True).of(word)


def whole(word: Text, scope: Scope) -> Text:
    """Expand a word without splitting it, as an assignment does."""
    return Text.join(_Expansion(scope, split=False).of(word), " ")


def document(body: Text, scope: Scope, *, expands: bool) -> Text:
    """Expand a here-document as a quoted word is expanded, but with its own quotes as plain text."""
    if not expands:
        return body
    parts, at = [], 0
    while at < len(body.chars):
        plain = _IN_DOCUMENT.match(body.chars, at)
        simple = plain or _NAME.match(body.chars, at)
        end = simple.end() if simple else end_of_part(body.chars, at, quoted=True)
        quote = Text.on(body.lines[at], '"')
        parts.append(body[at:end] if plain else whole(Text.join([quote, body[at:end], quote]), scope))
        at = end
    return Text.join(parts)


def words_in(text: Text) -> list[Text]:
    """Return a text's words, unexpanded and without its operators."""
    return [text[token.start : token.end] for token in scan(text.chars) if token.kind == "word"]


@functools.lru_cache(maxsize=4096)  # every path through a script meets the same words
def _parts(chars: str, quoted: bool) -> list[tuple[re.Pattern[str] | None, slice]]:
    """Split a word into literals, `$name`s and other parts, each with the pattern that matched it, if any."""
    parts, at = [], 0
    while at < len(chars):
        match = _LITERAL.match(chars, at) or _NAME.match(chars, at)
        end = match.end() if match else end_of_part(chars, at, quoted=quoted)
        parts.append((match.re if match else None, slice(at, end)))
        at = end
    return parts


class _Expansion:
    """The expansion of one word, which collects the fields as it goes."""

    def __init__(self, scope: Scope, split: bool) -> None:
        self._scope, self._split, self._size = scope, split, 0
        self._fields: list[list[Text]] = [[]]

    def of(self, word: Text) -> list[Text]:
        """Return the fields that a word expands to. If they are too long, they are unknown."""
        self._read(word, quoted=False)
        if self._size > LONGEST:
            return [Text.on(word.line, HOLE)]
        return [Text.join(parts) for parts in self._fields if parts]

    def _add(self, text: Text, *, quoted: bool = True) -> None:
        self._size += len(text.chars) + 1
        if self._size > LONGEST:
            return
        if quoted or not self._split or not (marks := re.escape(self._scope.separators)):
            self._fields[-1].append(text)
            return
        for run in re.finditer(f"([{marks}]+)|[^{marks}]+", text.chars):
            if run[1]:
                self._fields.append([])
            else:
                self._fields[-1].append(text[run.start() : run.end()])

    def _read(self, word: Text, quoted: bool, in_default: bool = False) -> None:
        if not quoted and re.match("~(/|$)", word.chars):
            self._add(Text.join(self._scope.values.get("HOME") or [Text.on(word.line, os.path.expanduser("~"))]))
            word = word[1:]
        for pattern, span in _parts(word.chars, quoted):
            part = word[span]
            if pattern is _NAME:
                self._parameter(part[1:], quoted)
            elif pattern is _LITERAL or len(part.chars) == 1:
                self._add(part, quoted=quoted or not in_default)
            else:
                self._special(part, quoted)

    def _special(self, part: Text, quoted: bool) -> None:
        """Expand an escape, a quotation or a substitution."""
        chars = part.chars
        if chars[0] == "\\":
            if chars[1] != "\n":
                self._add(part if quoted and chars[1] not in '$`"\\' else part[1:])
        elif chars[0] == "'":
            self._add(part[1:-1])
        elif chars.startswith("$'"):
            self._add(Text.on(part.line, re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], HOLE), chars[2:-1])))
        elif chars[0] == '"':
            if not re.fullmatch(r'"\$(@|\{@.*\}|\{\w+\[@\].*\})"', chars):  # an empty list is no argument at all
                self._add(Text())
            self._read(part[1:-1], quoted=True)
        elif chars.startswith("${"):
            self._parameter(part[2:-1], quoted)
        elif chars.startswith(("$((", "$[")):
            self._add(self._number(part[2:-1], part.line))
        else:
            self._add(self._output_of(part[1 if chars[0] == "`" else 2 : -1]), quoted=quoted)

    def _number(self, expression: Text, line: int) -> Text:
        value = self._scope.number(whole(expression, self._scope).chars)
        return Text.on(line, HOLE if value is None else str(value))

    def _output_of(self, command: Text) -> Text:
        """Return a command substitution's output. Only `expr`, `echo`, `echo | cut` and `cat <<` are evaluated."""
        if cat := _CAT.match(command.chars):
            body = next(
                (command[token.start : token.end] for token in scan(command.chars) if token.kind == "document"), Text()
            )
            text = document(body, self._scope, expands=not {*cat["mark"]} & {*"'\"\\"})
            return text[: len(text.chars.rstrip("\n"))]
        if (cut := _CUT.fullmatch(command.chars)) and cut["mark"] and cut["field"]:
            pieces = self._output_of(command[: cut.end("echo")]).chars.split(cut["mark"])
            piece = "".join(pieces[int(cut["field"]) - 1 :][:1]) if pieces[1:] else pieces[0]
            return Text.on(command.line, HOLE if HOLE in "".join(pieces) else piece)
        if re.fullmatch(r"\s*(expr|echo) (?!-)[^|;&<>\n]*", command.chars):
            name, *rest = (field for word in words_in(command) for field in fields(word, self._scope))
            text = Text.join(rest, " ")
            return self._number(text, command.line) if name.chars == "expr" else text
        return Text.on(command.line, HOLE)

    def _parameter(self, body: Text, quoted: bool) -> None:
        """Expand the body of `${...}`, with its index, default, length or edit."""
        hole, match = [Text.on(body.line, HOLE)], _PARAMETER.match(body.chars)
        if match is None:
            self._add(hole[0])
            return
        length, name, index, operator = match.groups()
        operand, items = body[match.end() :], self._scope.items(name, body.line)
        many = name in ("@", "*") or index in ("@", "*")
        if items and not many:
            position = self._scope.number(whole(Text.on(0, index or "0"), self._scope).chars)
            items = hole if position is None or (index and not items[0].known) else items[position:][:1]
        missing = not items or (operator.startswith(":") and not any(item.chars for item in items))
        if operator.endswith(("-", "=")) and missing:
            if items is None:
                self._scope.defaults.setdefault(name, operand.chars.strip("\"'"))
            if operator.endswith("="):
                self._scope.set(name, whole(operand, self._scope))
            self._read(operand, quoted, in_default=True)
            return
        if operator.endswith("+") and not (items and items[0].chars == HOLE):
            self._read(Text() if missing else operand, quoted, in_default=True)
            return
        if items is None:
            items = hole
        elif length:
            count = len(items) if many else sum(len(item.chars) for item in items)
            items = [Text.on(body.line, str(count))] if all(item.known for item in items) else hole
        elif operator == ":" and many:
            first = self._scope.number(operand.chars)
            items = hole if first is None or first < 0 else items[max(0, first - (name in "@*")) :]
        elif operator and operator[-1] not in "-=?+":
            items = [self._edit(item, operator, operand) for item in items]
        for item in [Text.join(items, self._scope.separators[:1])] if "*" in (name, index) else items:
            self._add(item, quoted=quoted)
            self._fields.append([])
        if items or "*" in (name, index):
            self._fields.pop()

    def _edit(self, item: Text, operator: str, operand: Text) -> Text:
        value, argument = item.chars, whole(operand, self._scope).chars
        if operator == ":":
            argument = ":".join(str(self._scope.number(bound)) for bound in argument.split(":"))
        edited = HOLE if HOLE in value + argument or len(value) > 2000 else _edited(value, operator, argument)
        return Text.on(item.line, edited)


def _edited(value: str, operator: str, argument: str) -> str:
    """Apply a parameter operator such as `#`, `%%` or `/` to a value, or return `HOLE` if it is not covered."""
    cuts = range(len(value) + 1)
    if operator in ("^^", ",,"):
        return value.upper() if operator == "^^" else value.lower()
    if operator in ("#", "##"):
        ends = [cut for cut in cuts if fnmatchcase(value[:cut], argument)] or [0]
        return value[ends[0 if operator == "#" else -1] :]
    if operator in ("%", "%%"):
        starts = [cut for cut in cuts if fnmatchcase(value[cut:], argument)] or [len(value)]
        return value[: starts[-1 if operator == "%" else 0]]
    if operator == ":":
        span = re.fullmatch(r"(\d+)(?::(\d+))?", argument)
        return value[int(span[1]) :][: int(span[2] or len(value))] if span else HOLE
    old, _, new = argument.partition("/")
    return value.replace(old, new, -1 if operator == "//" else 1) if re.fullmatch(r"[^*?[#%]+", old) else HOLE
