"""Batched detection across videos, with each result routed to its video's cache writer."""

import numpy as np
import torch

from epic_common.errors import EpicError
from epic_common.runtime.hardware import get_precision_name
from epic_common.video.pixels import Pixels
from epic_extract.detectors import Detections, Detector
from epic_extract.producers.cache_writer import DetectorInfo, Frame

# Pixel budgets per batch. On a CPU, one large image already saturates the cores.
_CPU_BATCH_PIXELS = 2**19
_PIXELS_PER_GPU_BYTE = 1 / 2500
_MAX_BATCH_SIZE = 32


class Batcher:
    """A buffer that groups frames by shape, runs the detector on them and writes the results."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._frames_by_shape: dict[tuple[int, ...], list[Frame]] = {}
        self._in_flight: tuple[list[Frame], Detections, torch.cuda.Event | None] | None = None
        self.written: list[tuple[Frame, int]] = []
        """The written frames, each with its box count. The caller clears this list."""

    def add_frame(self, frame: Frame) -> None:
        """Buffer `frame`, and launch the oldest shape's batch if the buffer is full."""
        self._frames_by_shape.setdefault(frame.pixels.shape, []).append(frame)
        # The limit applies to the total, so that memory stays bounded with many frame shapes.
        if sum(map(len, self._frames_by_shape.values())) >= self._get_batch_size(frame.pixels):
            self._launch_batch(next(iter(self._frames_by_shape)))

    def clear_buffers(self) -> None:
        """Discard the frames that remain from a failed job."""
        self._frames_by_shape = {}
        self._in_flight = None
        self.written = []

    def flush_batches(self) -> None:
        """Run the detector on all buffered frames, and write all results."""
        for shape in list(self._frames_by_shape):
            self._launch_batch(shape)
        self._write_results()

    def _get_batch_size(self, pixels: Pixels) -> int:
        """Return `detections.batch_size`, or else the number of frames within the pixel budget."""
        device = self.detector.device
        pixel_budget = float(_CPU_BATCH_PIXELS)
        if device.type == "cuda":
            pixel_budget = (
                torch.cuda.get_device_properties(device).total_memory * _PIXELS_PER_GPU_BYTE
            )
        default_size = min(max(int(pixel_budget * 3 / pixels.size), 1), _MAX_BATCH_SIZE)
        return self.detector.config.batch_size or default_size

    def _launch_batch(self, shape: tuple[int, ...]) -> None:
        """Start detection on the buffered frames of `shape`. On a GPU, it is asynchronous."""
        frames = self._frames_by_shape.pop(shape)
        is_cuda = self.detector.device.type == "cuda"
        batch = torch.empty((len(frames), *shape), dtype=torch.uint8, pin_memory=is_cuda)
        np.stack([frame.pixels for frame in frames], out=batch.numpy())
        try:
            detections = self.detector.detect_objects(batch).to_host()
        except torch.OutOfMemoryError as error:
            raise EpicError(
                f"A batch of {len(frames)} frames does not fit in memory. "
                "Lower detections.batch_size."
            ) from error
        # The previous batch's rows are written while the GPU computes this batch.
        ready_event = (
            torch.cuda.current_stream(self.detector.device).record_event() if is_cuda else None
        )
        self._write_results()
        self._in_flight = frames, detections, ready_event
        if not is_cuda:
            self._write_results()

    def _write_results(self) -> None:
        """Wait for the in-flight batch, check that it is finite, and write its rows."""
        if self._in_flight is None:
            return
        (frames, detections, ready_event) = self._in_flight
        self._in_flight = None
        if ready_event is not None:
            ready_event.synchronize()
        if not (
            detections.finite
            and all(box_features.isfinite().all() for box_features in detections.features.values())
        ):
            raise EpicError(
                f"The detector's output for {frames[0].writer.task.video_id} is not finite, or "
                "exceeds float16's range. Check the detector's weights, "
                'or set detections.precision = "fp32".'
            )
        detector_info = DetectorInfo(
            self.detector.revision, get_precision_name(self.detector.dtype), self.detector.classes
        )
        for index, frame in enumerate(frames):
            row = {
                name: getattr(detections, name)[index].numpy()
                for name in ("count", "boxes", "scores", "labels")
            }
            features = {
                feature_kind: box_features[index].numpy()
                for feature_kind, box_features in detections.features.items()
            }
            frame.writer.write_row(frame.tick, row, features, detector_info)
            self.written.append((frame, int(row["count"])))
