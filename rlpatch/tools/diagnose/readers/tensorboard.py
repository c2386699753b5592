"""Read TensorBoard event files, with TensorBoard's own loader."""

import tempfile
from collections.abc import Iterable

from rlpatch.core.errors import RecordError
from rlpatch.telemetry.saved import SavedFile
from rlpatch.tools.diagnose.readers.names import column_of
from rlpatch.tools.diagnose.readers.rows import LARGEST, Rows
from rlpatch.tools.diagnose.table import Steps

_FRAMING_BYTES = 16  # around each event: its length and two checksums


def is_event_file(start: bytes) -> bool:
    """Return whether a file that starts with these bytes holds TensorBoard events."""
    return start[4:8] == bytes(4) and b"brain.Event:" in start[:64]


def read_events(files: Iterable[SavedFile]) -> Steps:
    """Return the steps in these event files, each of which is one start of the job."""
    rows = Rows()
    for file in files:
        rows.restart()
        _add_scalars(file, rows)
    return rows.table("tensorboard")


def _add_scalars(file: SavedFile, rows: Rows) -> None:
    try:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise RecordError(
            f"{file.name} holds TensorBoard events. To read them, run `pip install tensorboard` ({error})."
        ) from None

    # The loader takes only the path of a plain file, and this one may be compressed or a pipe.
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(file.pieces())
        copy.flush()
        unread_bytes = copy.tell()
        for serialized in RawEventFileLoader(copy.name).Load():
            unread_bytes -= len(serialized) + _FRAMING_BYTES
            event = Event.FromString(serialized)
            for value in event.summary.value:
                column = column_of(str(value.tag))
                if column is None or not 0 <= event.step < LARGEST:
                    continue
                name, factor = column
                try:
                    scalar = value.simple_value if value.HasField("simple_value") else make_ndarray(value.tensor).item()
                    rows.add(event.step, {name: float(scalar) * factor})
                except (TypeError, ValueError, KeyError):  # a histogram or a text under a metric's name
                    rows.unused_lines += 1
    if unread_bytes:  # the loader stops silently at a damaged event
        rows.unused_lines += 1
