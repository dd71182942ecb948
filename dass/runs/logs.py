"""A run's curves for TensorBoard."""

import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from dass.errors import DassError
from dass.files import write_atomically

LOG_FILE = "events.out.tfevents.dass"


class Logs:
    """Starts from the checkpoint's epochs, so that a resumed run has each exactly once."""

    def __init__(self, folder: Path, epochs: Sequence[Mapping[str, float]]) -> None:
        self.path = folder / LOG_FILE
        earlier = (_record(epoch, values) for epoch, values in enumerate(epochs, start=1))
        write_atomically(self.path, b"".join([_record(0, {}), *earlier]))

    def add(self, epoch: int, values: Mapping[str, float]) -> None:
        # TensorBoard's own writer has a thread, from which a full disk would not be reported.
        try:
            with self.path.open("ab") as file:
                file.write(_record(epoch, values))
        except OSError as error:
            raise DassError(f"{self.path}: cannot be written: {error.strerror}") from error


def _record(epoch: int, values: Mapping[str, float]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(
        wall_time=time.time(), step=epoch, file_version=None if values else "brain.Event:2"
    )
    for tag, value in values.items():
        event.summary.value.add(tag=tag, simple_value=value)
    RecordWriter(buffer := io.BytesIO()).write(event.SerializeToString())
    return buffer.getvalue()
