"""Read a log or a run record in pieces, from a file or standard input, compressed or not."""

import codecs
import contextlib
import importlib
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.rows import printable

STANDARD_INPUT = Path("-")
LONGEST_LINE = 1 << 24  # characters; this bounds the memory that reading takes
PIECE = 1 << 20  # bytes
CUT_SHORT = "\n(cut short)\n"
# Imported on demand: every worker imports this module, and some builds of Python lack bz2 or lzma.
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_ROTATION_HOLE = re.compile(rb"\A\0{4,}")  # a log that was truncated while its job ran starts with zeros


class SavedFile:
    """A file that is read once, from start to end.

    `start` holds its first bytes, which show its format. `cut_short` is set once a damaged archive has been read as far
    as it can be.
    """

    def __init__(self, path: Path) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else printable(path)
        self.cut_short = False
        self._pieces = self._read(path)
        self.start = _ROTATION_HOLE.sub(b"", next(self._pieces, b""))
        if self.cut_short and not self.start:
            raise RecordError(f"{self.name} is compressed, but cut short or damaged, and nothing in it can be read")

    def pieces(self) -> Iterator[bytes]:
        """Yield the file's decompressed bytes."""
        yield self.start
        yield from self._pieces

    def text(self) -> Iterator[str]:
        """Yield whole lines, many at a time, with CR and CRLF turned into LF."""
        decoder = codecs.getincrementaldecoder(encoding_of(self.start))("replace")
        newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
        unfinished = ""
        for piece in self.pieces():
            text = unfinished + newlines.decode(piece)
            if len(text) > LONGEST_LINE and text.find("\n", 0, LONGEST_LINE + 1) < 0:
                raise RecordError(f"{self.name} has a line of over {LONGEST_LINE:,} characters, which is the limit")
            end = text.rfind("\n") + 1
            if end:
                yield text[:end]
            unfinished = text[end:]
        if last_line := unfinished + newlines.decode(b"", final=True):
            yield last_line + "\n"
        elif self.cut_short:
            yield CUT_SHORT  # so that a reader counts one damaged line

    def _read(self, path: Path) -> Iterator[bytes]:
        try:
            with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
                magic = file.peek(8)  # type: ignore[union-attr]
                module = next((name for prefix, name in _DECOMPRESSORS.items() if magic.startswith(prefix)), None)
                if module:
                    yield from self._decompressed(importlib.import_module(module).open(file))
                else:
                    yield from iter(lambda: file.read(PIECE), b"")
        except (OSError, ImportError) as error:
            raise RecordError(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from None

    def _decompressed(self, archive: io.BufferedIOBase) -> Iterator[bytes]:
        """Yield an archive's content, up to the first damage."""
        piece = b""
        try:
            while more := archive.read1(PIECE):  # `read` would lose what it had when it met the damage
                piece += more
                if len(piece) >= PIECE // 4:
                    yield piece
                    piece = b""
        except Exception:  # each decompressor has error types of its own
            self.cut_short = True
        yield piece


def encoding_of(start: bytes) -> str:
    """Return the name of the Unicode encoding of a file that starts with these bytes."""
    return json.detect_encoding(start)
