"""TensorBoard's event files."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from rlpatch.telemetry.saved import SavedFile
from rlpatch.tools.diagnose.readers.names import column_of
from rlpatch.tools.diagnose.readers.rows import LARGEST, Rows
from rlpatch.tools.diagnose.table import Steps

LONGEST_EVENT = 1 << 26
_LENGTH, _CHECKSUM = 12, 4  # a record is its length and that length's checksum, the event, and the event's checksum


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


def _read(encoded: bytes, rows: Rows) -> None:
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    try:
        event = Event.FromString(encoded)
        for value in event.summary.value:
            if 0 <= event.step < LARGEST and (column := column_of(str(value.tag))):
                rows.add(event.step, {column[0]: _scalar(value) * column[1]})
    except (DecodeError, ValueError, KeyError, struct.error):
        rows.unused_lines += 1


def _scalar(value: Any) -> float:
    tensor = value.tensor
    if tensor.tensor_content:
        return float(struct.unpack({1: "<f", 2: "<d"}[tensor.dtype], tensor.tensor_content)[0])
    (number,) = [value.simple_value] if value.HasField("simple_value") else tensor.float_val or tensor.double_val
    return float(number)
