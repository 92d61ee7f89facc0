"""Batched inference with a frozen encoder on one device."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from av.video.frame import VideoFrame
from numpy.typing import NDArray
from torch import Tensor

from epic_common.config import FeatureSpec, HardwareConfig
from epic_common.errors import EpicError
from epic_common.models.clip_batches import ClipBatch, ClipReader, ClipRequest
from epic_common.models.encoders import describe_encoder, load_encoder
from epic_common.runtime.hardware import (
    create_autocast,
    get_precision_name,
    select_device,
    select_dtype,
    use_device,
)
from epic_common.spans import Span
from epic_common.video.pixels import FrameConverter
from epic_extract.detectors.inference_optimization import optimize_for_inference, use_onednn
from epic_extract.encoders.frame_source import DecodedBatch
from epic_extract.encoders.int8 import has_int8, quantize_encoder
from epic_extract.encoders.pixels import EncoderInput
from epic_extract.encoders.rotary import tabulate_rotations

log = logging.getLogger("epic.extract")

_PIXELS_PER_BATCH = {"cuda": 2**24, "cpu": 2**18}


class Embedder:
    """The frozen encoder of `spec` at `revision`, optimised for inference: a `FrameConsumer`."""

    def __init__(self, spec: FeatureSpec, revision: str, hardware: HardwareConfig) -> None:
        self._spec = spec
        self.frame_count = spec.frames
        self.device = select_device(hardware.device)
        self._dtype = select_dtype(spec.precision, self.device, is_frozen=True)
        self.metadata = describe_encoder(spec, revision)
        self.precision = get_precision_name(self._dtype)
        self._encoder = load_encoder(spec, self.metadata)
        tabulate_rotations(self._encoder)
        optimize_for_inference(self._encoder, self.device, self._dtype)
        if self.device.type == "cpu" and self._dtype == torch.float32:
            if spec.quantize and spec.precision == "auto" and has_int8():
                quantize_encoder(self._encoder)
                self.precision = "int8"
            use_onednn(self._encoder)
        self.input = EncoderInput(spec, self.metadata, self.device)
        # On a CPU, batching is faster only for single-frame clips.
        is_batched = self.device.type == "cuda" or spec.frames == 1
        max_clips = _PIXELS_PER_BATCH[self.device.type] // (spec.frames * spec.crop**2) * is_batched
        self.batch_size = spec.micro_batch or max(max_clips, 1)
        # Quantisation would amplify the rounding errors that depend on the batch size.
        if self.precision == "int8":
            self.batch_size = 1
        log.info("Running %s on %s, %s.", spec.backbone, self.device, self.precision)

    def decode_clip_store(
        self, path: Path, batches: Sequence[Sequence[Span]]
    ) -> Generator[DecodedBatch]:
        """Decode the clips of `batches` from the clip store file `path`."""
        with closing(ClipReader(self._spec.frames)) as reader:
            for spans in batches:
                requests = [ClipRequest(path, span, self._spec.scale) for span in spans]
                yield DecodedBatch(self, spans, reader.read_clips(requests))

    def prepare_frame(self, converter: FrameConverter, frame: VideoFrame) -> Tensor:
        return self.input.crop_source_frame(converter, frame)

    def compute_features(self, clips: Tensor) -> Tensor:
        """Return the float16 features, on the CPU, of the normalised `clips` (B, 3, T, H, W)."""
        with (
            torch.inference_mode(),
            use_device(self.device, self._dtype),
            create_autocast(self.device, self._dtype),
        ):
            tokens: Tensor = self._encoder(clips)
        return (tokens if self._spec.token_grid else tokens.mean(dim=1)).half().cpu()

    def compute_rows(self, clips: ClipBatch | Sequence[list[Tensor]]) -> NDArray[np.float16]:
        """Return each clip's mean token (B, feature_dim), or token grid (B, tokens, feature_dim).

        Raises:
            EpicError: If the batch does not fit in memory, or the features are not finite.
        """
        try:
            rows: NDArray[np.float16] = self.compute_features(
                self.input.normalize_clips(clips)
            ).numpy()
        except torch.OutOfMemoryError as error:
            raise EpicError(
                "a batch of clips does not fit in memory. Lower train.micro_batch."
            ) from error
        if not np.isfinite(rows).all():
            raise EpicError('the encoder\'s output is not finite. Set train.precision = "fp32".')
        return rows
