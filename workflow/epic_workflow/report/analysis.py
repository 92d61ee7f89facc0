"""Error analysis of predictions: confusions, and accuracy by class, frequency and participant."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epic_common.accuracy import ClassCounts, get_target_labels, get_target_tasks
from epic_common.config import TASKS, Task
from epic_common.segments import Segment
from epic_ensemble.metrics import compute_hits, get_ranked_classes
from epic_ensemble.result import Evaluation

_MAX_LISTED_PAIRS = 12
_MAX_MATRIX_CLASSES = 60
_FREQUENCY_BINS = {0: "0", 1: "1–9", 10: "10–99", 100: "100–999", 1000: "1,000 or more"}


class Group(NamedTuple):
    """The accuracy of a group of segments, such as those of one class or participant.

    `top1` and `precision` are in percent. Only classes have `training_count` and `precision`.
    """

    name: str
    segment_count: int
    top1: float
    training_count: int = 0
    precision: float = 0


class Partition(NamedTuple):
    """The indices of the segments that one model scored, and that model's training segments."""

    rows: Sequence[int]
    training_segments: Sequence[Segment]


class ConfusionMatrix(NamedTuple):
    names: list[str]
    counts: NDArray[np.intp]
    """Counts by true class (rows) and predicted class (columns).

    An index beyond `names` aggregates all other classes.
    """


class ClassPair(NamedTuple):
    """A count of segments whose class `old` was predicted as, or re-weighted to, `new`."""

    old: str
    new: str
    segment_count: int
    percent: float = 0
    """For a confusion, `segment_count` as a percentage of the segments of class `old`."""


