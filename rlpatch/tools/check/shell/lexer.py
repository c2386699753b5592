"""Find where each word and operator of a script begins and ends."""

import re
from collections.abc import Iterator
from typing import NamedTuple

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^]]*)\])?(\+?)=")
_BLANK = re.compile(r"(?:[ \t]|\\\n|#[^\n]*)*")
_REDIRECT = re.compile(r"\d*(?:<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|()\n]")
_PLAIN = re.compile(r"""[^ \t\n;&|()<>\\'"`$]+""")
_ESCAPED_QUOTES = {"`": re.compile(r"`(?:[^`\\]|\\.)*`", re.S), "$'": re.compile(r"\$'(?:[^'\\]|\\.)*'", re.S)}
_CLOSERS = {"(": ")", "{": "}", "[": "]"}


class LexError(Exception):
    """A quote or a bracket at `offset` is never closed."""

    def __init__(self, offset: int, opener: str) -> None:
        super().__init__(f"this {opener} is never closed")
        self.offset = offset


class Token(NamedTuple):
    """The kind of a token, and its span in the source."""

    kind: str  # word, operator, redirect or document
    start: int
    end: int


def scan(source: str, at: int = 0) -> Iterator[Token]:
    """Yield the tokens from offset `at` on, without comments. Here-documents follow the end of their line, in order."""
    delimiters: list[str] = []
    while (at := _end(_BLANK, source, at)) < len(source):
        if source.startswith("((", at) and source.endswith("))", 0, end := _end_of_pair(source, at)):
            token = Token("word", at, end)
        elif match := _REDIRECT.match(source, at):
            token = Token("redirect", at, match.end())
            if match[0].lstrip("0123456789") in ("<<", "<<-"):
                start = _end(_BLANK, source, match.end())
                delimiters.append(re.sub(r"""['"\\]""", "", source[start : _end_of_word(source, start)]))
        elif match := _OPERATOR.match(source, at):
            token = Token("operator", at, match.end())
        else:
            token = Token("word", at, _end_of_word(source, at))
        yield token
        at = token.end
        while delimiters and source[token.start] == "\n":
            last_line = re.compile(rf"^\t*{re.escape(delimiters.pop(0))}$\n?", re.M).search(source, at)
            yield Token("document", at, last_line.start() if last_line else len(source))
            at = last_line.end() if last_line else len(source)


def end_of_part(source: str, at: int, *, quoted: bool = False) -> int:
    """Return the end of the escape, quotation or substitution that starts at `at`, or else of one character."""
    char, pair = source[at], source[at : at + 2]
    if char == "\\":
        return min(at + 2, len(source))
    if char == "`" or (pair == "$'" and not quoted):
        if match := _ESCAPED_QUOTES[char if char == "`" else pair].match(source, at):
            return match.end()
        raise LexError(at, "quote")
    if char == "'" and not quoted:
        if (end := source.find("'", at + 1)) < 0:
            raise LexError(at, "quote")
        return end + 1
    if char == '"':
        end = at + 1
        while end < len(source) and source[end] != '"':
            end = end_of_part(source, end, quoted=True)
        if end == len(source):
            raise LexError(at, "quote")
        return end + 1
    if pair in ("${", "$[") or source.startswith("$((", at):
        return _end_of_pair(source, at + 1)
    return _end_of_commands(source, at + 1) if pair == "$(" else at + 1


def _end(pattern: re.Pattern[str], source: str, at: int) -> int:
    match = pattern.match(source, at)
    return match.end() if match else at


def _end_of_word(source: str, start: int) -> int:
    at = _end_of_commands(source, start + 1) if source.startswith(("<(", ">("), start) else start
    while (at := _end(_PLAIN, source, at)) < len(source):
        if source[at] == "(" and ASSIGNMENT.fullmatch(source, start, at):
            at = _end_of_commands(source, at)
        elif source[at] == "(" and at > start and source[at - 1] in "?*+@!":
            at = _end_of_pair(source, at)
        elif source[at] in " \t\n;&|()<>":
            break
        else:
            at = end_of_part(source, at)
    return at


def _end_of_pair(source: str, start: int) -> int:
    """Return the offset after the bracket that closes the one at `start`."""
    opener, at = source[start], start + 1
    while at < len(source) and source[at] != _CLOSERS[opener]:
        at = _end_of_pair(source, at) if source[at] == opener != "{" else end_of_part(source, at)
    if at == len(source):
        raise LexError(start, opener)
    return at + 1


def _end_of_commands(source: str, start: int) -> int:
    """Return the offset after the `)` that closes the one at `start`, skipping those of `case` patterns."""
    depth = cases = 0
    for token in scan(source, start + 1):
        text = "" if token.kind == "document" else source[token.start : token.end]
        cases += (text == "case" and "esac" in source[token.end :]) - (text == "esac")
        if text == ")" and not depth and cases <= 0:
            return token.end
        depth = max(0, depth + (text == "(") - (text == ")"))
    raise LexError(start, "(")
