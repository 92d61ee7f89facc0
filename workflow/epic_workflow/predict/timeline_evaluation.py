"""Evaluating the timelines of `epic predict` that are not stored with any run's scores."""

from collections import Counter
from collections.abc import Iterable

from epic_common.config import Config
from epic_common.errors import EpicError
from epic_common.stores.scores import TimedAction, Timeline
from epic_common.video.sources import VideoSources
from epic_ensemble.timelines import TimelineEvaluation, TimelineSource
from epic_manifests.dataset import load_dataset
from epic_workflow.predict.predictor import Predictor


def update_joint_timelines(config: Config, source: TimelineSource) -> None:
    """Predict and store the timelines of `source`, which depend on several members or a prior."""
    if (member := source.timeline_member) and member.record:
        video_ids = member.record.timelines
        source.write_timelines(_predict_timelines(Predictor(config), config, video_ids))


def evaluate_sliding_windows(config: Config, split: str = "val") -> TimelineEvaluation:
    """Evaluate sliding windows on the videos that have all of their segments in `split`."""
    dataset = load_dataset(config.data)
    segments = dataset.get_split(split)
    segments_by_video = dataset.group_by_video()
    segment_counts = Counter(segment.video_id for segment in segments)
    video_ids = [
        name
        for name, segment_count in segment_counts.items()
        if segment_count == len(segments_by_video[name])
    ]
    predictor = Predictor(config)
    timelines = _predict_timelines(predictor, config, video_ids)
    classes = {task: names for task, names in dataset.classes.items() if task in predictor.tasks}
    result = TimelineEvaluation.from_timelines(
        "sliding windows", [timelines], segments, classes, dataset.coverage
    )
    if not result:
        raise EpicError(f"Timeline evaluation requires a video with all its segments in {split!r}.")
    return result


def _predict_timelines(
    predictor: Predictor, config: Config, video_ids: Iterable[str]
) -> dict[str, Timeline]:
    """Return the timeline of each of `video_ids`."""
    sources = VideoSources.from_config(config.data)
    timelines = {}
    for video_id in video_ids:
        video_path = sources.find_path(video_id)
        prediction = predictor.predict(video_path, top=1, clock=sources.get_clock(video_id))
        pairs = ((segment, segment.actions[0]) for segment in prediction.segments)
        actions = [
            TimedAction(segment.start, segment.stop, action.verb, action.noun, action.score)
            for segment, action in pairs
        ]
        timelines[video_id] = Timeline(duration=prediction.duration, actions=actions)
    return timelines