class Analysis:
    """Breakdowns of the top-1 predictions of an `Evaluation`.

    Attributes:
        segments: The evaluated segments.
        final: The predictions for `segments`, with the prior applied.
        targets: The targets ("verb", "noun", "action") that have both labels and scores.
        tasks: `targets` without "action".
        hits: For each target, whether each segment's top-1 prediction is correct.
        predicted_names: For each target, each segment's predicted class name.
        true_names: For each target, each segment's true class name.
    """

    def __init__(
        self,
        classes: dict[Task, tuple[str, ...]],
        segments: Sequence[Segment],
        partitions: Sequence[Partition],
        result: Evaluation,
    ) -> None:
        self.segments = segments
        self.final = result.final
        self._classes = classes
        rankings = get_ranked_classes(result.final, segments)
        unweighted_rankings = get_ranked_classes(result.unweighted, segments)
        self.targets = list(rankings)
        self.tasks = [task for task in TASKS if task in rankings]
        self.hits = {
            target: compute_hits(target, ranked_classes, segments)[:, 0]
            for target, ranked_classes in rankings.items()
        }
        self.predicted_names = {
            target: self._get_class_names(target, ranked_classes[:, 0].tolist())
            for target, ranked_classes in rankings.items()
        }
        self._unweighted_actions = (
            self._get_class_names("action", unweighted_rankings["action"][:, 0].tolist())
            if "action" in unweighted_rankings
            else []
        )
        self.true_names = {
            target: self._get_true_class_names(target, segments) for target in rankings
        }
        self._predicted_labels = {
            target: ranked_classes[:, 0] for target, ranked_classes in rankings.items()
        }
        self._training_counts = {target: np.zeros(len(segments), int) for target in rankings}
        for (rows, training_segments), target in itertools.product(partitions, rankings):
            counts = Counter(self._get_true_class_names(target, training_segments))
            self._training_counts[target][list(rows)] = [
                counts[self.true_names[target][row]] for row in rows
            ]

    def _get_class_names(self, target: str, labels: Sequence[Sequence[int]]) -> list[str]:
        """Return the class name for each of `labels`, which has one class index per task."""
        tasks = get_target_tasks(target)
        return [
            " ".join(self._classes[task][index] for task, index in zip(tasks, label, strict=True))
            for label in labels
        ]

    def list_confusions(self, target: str) -> list[ClassPair]:
        """Return the most frequent pairs of a true class and a different predicted class."""
        true_names = self.true_names[target]
        totals = Counter(true_names)
        confusions = Counter(
            (true_names[row], self.predicted_names[target][row])
            for row in np.flatnonzero(~self.hits[target])
        )
        return [
            ClassPair(*pair, segment_count, 100 * segment_count / totals[pair[0]])
            for pair, segment_count in confusions.most_common(_MAX_LISTED_PAIRS)
        ]

    def compute_confusion_matrix(self, task: str) -> ConfusionMatrix:
        """Return the confusion matrix of the most frequent classes, in alphabetical order.

        Classes are selected by their true count, and then by their predicted count.
        """
        true_counts = Counter(self.true_names[task])
        predicted_counts = Counter(self.predicted_names[task])
        ranked_names = sorted(
            true_counts | predicted_counts,
            key=lambda name: (-true_counts[name], -predicted_counts[name], name),
        )
        names = sorted(ranked_names[:_MAX_MATRIX_CLASSES])
        indices = defaultdict(lambda: len(names), {name: index for index, name in enumerate(names)})
        counts = np.zeros((min(len(ranked_names), _MAX_MATRIX_CLASSES + 1),) * 2, np.intp)
        cells = tuple(
            [indices[name] for name in names_by_task[task]]
            for names_by_task in (self.true_names, self.predicted_names)
        )
        np.add.at(counts, cells, 1)
        return ConfusionMatrix(names, counts)

    def group_by_class(self, task: str) -> list[Group]:
        """Return a group for each true class, by descending training count. `top1` is recall."""
        true_labels = get_target_labels(task, self.segments)
        counts = ClassCounts.from_predictions(self._predicted_labels[task], true_labels)
        precisions = dict(
            zip(counts.classes[:, 0].tolist(), counts.precision.tolist(), strict=True)
        )
        labels = dict(zip(self.true_names[task], true_labels[:, 0].tolist(), strict=True))
        training_totals = Counter[str]()
        for name, training_count in zip(
            self.true_names[task], self._training_counts[task].tolist(), strict=True
        ):
            training_totals[name] += training_count
        groups = [
            group._replace(
                training_count=round(training_totals[group.name] / group.segment_count),
                precision=precisions[labels[group.name]],
            )
            for group in self._group_segments(task, self.true_names[task])
        ]
        return sorted(groups, key=lambda group: (-group.training_count, group.name))

    def group_by_frequency(self, target: str) -> list[Group]:
        """Return groups that bin the segments by their true class's training count."""
        bins = np.digitize(self._training_counts[target], list(_FREQUENCY_BINS)) - 1
        names = list(_FREQUENCY_BINS.values())
        groups = {
            group.name: group
            for group in self._group_segments(target, [names[index] for index in bins])
        }
        return [groups[name] for name in reversed(names) if name in groups]

    def group_by_participant(self) -> list[tuple[Group, ...]]:
        """Return, for each participant, a tuple with one group for each target."""
        participants = [segment.participant for segment in self.segments]
        return sorted(
            zip(
                *(self._group_segments(target, participants) for target in self.targets),
                strict=True,
            )
        )

    def count_prior_changes(self, to_correct: bool) -> tuple[int, list[ClassPair]]:
        """Return the number of actions that the prior changed, and the most frequent changes.

        Changes from incorrect to correct are counted if `to_correct`, and the reverse otherwise.
        """
        name_triples = zip(
            self._unweighted_actions,
            self.predicted_names["action"],
            self.true_names["action"],
            strict=True,
        )
        counts = Counter(
            (old_name, new_name)
            for old_name, new_name, true_name in name_triples
            if old_name != new_name and true_name == (new_name if to_correct else old_name)
        )
        return counts.total(), [
            ClassPair(*pair, segment_count)
            for pair, segment_count in counts.most_common(_MAX_LISTED_PAIRS)
        ]

    def _group_segments(self, target: str, keys: Sequence[str]) -> list[Group]:
        """Return a group for each distinct value of `keys`, which has one value per segment."""
        hits = defaultdict(list)
        for key, hit in zip(keys, self.hits[target].tolist(), strict=True):
            hits[key].append(hit)
        return [
            Group(key, len(values), 100 * sum(values) / len(values)) for key, values in hits.items()
        ]

    def _get_true_class_names(self, target: str, segments: Sequence[Segment]) -> list[str]:
        tasks = get_target_tasks(target)
        return [
            " ".join(segment.get_class_name(task, self._classes[task]) for task in tasks)
            for segment in segments
        ]
