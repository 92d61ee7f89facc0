"""Loading of predicted timelines, and their evaluation against the annotations."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tabulate import tabulate

from epic_common.accuracy import get_target_tasks
from epic_common.config import TASKS, Config, Task
from epic_common.errors import format_count
from epic_common.files import compute_digest, read_text, write_text
from epic_common.segments import Segment
from epic_common.spans import UNBOUNDED, Span, intersect_spans
from epic_common.stores.artifacts import Artifact
from epic_common.stores.scores import Timeline
from epic_ensemble.ensemble import Ensemble
from epic_ensemble.members import Member, Members
from epic_ensemble.metrics import Metrics
from epic_ensemble.timeline_metrics import (
    TIMELINE_HEADINGS,
    Instance,
    TimelinePair,
    measure_timelines,
)
from epic_manifests.overlaps import describe_timeline_limits

log = logging.getLogger("epic.ensemble")

JOINT_TIMELINES_HINT = (
    "With several members or a prior, `epic run` predicts the timelines. List these members "
    "under [ensemble], then run `epic run`."
)


@dataclass(frozen=True)
class TimelineEvaluation:
    """Predicted timelines paired with the ground truth, for one or more seeds."""

    source: str
    seeds: list[dict[str, dict[str, TimelinePair]]]
    """The timeline pairs of each seed, by target and video id."""
    notes: Sequence[str] = ()

    @classmethod
    def from_timelines(
        cls,
        source: str,
        seed_timelines: Sequence[Mapping[str, Timeline]],
        segments: Sequence[Segment],
        classes: Mapping[Task, Sequence[str]],
        coverage: Mapping[str, Sequence[Span]],
        notes: Sequence[str] = (),
        step_seconds: float = 0,
    ) -> Self | None:
        """Pair predicted timelines with the labelled segments.

        Args:
            source: The predictor's description in the title, such as "run 'action'".
            seed_timelines: The predicted timelines of each seed, by video id.
            segments: The ground-truth segments.
            classes: The class names of each predicted task.
            coverage: The annotated spans by video id, as in `Dataset.coverage`.
            notes: Text lines to show below the metrics.
            step_seconds: The timelines' resolution, used to report labels that are too short.

        Returns:
            The evaluation, or None if there are no timelines or no predicted task has labels.
        """
        tasks = [
            task for task in TASKS if task in classes and segments[0].get_label(task) is not None
        ]
        if not (tasks and seed_timelines[0]):
            return None
        segments_by_video = defaultdict(list)
        for segment in segments:
            segments_by_video[segment.video_id].append(segment)

        def create_pair(
            timeline: Timeline, video_id: str, target_tasks: Sequence[Task]
        ) -> TimelinePair:
            target_instances = [
                Instance(
                    segment.start,
                    segment.stop,
                    tuple(segment.get_class_name(task, classes[task]) for task in target_tasks),
                )
                for segment in segments_by_video[video_id]
            ]
            spans = coverage.get(video_id, [UNBOUNDED])
            predicted_instances = [
                Instance(*span, tuple(getattr(action, task) for task in target_tasks), action.score)
                for action in timeline.actions
                for span in intersect_spans((action.start, action.stop), spans)
            ]
            # Identical labels for two hands or subjects count as one action in a timeline.
            return TimelinePair(
                timeline.duration, list(dict.fromkeys(target_instances)), predicted_instances, spans
            )

        targets = [*tasks, *["action"] * (len(tasks) > 1)]
        pairs = [
            {
                target: {
                    video_id: create_pair(timelines[video_id], video_id, get_target_tasks(target))
                    for video_id in sorted(timelines)
                }
                for target in targets
            }
            for timelines in seed_timelines
        ]
        evaluated_segments = (
            segment for video_id in seed_timelines[0] for segment in segments_by_video[video_id]
        )
        return cls(
            source, pairs, [*notes, *describe_timeline_limits(evaluated_segments, step_seconds)]
        )

    @property
    def videos(self) -> dict[str, dict[str, TimelinePair]]:
        """The first seed's timeline pairs, by target and video id."""
        return self.seeds[0]

    @cached_property
    def metrics(self) -> Metrics:
        """The timeline metrics of each target, averaged over the seeds."""
        seed_metrics = {
            target: [measure_timelines([*pairs[target].values()]) for pairs in self.seeds]
            for target in self.videos
        }
        return {
            target: {
                name: sum(values[name] for values in metrics_by_seed) / len(metrics_by_seed)
                for name in metrics_by_seed[0]
            }
            for target, metrics_by_seed in seed_metrics.items()
        }

    @property
    def title(self) -> str:
        video_count = len(next(iter(self.videos.values())))
        return f"Timelines of {format_count(video_count, 'video')}, predicted by {self.source}"

    @property
    def rows(self) -> list[list[Any]]:
        """One table row per metric: its heading, followed by its value for each target."""
        columns = self.metrics.values()
        return [
            [heading, *(column[name] for column in columns)]
            for name, heading in TIMELINE_HEADINGS.items()
        ]

    def __str__(self) -> str:
        table = tabulate(self.rows, ["%", *self.metrics], floatfmt=".1f")
        return "\n".join([f"{self.title}:", table, *self.notes])


