"""Conversion of samples to model inputs on the model's device."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_common.models.clip_transform import ClipTransform
from epic_common.runtime.progress import create_progress_bar
from epic_common.stores.runs import RunRecord
from epic_train.data.feature_reader import FeatureReader
from epic_train.data.samples import Sample, SampleReader, load_batches
from epic_train.engine.device_context import DeviceContext
from epic_train.models.features import Objects


class ModelBatch(NamedTuple):
    """The inputs of one forward pass, and the segment index of each clip."""

    clips: Tensor  # (B, channels, T, H, W), or cached features (B, tokens, width)
    objects: Objects
    segments: Tensor  # (B,), indices into `FeatureReader.segments`


class BatchLoader:
    """A source of `ModelBatch`es for the segments of a `FeatureReader`.

    Cached clip features stay on the device. If objects are pooled too, no worker is started.
    """

    def __init__(
        self, reader: FeatureReader, record: RunRecord, context: DeviceContext, reads_boxes: bool
    ) -> None:
        self.reader = reader
        self._context = context
        self._reads_boxes = reads_boxes
        self._sample_reader = SampleReader(reader, reads_boxes)
        run = self._run = NetworkConfig.narrow_type(reader.requirements.run)
        self.cached_features: Tensor | None = None
        """The clip features of every scored view: (views, tokens, width)."""
        if run.decodes_clips:
            self._transform = ClipTransform(
                run.crop, record.mean, record.std, context.device, bool(run.flow_method)
            )
        else:
            self.cached_features, self._pooled_objects = (
                tensor.to(context.device) for tensor in self._read_cached_features(record)
            )

    def iter_batches(
        self, batches: Iterable[Sequence[Sample]]
    ) -> Generator[ModelBatch, None, None]:
        """Yield a `ModelBatch` for each list of samples in `batches`.

        Closing the generator stops the workers.
        """
        features = self.cached_features
        context = self._context
        if features is not None and not self._reads_boxes:
            for samples in batches:
                indices = torch.tensor(
                    [
                        (self._sample_reader.get_cached_row(sample), sample.segment_index)
                        for sample in samples
                    ]
                )
                rows, segments = indices.to(context.device, non_blocking=True).unbind(1)
                objects = Objects.from_pooled(self._pooled_objects[rows].float())
                yield ModelBatch(features[rows].float(), objects, segments)
            return
        with closing(
            load_batches(self._sample_reader, batches, context.worker_count, context.device)
        ) as loaded_batches:
            for clips, objects, segments in loaded_batches:
                if isinstance(clips, Tensor):
                    assert features is not None
                    yield ModelBatch(features[clips].float(), objects, segments)
                else:
                    yield ModelBatch(self._transform(clips), objects, segments)

    def _read_cached_features(self, record: RunRecord) -> tuple[Tensor, Tensor]:
        """Return the clip features and the pooled object features of all scored views."""
        reader = self.reader
        sampler = reader.sampler
        run = self._run
        view_count = sum(len(sampler.list_positions(segment)) for segment in reader.segments)
        # External features may have any scale, which could overflow half precision.
        dtype = np.float32 if run.clip_features else np.float16
        clips = np.empty((view_count, np.prod(run.token_grid or 1), record.clip_width), dtype)
        objects = np.empty(
            (view_count, 0 if self._reads_boxes else record.object_width), np.float16
        )
        offset = 0
        groups = itertools.groupby(reader.segments, lambda segment: segment.video_id)
        for video_id, segments in create_progress_bar(groups, "pool", len(reader.videos), delay=2):
            duration = reader.videos[video_id].duration
            views = [
                view
                for segment in segments
                for view in sampler.list_scored_views(segment, duration)
            ]
            rows = slice(offset, offset := offset + len(views))
            features = reader.read_clip_features(video_id, views)
            if features.shape[2] != record.clip_width:
                raise EpicError(
                    f"The clip features in {reader.videos[video_id].frames.path} have width "
                    f"{features.shape[2]}, but the model expects {record.clip_width}."
                )
            clips[rows] = features
            if not self._reads_boxes:
                objects[rows] = reader.read_pooled_objects(video_id, views)
        return torch.from_numpy(clips), torch.from_numpy(objects)
