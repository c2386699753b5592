"""Values as a command line spells them."""

import math
import re

from rlpatch.check.launch import UNKNOWN
from rlpatch.check.shell.text import HOLE

_WORDS = {"true": True, "false": False, "null": None}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(rf"\s*({_QUOTED}|[][{{}},:]|(?:\$\{{[^}}]*\}}|[^][{{}},:])+)")


def scalar(text: str) -> object:
    if HOLE in text:
        return UNKNOWN
    if re.fullmatch(_QUOTED, text):
        return text[1:-1]
    if re.fullmatch(r"[-+]?(0|[1-9](_?[0-9]){0,30})", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?", text):
        return float(text) if math.isfinite(float(text)) else text
    return _WORDS.get(text.lower(), text)


def parse(text: str) -> object:
    """A scalar, or a list or dict as Hydra and OmegaConf write them on one line."""
    text = text.strip()
    if not text.startswith(("[", "{")) or HOLE in text:
        return scalar(text)
    tokens = [token.strip() for token in reversed(_TOKEN.findall(text)) if token.strip()]
    try:
        value = _take(tokens)
    except (IndexError, RecursionError):
        return text
    return text if tokens else value


def _take(tokens: list[str]) -> object:
    first = tokens.pop()
    if first not in ("[", "{"):
        while tokens[-1] not in (",", "]", "}"):  # a colon may be part of the text
            first += tokens.pop()
        return scalar(first)
    pairs = []
    while tokens[-1] != ("]" if first == "[" else "}"):
        key = (tokens.pop(), tokens.pop())[0].strip("'\"") if first == "{" else ""
        pairs.append((key, _take(tokens)))
        if tokens[-1] == ",":
            tokens.pop()
    tokens.pop()
    return dict(pairs) if first == "{" else [value for _, value in pairs]
