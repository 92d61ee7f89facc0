"""The estimator of a stack. Fitting takes seconds, so it writes no checkpoint."""

import json
import logging
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from epic_common.config import StackConfig, Task
from epic_common.errors import EpicError, format_count, format_truncated_list
from epic_common.sampling import ChunkSampler
from epic_common.segments import Segment
from epic_common.spans import Span
from epic_common.stores.runs import Pairs, RunDirectory, RunRecord
from epic_train.data.feature_reader import FeatureReader
from epic_train.engine.checkpoints import read_tensors, write_tensors
from epic_train.estimator import Estimator, HeadScores
from epic_train.plan import TrainingPlan
from epic_train.stack.fitting import Examples, assign_inner_folds, fit_stack
from epic_train.stack.model import Stack
from epic_train.timeline.fitting import fit_timeline
from epic_train.timeline.model import PREFIX, TimelineModel

log = logging.getLogger("epic.train")

_MAX_UNSEEN_PAIRS = 2000


class StackEstimator(Estimator):
    """The `Estimator` of a stack and of its optional timeline model."""

    _stack: Stack

    def fit(
        self,
        plan: TrainingPlan,
        directory: RunDirectory,
        checkpoint: Path | None,
        validation_reader: FeatureReader | None,
    ) -> None:
        record = _create_record(plan)
        tensors = _fit_stack_from_plan(plan).tensors
        if plan.run.timeline_branch:
            timeline_tensors, gaps = fit_timeline(plan.training, plan.dataset)
            tensors |= {PREFIX + name: tensor for name, tensor in timeline_tensors.items()}
            record = record.model_copy(update={"gaps": gaps})
        write_tensors(directory.model_path, record, tensors, json.dumps({"history": []}))
        self.load(directory.model_path)

    def load(self, path: Path) -> None:
        self.record, tensors = read_tensors(path)
        self._stack = Stack(tensors)
        if self.record.run.timeline_branch:
            self.timeline_model = TimelineModel(self._stack, self.record)

    def predict_log_proba(self, reader: FeatureReader, view_count: int, title: str) -> HeadScores:
        return self._stack.predict_log_proba(reader.branch_features, self.record)


def _fit_stack_from_plan(plan: TrainingPlan) -> Stack:
    """Fit a stack to the training segments of `plan`."""
    run = StackConfig.narrow_type(plan.run)
    reader = plan.training
    segments = reader.segments
    # The branches are sorted so that their order in the config does not affect the result.
    features = {
        name: torch.from_numpy(rows) for name, rows in sorted(reader.branch_features.items())
    }
    if not (has_no_shared_chunk := _create_unshared_chunk_mask(plan)).all():
        segments = list(compress(segments, has_no_shared_chunk))
        features = {
            name: rows[torch.from_numpy(has_no_shared_chunk)] for name, rows in features.items()
        }
    name_embeddings: dict[str, dict[Task, torch.Tensor]] = {}
    for name, text_encoder in sorted(run.text_encoders.items()):
        from epic_common.models.class_names import embed_names

        revision = reader.get_encoder_metadata(name).revision
        name_embeddings[name] = embed_names(
            plan.config.data.work, text_encoder, revision, plan.classes, plan.config.hardware.device
        )
    labels = {
        task: torch.tensor([segment.get_label(task) for segment in segments]) for task in run.tasks
    }
    class_counts = {task: len(names) for task, names in plan.classes.items()}
    folds = assign_inner_folds(segments, run.tasks, run.seed)
    return fit_stack(Examples(features, labels, class_counts, name_embeddings), folds, run.seed)


def _create_unshared_chunk_mask(plan: TrainingPlan) -> NDArray[np.bool_]:
    """Return a mask (N,) of the training segments that share no chunk with a held-out segment.

    A video encoder attends to a full chunk, so each step of a shared chunk leaks held-out frames.
    """
    reader = plan.training
    held_out_segments = plan.dataset.get_segments(
        split for split in plan.dataset.splits if split not in plan.run.splits
    )
    samplers = [store.sampler for store in reader.requirements.embeddings.values()]

    def list_chunks(segment: Segment) -> list[tuple[str, Span]]:
        return [
            (segment.video_id, span)
            for sampler in samplers
            if isinstance(sampler, ChunkSampler) and not sampler.cutoff
            for span in sampler.sample_spans(segment, reader.videos[segment.video_id].duration)
        ]

    held_out_chunks = {
        chunk
        for segment in held_out_segments
        if segment.video_id in reader.videos
        for chunk in list_chunks(segment)
    }
    has_no_shared_chunk = np.array(
        [
            not held_out_chunks or held_out_chunks.isdisjoint(list_chunks(segment))
            for segment in reader.segments
        ]
    )
    if not has_no_shared_chunk.any():
        raise EpicError(
            "Every training segment shares a chunk of its video with a held-out segment. "
            "Hold out whole videos with data.val_videos."
        )
    if not has_no_shared_chunk.all():
        skipped_ids = [segment.id for segment in compress(reader.segments, ~has_no_shared_chunk)]
        log.warning(
            "The stack's classifiers skip %s in the same chunk as a held-out segment: %s.",
            *(
                format_count(len(skipped_ids), "training segment"),
                format_truncated_list(skipped_ids),
            ),
        )
    return has_no_shared_chunk


def _create_record(plan: TrainingPlan) -> RunRecord:
    """Return the record of `plan`, with the stack's action classes and median segment duration."""
    record = plan.create_record()
    durations = [segment.stop - segment.start for segment in plan.training.segments]
    pairs = _add_unseen_pairs(record) if "action" in plan.run.heads else record.pairs
    return record.model_copy(update={"pairs": pairs, "median_seconds": float(np.median(durations))})


def _add_unseen_pairs(record: RunRecord) -> Pairs:
    """Return `record.pairs` plus the unseen pairs with the largest product of class counts."""
    verbs, nouns = record.classes.values()
    counts = np.zeros((len(verbs), len(nouns)), int)
    counts[*record.action_classes.T] = [pair_count for *_, pair_count in record.pairs]
    # A class with no example gets the mean count, so that its pairs can be selected too.
    marginals = (
        np.where(sums, sums, sums.mean()) for sums in (counts.sum(axis=1), counts.sum(axis=0))
    )
    priorities = np.where(counts, np.inf, np.outer(*marginals))
    selected_indices = np.sort(
        np.argsort(-priorities, axis=None, kind="stable")[: len(record.pairs) + _MAX_UNSEEN_PAIRS]
    )
    return tuple(
        (verbs[verb], nouns[noun], int(counts[verb, noun]))
        for verb, noun in zip(*np.unravel_index(selected_indices, counts.shape), strict=True)
    )
