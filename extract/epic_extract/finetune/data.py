"""The dataset and batch sampler for mmdetection's pipeline and metric.

Call `import_mmdet` before importing this module.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import mmcv
import numpy as np
from mmengine.dataset import Compose
from torch.utils.data import Dataset

from epic_common.config import DetectionsConfig, FinetuneConfig
from epic_common.errors import EpicError
from epic_common.video.image_sets import Blob
from epic_extract.detectors.mmdet_setup import import_mmdet
from epic_extract.finetune.boxes import AnnotatedImage

_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")


class AnnotatedImageDataset(Dataset[dict[str, Any]]):
    """A dataset of annotated images, indexed by (image index, augmentation seed)."""

    def __init__(
        self,
        images: list[AnnotatedImage],
        blobs: dict[str, Blob],
        classes: tuple[str, ...],
        detections: DetectionsConfig,
        augment: bool,
    ) -> None:
        self._images = images
        self._blobs = blobs
        self.metainfo = {"classes": classes}
        scale = detections.long_side, detections.size
        transforms: list[dict[str, Any]] = [{"type": "Resize", "scale": scale, "keep_ratio": True}]
        if augment:
            scales = [(detections.long_side, round(0.8 * detections.size)), scale]
            transforms = [
                {"type": "LoadAnnotations", "with_bbox": True},
                {"type": "RandomResize", "scale": scales, "keep_ratio": True},
                {"type": "RandomFlip", "prob": 0.5},
            ]
        self._transforms = [*transforms, {"type": "PackDetInputs", "meta_keys": _META_KEYS}]

    @functools.cached_property
    def _pipeline(self) -> Any:
        # Built lazily, because a spawned worker cannot unpickle mmdetection's transforms
        # until it has called `import_mmdet`.
        import_mmdet()
        return Compose(self._transforms)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, key: Any) -> dict[str, Any]:
        index, seed = key
        image = self._images[index]
        blob = self._blobs[image.name]
        image_bytes = blob.read()
        pixels = mmcv.imfrombytes(image_bytes) if image_bytes else None
        if pixels is None:
            raise EpicError(f"The image {image.name} in {blob.path} is corrupt.")
        height, width = pixels.shape[:2]
        instances = []
        for label, corners, is_crowd in image.boxes:
            x1, y1, x2, y2 = np.clip(corners, 0, [width, height] * 2).tolist()
            if x2 - x1 >= 1 and y2 - y1 >= 1:
                instances.append(
                    {"bbox": [x1, y1, x2, y2], "bbox_label": label, "ignore_flag": int(is_crowd)}
                )
        np.random.seed(seed)  # mmdetection's transforms use the global random generator.
        shapes = dict.fromkeys(("ori_shape", "img_shape"), (height, width))
        sample: dict[str, Any] = self._pipeline(
            {
                "img": pixels,
                "img_id": index,
                "img_path": image.name,
                "instances": instances,
                **shapes,
            }
        )
        return sample


class ResumableBatchSampler:
    """A sampler that yields one batch for each step from `first_step` on.

    The batch of a step depends only on the seed, so resumed training is reproducible.
    """

    def __init__(self, config: FinetuneConfig, image_count: int, first_step: int) -> None:
        self._config = config
        self._image_count = image_count
        self._first_step = first_step
        self.steps_per_epoch = math.ceil(image_count / config.batch_size)
        self.step_count = self.steps_per_epoch * config.epochs

    def __len__(self) -> int:
        return self.step_count - self._first_step

    def __iter__(self) -> Iterator[list[Any]]:
        first_epoch, skipped_steps = divmod(self._first_step, self.steps_per_epoch)
        for epoch in range(first_epoch, self._config.epochs):
            rng = np.random.default_rng([self._config.seed, epoch])
            order = rng.permutation(self._image_count)
            augmentation_seeds = rng.integers(2**32, size=self._image_count)
            keys = list(zip(order.tolist(), augmentation_seeds.tolist(), strict=True))
            for step in range(skipped_steps if epoch == first_epoch else 0, self.steps_per_epoch):
                yield keys[step :: self.steps_per_epoch]
