"""TensorBoard's event files. The few protobuf fields of a scalar are read here, so that nothing need be installed."""

import struct
from collections.abc import Iterable, Iterator

from rlpatch.diagnose.readers.names import column_of
from rlpatch.diagnose.readers.rows import LARGEST, Rows
from rlpatch.diagnose.table import Steps
from rlpatch.telemetry.saved import SavedFile

LONGEST_EVENT = 1 << 26
_LENGTH, _CHECKSUM = 12, 4  # a record is its length and that length's checksum, the event, and the event's checksum
# Field numbers in event.proto, summary.proto and tensor.proto.
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_FORMATS = {1: "<f", 2: "<d"}  # by dtype


def is_event_file(start: bytes) -> bool:
    return start[4:8] == bytes(4) and b"brain.Event:" in start[:64]


def read_events(files: Iterable[SavedFile]) -> Steps:
    """Each file is one start of the job."""
    rows = Rows()
    for file in files:
        rows.restart()
        try:
            for event in _events(file.pieces()):
                _read(event, rows)
        except EOFError:
            rows.unused_lines += 1
    return rows.table("tensorboard")


def _events(pieces: Iterable[bytes]) -> Iterator[bytes]:
    data = b""
    for piece in pieces:
        data, at = data + piece, 0
        while len(data) - at >= _LENGTH:
            length = int.from_bytes(data[at : at + 8], "little")
            if not 0 < length <= LONGEST_EVENT:
                raise EOFError
            if at + _LENGTH + length + _CHECKSUM > len(data):
                break
            yield data[at + _LENGTH : at + _LENGTH + length]
            at += _LENGTH + length + _CHECKSUM
        data = data[at:]
    if data:
        raise EOFError


def _read(event: bytes, rows: Rows) -> None:
    try:
        fields = dict(_fields(event))
        number = _integer(fields.get(_STEP, b"\0"), 0)[0]
        for _, encoded in _fields(fields.get(_SUMMARY, b"")):
            value = dict(_fields(encoded))
            if number < LARGEST and (column := column_of(value.get(_TAG, b"").decode(errors="replace"))):
                rows.add(number, {column[0]: _scalar(value) * column[1]})
    except (IndexError, KeyError, struct.error):
        rows.unused_lines += 1


def _scalar(value: dict[int, bytes]) -> float:
    if _SIMPLE_VALUE in value:
        return float(struct.unpack("<f", value[_SIMPLE_VALUE])[0])
    tensor = dict(_fields(value[_TENSOR]))
    content = tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor[_DOUBLES]
    return float(struct.unpack(_FORMATS[tensor[_DTYPE][0]], content)[0])


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(message):
        key, at = _integer(message, at)
        if key & 7 == 0:
            length = _integer(message, at)[1] - at
        elif key & 7 == 2:
            length, at = _integer(message, at)
        else:
            length = {1: 8, 5: 4}[key & 7]
        yield key >> 3, message[at : at + length]
        at += length


def _integer(data: bytes, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise IndexError("a varint has at most ten bytes")
