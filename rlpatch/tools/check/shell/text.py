"""Text that remembers which line each character came from, and which parts cannot be known."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from rlpatch.config.launch import HOLE


@dataclass(frozen=True)
class Text:
    """A string with the source line of each character. `HOLE` marks a part that cannot be known."""

    chars: str = ""
    lines: tuple[int, ...] = ()

    @classmethod
    def on(cls, line: int, chars: str) -> Text:
        """Return text that is all attributed to one line."""
        return cls(chars, (line,) * len(chars))

    @classmethod
    def numbered(cls, chars: str) -> Text:
        """Return a whole file's text, with its lines numbered from 1."""
        return cls.join(cls.on(number, line + "\n") for number, line in enumerate(chars.split("\n"), 1))

    @classmethod
    def join(cls, parts: Iterable[Text], separator: str = "") -> Text:
        """Join texts, as `str.join` does. A separator takes the line of the part after it."""
        spaced = list(parts)
        if len(spaced) == 1:
            return spaced[0]
        if separator:
            spaced = [piece for part in spaced for piece in (cls.on(part.line, separator), part)][1:]
        return cls("".join(part.chars for part in spaced), tuple(chain.from_iterable(part.lines for part in spaced)))

    def __getitem__(self, span: slice) -> Text:
        return Text(self.chars[span], self.lines[span])

    @property
    def line(self) -> int:
        """Return the line of the first character, or 0 for an empty text."""
        return self.lines[0] if self.lines else 0

    @property
    def known(self) -> bool:
        """Return whether no part of the text is unknown."""
        return HOLE not in self.chars
