"""A file as someone saved it: packed or not, in any Unicode encoding, or on standard input. It is read in pieces."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.rows import printable

STANDARD_INPUT = Path("-")
LONGEST_LINE = 1 << 24  # characters
MOST_UNPACKED = 16 << 30
MOST_PACKING, ANY_PACKING_UP_TO = 200, 64 << 20  # logs pack about tenfold
PIECE = 1 << 20
CUT_SHORT = "\n(cut short)\n"
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class _Counted(io.RawIOBase):
    """A pipe cannot say how much of it has been read."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.count = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto(buffer)
        self.count += size
        return size


class SavedFile:
    def __init__(self, path: Path) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else printable(path)
        self.cut_short = False
        self._pieces = self._read(path)
        self.start = next(self._pieces, b"")

    def pieces(self) -> Iterator[bytes]:
        yield self.start
        yield from self._pieces

    def text(self) -> Iterator[str]:
        """Whole lines, many at a time. A carriage return ends a line too."""
        decoder = codecs.getincrementaldecoder(encoding_of(self.start))("replace")
        newlines, rest = io.IncrementalNewlineDecoder(decoder, translate=True), ""
        for piece in self.pieces():
            text = newlines.decode(piece)
            end = text.rfind("\n") + 1
            if len(rest) + (text.find("\n") if end else len(text)) > LONGEST_LINE:
                raise RecordError(f"{self.name} has a line of over {LONGEST_LINE:,} characters, which is the limit")
            if end:
                yield rest + text[:end]
            rest = text[end:] if end else rest + text
        if rest := rest + newlines.decode(b"", final=True):
            yield rest + "\n"
        elif self.cut_short:
            yield CUT_SHORT

    def _read(self, path: Path) -> Iterator[bytes]:
        try:
            with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
                packed = _Counted(file)
                stream = io.BufferedReader(packed)
                unpack = next((each for magic, each in _UNPACKERS.items() if stream.peek(8).startswith(magic)), None)
                yield from self._unpacked(unpack(stream), packed) if unpack else iter(lambda: stream.read(PIECE), b"")
        except OSError as error:
            raise RecordError(f"cannot read {self.name}: {error.strerror or error}") from None

    def _unpacked(self, stream: Any, packed: _Counted) -> Iterator[bytes]:
        size, piece = 0, b""
        try:
            while more := stream.read1(PIECE):  # `read` would lose what it had when it met the damage
                size, piece = size + len(more), piece + more
                if size > min(MOST_UNPACKED, max(ANY_PACKING_UP_TO, MOST_PACKING * packed.count)):
                    raise RecordError(
                        f"{self.name} unpacks to over {MOST_PACKING} times its size or {MOST_UNPACKED >> 30} GiB, "
                        "which is the limit. If it is a real log, unpack it first."
                    )
                if len(piece) >= PIECE // 4:
                    yield piece
                    piece = b""
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
            self.cut_short = True
        yield piece


def encoding_of(start: bytes) -> str:
    """UTF-8, 16 or 32, with or without a mark. A log that was rotated while open starts with a run of zeros."""
    return json.detect_encoding(re.sub(rb"^\0{4,}", b"", start[:4096]))
