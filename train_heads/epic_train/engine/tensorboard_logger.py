"""The run's TensorBoard log."""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from epic_common.stores.runs import RunDirectory


class TensorBoardLogger:
    """An event file writer that is active only on the main rank.

    TensorBoard discards the events after `step` that a killed process wrote. Its `EventFileWriter`
    is not used, because a full disk would print a traceback from that writer's thread.
    """

    def __init__(self, directory: RunDirectory, step: int, is_main_rank: bool) -> None:
        self._writer = None
        if is_main_rank:
            path = directory.path / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
            path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = RecordWriter(path.open("wb", buffering=0))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write_event(step=step, summary=Summary(value=scalars))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write_event(self, **fields: object) -> None:
        if self._writer:
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