class _TimelinesRecord(Artifact):
    """Stored timelines that depend on several members or on a prior."""

    FORMAT = "epic-joint-timelines"

    members: str
    """A digest of the members' models, their weights, the videos and the prior."""
    timelines: dict[str, Timeline]


class TimelineSource:
    """The timelines that `epic predict` produces for the videos of one split.

    One member localises the actions. If it is also the only classifier, its score file contains the
    timelines. If other members or a prior contribute, `epic run` predicts and stores them.
    """

    def __init__(
        self, config: Config, ensemble: Ensemble, split: str, members: Members | None = None
    ) -> None:
        members = members or ensemble.load_members(split)
        self._members = [member for task_members in members.values() for member in task_members]
        self._path = config.data.work / "ensemble" / f"{split}_timelines.json"
        self._prior = config.ensemble.reweighting if len(members) > 1 else None
        self._dataset = ensemble.dataset
        self._run_names = ensemble.runs
        self.timeline_member = find_timeline_member(self._members)
        self.classes = {task: ensemble.classes[task] for task in members}
        self.member_names = list(dict.fromkeys(member.name for member in self._members))

    def read_timelines(self) -> dict[str, Timeline] | None:
        """Return the timeline of each video, or None if `epic run` has not stored current ones."""
        if not (self.timeline_member and self.timeline_member.record):
            return None
        if len(self.member_names) == 1 and (self.timeline_member.actions or not self._prior):
            return self.timeline_member.record.timelines
        if not self._path.exists():
            return None
        record = _TimelinesRecord.from_json(read_text(self._path), self._path)
        return record.timelines if record.members == self._compute_digest() else None

    def write_timelines(self, timelines: dict[str, Timeline]) -> None:
        """Store `timelines`, keyed by video id, with a digest of the inputs they depend on."""
        record = _TimelinesRecord(members=self._compute_digest(), timelines=timelines)
        write_text(self._path, record.to_json())

    def _compute_digest(self) -> str:
        members = [
            (member.task, member.weight, member.record and member.record.inputs)
            for member in self._members
        ]
        fit_segments = self._dataset.splits.get("val") if self._prior == "fitted" else None
        return compute_digest([members, self._prior, fit_segments])

    def evaluate_timelines(self, segments: Sequence[Segment]) -> TimelineEvaluation | None:
        """Evaluate the timelines against `segments`, or return None if they are unavailable."""
        if not (self.timeline_member and (model := self.timeline_member.model) and model.gaps):
            return None
        if (timelines := self.read_timelines()) is None:
            log.warning("Timeline metrics are skipped. %s", JOINT_TIMELINES_HINT)
            return None
        return TimelineEvaluation.from_timelines(
            " + ".join(
                f"{'run' if name in self._run_names else 'score file'} {name!r}"
                for name in self.member_names
            ),
            [timelines],
            segments,
            self.classes,
            self._dataset.coverage,
            model.gaps.notes,
            model.run.step_seconds,
        )


def find_timeline_member(members: Iterable[Member]) -> Member | None:
    """Return the first of `members` that has a timeline model, or None."""
    return next((member for member in members if member.model and member.model.gaps), None)
