"""Reading of a batch's clips and objects, in the main process or in loader workers."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from epic_common.config import NetworkConfig
from epic_common.models.clip_batches import ClipBatch, ClipReader, ClipRequest
from epic_common.runtime.loader import Loader
from epic_common.sampling import View
from epic_train.data.feature_reader import FeatureReader
from epic_train.models.features import Objects


class Sample(NamedTuple):
    """The parameters of one clip of a segment.

    They include every random choice, so that any worker reads the same pixels.
    """

    segment_index: int
    """Index into `FeatureReader.segments`."""
    position: float
    scale: float
    x: float = 0.5
    y: float = 0.5
    flip: bool = False


class Batch(NamedTuple):
    """The clips and objects of a list of samples, before the clip transform."""

    clips: ClipBatch | Tensor
    """Pixel planes or, if clip features are cached, their row indices (B,)."""
    objects: Objects
    segments: Tensor  # (B,), indices into `FeatureReader.segments`

    def to(self, device: torch.device) -> "Batch":
        clips = self.clips.to(device, non_blocking=True)
        return Batch(clips, self.objects.to(device), self.segments.to(device, non_blocking=True))


class SampleReader(Dataset[Batch]):
    """A dataset from a list of samples to a `Batch`. Objects are pooled unless `reads_boxes`."""

    def __init__(self, reader: FeatureReader, reads_boxes: bool = False) -> None:
        self._reader = reader
        self._reads_boxes = reads_boxes
        self._run = NetworkConfig.narrow_type(reader.requirements.run)
        self._clip_reader = ClipReader(self._run.frames, bool(self._run.flow_method))
        positions = (
            () if self._run.decodes_clips else map(reader.sampler.list_positions, reader.segments)
        )
        self._row_offsets = [0, *itertools.accumulate(map(len, positions))]

    def __getitem__(self, samples: Any) -> Batch:
        reader = self._reader
        views = list(map(self._get_view, samples))
        video_ids = [reader.segments[sample.segment_index].video_id for sample in samples]
        clips: ClipBatch | Tensor
        if self._run.decodes_clips:
            clips = self._clip_reader.read_clips(
                [
                    ClipRequest(
                        reader.videos[video_id].frames.path,
                        view.span,
                        sample.scale,
                        sample.x,
                        sample.y,
                        sample.flip,
                    )
                    for sample, video_id, view in zip(samples, video_ids, views, strict=True)
                ]
            )
        else:
            clips = torch.tensor(list(map(self.get_cached_row, samples)))
        if self._reads_boxes:
            flips = [sample.flip and self._run.decodes_clips for sample in samples]
            objects = _collate_objects(
                list(map(reader.read_window_objects, video_ids, views)), flips
            )
        else:
            pooled_objects = map(reader.read_pooled_objects, video_ids, ([view] for view in views))
            objects = Objects.from_pooled(torch.from_numpy(np.concatenate(list(pooled_objects))))
        return Batch(clips, objects, torch.tensor([sample.segment_index for sample in samples]))

    def close(self) -> None:
        self._clip_reader.close()

    def get_cached_row(self, sample: Sample) -> int:
        """Return the index of the view nearest to `sample`, among all scored views."""
        start, stop = self._row_offsets[sample.segment_index : sample.segment_index + 2]
        return min(start + int(sample.position * (stop - start)), stop - 1)

    def _get_view(self, sample: Sample) -> View:
        """Return the view of `sample`, or the nearest cached view if the run decodes no clips."""
        segment = self._reader.segments[sample.segment_index]
        sampler = self._reader.sampler
        position = sample.position
        if not self._run.decodes_clips:
            view_index = self.get_cached_row(sample) - self._row_offsets[sample.segment_index]
            position = sampler.list_positions(segment)[view_index]
        return sampler.sample_view(
            segment, position, self._reader.videos[segment.video_id].duration
        )


def _collate_objects(windows: Sequence[dict[str, Any]], flip_mask: Sequence[bool]) -> Objects:
    """Pad the boxes of `windows` to one size, and mirror them where `flip_mask` is true."""
    for window in itertools.compress(windows, flip_mask):
        window["boxes"][:, [0, 2]] = 1 - window["boxes"][:, [2, 0]]

    def stack_field(field_name: str) -> Tensor:
        tensors = [torch.from_numpy(window[field_name]) for window in windows]
        # A dummy row of zeros gives the batch one slot even if no window has a box.
        return pad_sequence([*tensors, tensors[0].new_zeros(1, *tensors[0].shape[1:])], True)[:-1]

    features, boxes, times, scores = map(stack_field, ("features", "boxes", "times", "scores"))
    box_counts = torch.tensor([len(window["scores"]) for window in windows])
    return Objects(
        features, boxes, times, scores, torch.arange(scores.shape[1]) < box_counts[:, None]
    )


def load_batches(
    reader: SampleReader,
    samples: Iterable[Sequence[Sample]],
    worker_count: int,
    device: torch.device,
    start_method: str | None = None,
) -> Generator[Batch, None, None]:
    """Yield a batch on `device` for each list in `samples`, in order.

    Closing the generator stops the workers.
    """
    loader = Loader(
        reader,
        batch_size=None,
        sampler=samples,
        num_workers=worker_count,
        collate_fn=_move_to_shared_memory if worker_count else None,
        pin_memory=device.type == "cuda",
        multiprocessing_context=start_method,
    )
    with closing(reader), closing(iter(loader)) as batches:
        for batch in batches:
            yield batch.to(device)


def _move_to_shared_memory(batch: Any) -> Any:
    """Move the tensors of `batch` to shared memory, so that a failure raises in the worker.

    If the loader's queue moved them, exhausted shared memory would drop the batch and hang the run.
    """
    for batch_field in batch:
        if isinstance(batch_field, torch.Tensor):
            batch_field.share_memory_()
        elif isinstance(batch_field, tuple | list):
            _move_to_shared_memory(batch_field)
    return batch
