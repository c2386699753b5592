"""Text that remembers which line each character came from, and which parts cannot be known."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from rlpatch.config.launch import HOLE


@dataclass(frozen=True)
class Text:
    chars: str = ""
    lines: tuple[int, ...] = ()

    @classmethod
    def on(cls, line: int, chars: str) -> Text:
        return cls(chars, (line,) * len(chars))

    @classmethod
    def numbered(cls, chars: str) -> Text:
        return cls.join(cls.on(number, row + "\n") for number, row in enumerate(chars.split("\n"), 1))

    @classmethod
    def join(cls, parts: Iterable[Text], separator: str = "") -> Text:
        spaced = list(parts)
        if len(spaced) == 1:
            return spaced[0]
        if separator:
            spaced = [each for part in spaced for each in (cls.on(part.line, separator), part)][1:]
        return cls("".join(part.chars for part in spaced), tuple(chain.from_iterable(part.lines for part in spaced)))

    def __getitem__(self, span: slice) -> Text:
        return Text(self.chars[span], self.lines[span])

    @property
    def line(self) -> int:
        return self.lines[0] if self.lines else 0

    @property
    def known(self) -> bool:
        return HOLE not in self.chars
