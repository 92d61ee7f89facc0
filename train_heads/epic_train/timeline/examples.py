"""Selecting and labelling the steps that a timeline model is trained on."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epic_common.config import Task
from epic_common.spans import UNBOUNDED
from epic_manifests.dataset import Dataset
from epic_train.data.feature_reader import FeatureReader
from epic_train.stack.fitting import assign_inner_folds
from epic_train.timeline.network import SEQUENCE_LENGTH
from epic_train.timeline.steps import StepReader

GAP = -1
"""The label of a step that no segment covers."""
_HELD_OUT = -2
_MAX_STEPS = 20_000
_MIN_STEPS_PER_CLASS = 8
_MIN_LABELLED_FRACTION = 0.5


class StepExamples(NamedTuple):
    """The training steps of a timeline model."""

    blocks: Tensor  # (N, 3, width)
    labels: dict[Task, Tensor]  # (N,): a class, or GAP
    videos: Tensor  # (N,)
    folds: Tensor  # (N,)
    is_uncertain: Tensor
    """A mask (N,) of the gap steps in videos that are labelled for under half of their duration."""
    gap_fractions: tuple[float, float]
    """The fractions of all training steps that are in certain gaps, and in uncertain gaps."""
    gap_videos: tuple[list[str], list[str]]
    """The ids of the videos with certain gaps, and of those with uncertain gaps."""


def collect_step_examples(reader: FeatureReader, dataset: Dataset) -> StepExamples:
    """Return a labelled sample of the steps of the videos in `reader`.

    Steps in other splits' segments, and gaps outside `dataset.coverage`, are excluded.
    """
    run = reader.requirements.run
    segments = reader.segments
    segments_by_video = dataset.group_by_video()
    step_readers = []
    assignments = []  # For each video, each step's index into `segments`, or GAP or _HELD_OUT.
    nearest_segments = []
    uncertain_masks = []
    gap_videos: tuple[list[str], list[str]] = [], []
    tie_breakers = np.random.default_rng(run.seed).random(len(segments))
    for video_id, group in itertools.groupby(enumerate(segments), lambda pair: pair[1].video_id):
        step_readers.append(step_reader := StepReader(reader, video_id))
        indices = [index for index, _ in group]
        assignments.append(assignment := np.full(len(step_reader.centre_times), GAP))
        for segment in segments_by_video[video_id]:
            assignment[step_reader.get_step_range(segment.start, segment.stop)] = _HELD_OUT
        is_covered = step_reader.create_mask(dataset.coverage.get(video_id, [UNBOUNDED]))
        # Where segments overlap, the shorter takes precedence, so that each retains some steps.
        for index in sorted(
            indices,
            key=lambda index: (segments[index].start - segments[index].stop, tie_breakers[index]),
        ):
            assignment[step_reader.get_label_steps(segments[index].start, segments[index].stop)] = (
                index
            )
        assignment[~is_covered & (assignment == GAP)] = _HELD_OUT
        starts = [segments[index].start for index in indices]
        nearest_segments.append(
            indices[0] + (np.searchsorted(starts, step_reader.centre_times) - 1).clip(min=0)
        )
        is_gap = assignment == GAP
        is_sparsely_labelled = bool(is_gap.sum() > (1 - _MIN_LABELLED_FRACTION) * is_covered.sum())
        uncertain_masks.append(is_gap & is_sparsely_labelled)
        if is_gap.any():
            gap_videos[is_sparsely_labelled].append(video_id)
    assignment = np.concatenate(assignments)
    is_uncertain = np.concatenate(uncertain_masks)
    labels = {
        task: np.where(
            assignment < 0,
            assignment,
            np.array([segment.get_label(task) for segment in segments])[assignment.clip(0)],
        )
        for task in run.tasks
    }
    is_sampled = _sample(labels[run.tasks[0]], run.seed)
    for task in run.tasks[1:]:
        is_sampled = _add_missing_classes(is_sampled, labels[task])
    step_counts = list(map(len, assignments))
    blocks = [
        block[torch.from_numpy(mask[rows])]
        for step_reader, mask in zip(
            step_readers, np.split(is_sampled, np.cumsum(step_counts[:-1], dtype=int)), strict=True
        )
        for rows, block in step_reader.iter_blocks()
    ]
    folds = assign_inner_folds(segments, run.tasks[:1], run.seed)[np.concatenate(nearest_segments)]
    video_indices = np.repeat(np.arange(len(step_counts)), step_counts)
    return StepExamples(
        torch.cat(blocks),
        {task: torch.from_numpy(targets[is_sampled]) for task, targets in labels.items()},
        torch.from_numpy(video_indices[is_sampled]),
        torch.from_numpy(folds[is_sampled]),
        torch.from_numpy(is_uncertain[is_sampled]),
        (float(((assignment == GAP) & ~is_uncertain).mean()), float(is_uncertain.mean())),
        gap_videos,
    )


def _sample(labels: NDArray[np.intp], seed: int) -> NDArray[np.bool_]:
    """Return a mask (steps,) of complete sequences, sampled with a bias towards rare `labels`."""
    counts = np.bincount(labels - _HELD_OUT)[labels - _HELD_OUT]
    min_counts = np.minimum.reduceat(counts, np.arange(0, len(labels), SEQUENCE_LENGTH))
    keys = np.random.default_rng(seed).exponential(size=len(min_counts)) * np.sqrt(min_counts)
    is_sampled = keys.argsort().argsort() < _MAX_STEPS // SEQUENCE_LENGTH
    return _add_missing_classes(
        is_sampled.repeat(SEQUENCE_LENGTH)[: len(labels)] & (labels != _HELD_OUT), labels
    )


def _add_missing_classes(mask: NDArray[np.bool_], labels: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return `mask` plus the first `_MIN_STEPS_PER_CLASS` steps of each class that has fewer."""
    counts = np.bincount(labels[mask] - _HELD_OUT, minlength=labels.max() - _HELD_OUT + 1)
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.intp)  # The index of each step within its class.
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    is_missing = counts[labels - _HELD_OUT] < _MIN_STEPS_PER_CLASS
    return np.asarray(mask | (is_missing & (ranks < _MIN_STEPS_PER_CLASS) & (labels >= 0)))
