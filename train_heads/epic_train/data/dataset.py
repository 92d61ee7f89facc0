"""The cached features as a PyTorch dataset, for custom models and training loops."""

from typing import Any

import torch
from torch.utils.data import Dataset

from epic_common.config import TASKS, Config
from epic_common.errors import EpicError, format_suggestion
from epic_common.stores.requirements import resolve_requirements
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import load_dataset
from epic_train.plan import TrainingPlan


class SegmentFeatures(Dataset[dict[str, Any]]):
    """A dataset of the cached features of each segment in a split, by index or by segment id.

    An item is a dict with the following keys, depending on the run's settings:

    - `id`: the segment's id.
    - `verb`, `noun`: indices into `classes`, or -1 for a class that is not in the training set.
    - `clip`: a frozen encoder's tokens, or `clip_features`, averaged over the segment's views:
      (tokens, width). For a stack, its `branches` concatenated in name order: (1, width).
    - `branches`: each frozen encoder's feature (width,), by branch name. A network's only
      branch is "clip".
    - `objects`: the paper's `o`, the maximum over the boxes around the segment's centre: (width,).
    - `box_features` (M, width), `boxes` (M, 4), `box_times` (M,), `box_scores` (M,),
      `box_labels` (M,) and `box_mask` (M,): those boxes, as in `Objects`. M is the same for all
      segments, so the default `collate_fn` can batch them.

    Args:
        config: The project's config, from `load_config`.
        split: The name of the split to read.
        run: The name of the `[runs.NAME]` whose caches to read. Defaults to those of `[train]`.

    Attributes:
        classes: The class names of each task.
        ids: The segment ids, in the order of the annotations.

    Raises:
        EpicError: If `run` is undefined or caches no features, or a cache is missing or stale.
    """

    def __init__(self, config: Config, split: str = "train", run: str | None = None) -> None:
        runs = config.get_runs()
        if run is not None and run not in runs:
            raise EpicError(f"The config has no run {run!r}.{format_suggestion(run, runs)}")
        settings = runs[run] if run else config.train
        if settings.decodes_clips and not settings.detector:
            raise EpicError(
                "SegmentFeatures requires cached features, but the run has no detector, "
                "frozen encoder or clip_features."
            )
        dataset = load_dataset(config.data)
        requirements = resolve_requirements(config, settings, with_training_models=False)
        requirements.check_has_detector()
        self.classes = dataset.classes
        self.ids = [segment.id for segment in dataset.get_split(split)]
        self._reader = TrainingPlan(
            config, dataset, VideoSources.from_config(config.data), requirements
        ).open_reader(split)
        self._segments = {segment.id: segment for segment in self._reader.segments}

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, key: int | str) -> dict[str, Any]:
        """Return the features of one segment.

        Args:
            key: A segment id, or an index into `ids`.

        Returns:
            A dict with the keys that the class docstring lists.

        Raises:
            KeyError: If the split has no segment with the id `key`.
            IndexError: If the index `key` is out of range.
        """
        segment = self._segments[key if isinstance(key, str) else self.ids[key]]
        reader = self._reader
        run = reader.requirements.run
        video_id = segment.video_id
        duration = reader.videos[video_id].duration
        item: dict[str, Any] = {"id": segment.id}
        item |= {task: label for task in TASKS if (label := segment.get_label(task)) is not None}
        if run.features:
            branches = sorted(reader.read_branch_features(video_id, [segment]).items())
            item["branches"] = {name: torch.from_numpy(features[0]) for name, features in branches}
            item["clip"] = torch.cat(
                [torch.atleast_2d(features) for features in item["branches"].values()], 1
            )
        elif run.external_features:
            clips = reader.read_clip_features(
                video_id, reader.sampler.list_scored_views(segment, duration)
            )
            item["clip"] = torch.from_numpy(clips).float().mean(dim=0)
        if detector := run.detector:
            view = reader.sampler.sample_view(segment, 0.5, duration)
            item["objects"] = torch.from_numpy(reader.read_pooled_objects(video_id, [view])[0])
            frame_count = int(detector.window * detector.fps + 1e-3) + 1
            slot_count = detector.top_k * (frame_count if detector.top_k_scope == "frame" else 1)
            for name, values in reader.read_window_objects(video_id, view).items():
                tensor = torch.from_numpy(values).to(
                    torch.long if name == "labels" else torch.float
                )
                padded_tensor = torch.cat(
                    [tensor, tensor.new_zeros(slot_count - len(tensor), *tensor.shape[1:])]
                )
                item[name if name == "boxes" else f"box_{name}"] = padded_tensor
            item["box_mask"] = torch.arange(slot_count) < len(tensor)
        return item
