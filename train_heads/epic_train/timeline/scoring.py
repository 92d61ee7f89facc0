"""Predicting the timelines of a held-out split, which are stored with its scores."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Head
from epic_common.runtime.progress import create_progress_bar
from epic_common.stores.runs import RunRecord
from epic_common.stores.scores import TimedAction, Timeline
from epic_manifests.dataset import Dataset
from epic_train.data.feature_reader import FeatureReader
from epic_train.timeline.model import TimelineModel

_MIN_TRIMMED_FRACTION = 0.9
"""A single-segment video counts as trimmed if the segment covers more than this fraction."""


def predict_timelines(
    model: TimelineModel, record: RunRecord, reader: FeatureReader, dataset: Dataset
) -> dict[str, Timeline]:
    """Return the timeline of each untrimmed video that has all of its segments in `reader`."""
    segments_by_video = dataset.group_by_video()
    counts = Counter(segment.video_id for segment in reader.segments)
    timelines = {}
    for video_id, video in create_progress_bar(
        reader.videos.items(), "timelines", len(counts), delay=2
    ):
        segment, *other_segments = segments_by_video[video_id]
        is_trimmed = segment.stop - segment.start > _MIN_TRIMMED_FRACTION * video.duration
        if counts[video_id] == 1 + len(other_segments) and (other_segments or not is_trimmed):
            spans, scores, *_ = model.predict_timeline(reader, video_id)
            actions = [
                TimedAction(start, stop, *_select_best_action(scores, row, record))
                for row, (start, stop) in enumerate(spans)
            ]
            timelines[video_id] = Timeline(duration=video.duration, actions=actions)
    return timelines


def _select_best_action(
    scores: Mapping[Head, NDArray[np.float32]], row: int, record: RunRecord
) -> tuple[str | None, str | None, float]:
    """Return the most probable verb and noun in one `row` of `scores`, and their probability."""
    top_classes = {head: int(values[row].argmax()) for head, values in scores.items()}
    if "action" in top_classes:
        return *record.pairs[top_classes["action"]][:2], float(np.exp(scores["action"][row].max()))
    verb, noun = (
        record.classes[task][top_classes[task]] if task in top_classes else None for task in TASKS
    )
    return verb, noun, float(np.exp(sum(values[row].max() for values in scores.values())))
