"""Input preprocessing for frozen encoders, from the clip store or from the source video."""

from collections.abc import Sequence

import torch
from av.video.frame import VideoFrame
from torch import Tensor
from torch.nn import functional

from epic_common.config import FeatureSpec
from epic_common.models.clip_batches import ClipBatch
from epic_common.models.clip_transform import ClipTransform
from epic_common.stores.embeddings import EncoderMetadata
from epic_common.video.pixels import FrameConverter, Pixels

_OVERSAMPLING = 2
"""The ratio of a clip's resolution after FFmpeg's fast downscaling to its final resolution."""


class EncoderInput:
    """The sampling, cropping and normalisation of the input clips that `spec` describes."""

    def __init__(self, spec: FeatureSpec, metadata: EncoderMetadata, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        self._transform = ClipTransform(spec.crop, metadata.mean, metadata.std, device)
        self._mean, self._std = (
            255 * torch.tensor(values, device=device).view(3, 1, 1)
            for values in (metadata.mean, metadata.std)
        )

    def crop_source_frame(self, converter: FrameConverter, frame: VideoFrame) -> Tensor:
        """Convert the decoded `frame` to a uint8 RGB crop (3, crop, crop)."""
        spec = self._spec
        # An image encoder is sensitive to the resampling filter, and it reads few frames.
        if spec.fps:
            return self.crop_image(converter.to_rgb(frame))
        size = converter.fit_size(round(_OVERSAMPLING * spec.crop / (spec.scale or 1)))
        return self.crop_image(converter.to_rgb(frame, size))

    def crop_image(self, image: Pixels) -> Tensor:
        """Crop and resize the uint8 `image` (H, W, 3) to (3, crop, crop), as SigLIP does."""
        if scale := self._spec.scale:
            crop_size = max(round(scale * min(image.shape[:2])), 1)
            top, left = ((dimension - crop_size) // 2 for dimension in image.shape[:2])
            image = image[top : top + crop_size, left : left + crop_size]
        batch = torch.from_numpy(image)[None].movedim(3, 1)
        resized_batch: Tensor = functional.interpolate(
            batch, self._spec.crop, mode="bilinear", antialias=True
        )
        return resized_batch[0]

    def normalize_clips(self, clips: ClipBatch | Sequence[list[Tensor]]) -> Tensor:
        """Return normalised clips (B, 3, T, crop, crop) on the device.

        `clips` are from the clip store, or are B lists of T crops. An empty list is a black clip.
        """
        if isinstance(clips, ClipBatch):
            return self._transform(clips.to(self._device))
        spec = self._spec
        black_clip = [torch.zeros(3, spec.crop, spec.crop, dtype=torch.uint8)] * spec.frames
        pixels = torch.stack([torch.stack(crops or black_clip) for crops in clips])
        return ((pixels.to(self._device) - self._mean) / self._std).transpose(1, 2)
