"""A fitted timeline model, which predicts a video's actions from its cached features."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from torch import Tensor

from epic_common.config import Head, Task
from epic_common.segments import Segment
from epic_common.spans import Span
from epic_common.stores.embeddings import StepChannels
from epic_common.stores.runs import RunRecord
from epic_common.video.static_frames import StaticLimits, find_runs, find_static_spans
from epic_train.data.feature_reader import FeatureReader
from epic_train.stack.combiner import MASKED_LOGIT
from epic_train.stack.model import Stack
from epic_train.timeline.decoding import decode_viterbi
from epic_train.timeline.network import TemporalNetwork
from epic_train.timeline.novelty import compute_class_similarity, compute_reconstruction_error
from epic_train.timeline.steps import StepReader, normalize_steps

PREFIX = "timeline."
"""The prefix of the timeline model's tensor names within a stack."""
_RUN_BATCH_SIZE = 128
_SMOOTHING_STEPS = 9
"""The width of the median filter that suppresses outliers from blur or camera shake."""
_SWITCH_COST_SECONDS = 0.75
"""The duration for which a new action's logit must lead by 1 to offset the cost of the switch."""


_GapReason = Literal["blank", "frozen", "unrecognized"]


class _StepScores(NamedTuple):
    """The model's outputs for each step of one video."""

    logits: dict[Task, Tensor]  # (steps, classes + 1)
    novelties: NDArray[np.float32]  # (steps,)
    is_unrecognized: NDArray[np.bool_]  # (steps,)


class TimelinePrediction(NamedTuple):
    """The actions that a timeline model finds in one video."""

    spans: list[Span]
    scores: dict[Head, NDArray[np.float32]]
    """Each head's log-probabilities: (spans, classes)."""
    novelties: list[float]
    """Each span's median reconstruction error, as a multiple of the model's limit."""
    unclassified: dict[_GapReason, list[Span]]
    """The spans that could not be classified as action or background, by reason."""


class TimelineModel:
    """A step classifier and a decoder that segment a video, and the stack that labels segments."""

    def __init__(self, stack: Stack, record: RunRecord) -> None:
        self._stack = stack
        self._record = record
        self._primary_task = record.run.tasks[0]
        self._tensors = {
            name.removeprefix(PREFIX): tensor
            for name, tensor in stack.tensors.items()
            if name.startswith(PREFIX)
        }
        with torch.device("meta"):
            sizes = len(self._tensors["mean"]), len(self._tensors["order"]) + 1
            self._network = TemporalNetwork(*sizes).eval()
        state = {name: self._tensors[f"network.{name}"] for name in self._network.state_dict()}
        self._network.load_state_dict(state, assign=True)

    def predict_timeline(
        self, reader: FeatureReader, video_id: str, everywhere: bool = False
    ) -> TimelinePrediction:
        """Return the actions of `video_id`. With `everywhere`, every step is assigned an action."""
        step_reader = StepReader(reader, video_id)
        step_scores = self._score_steps(step_reader)
        logits = step_scores.logits[self._primary_task]
        unclassified_spans = {}
        if everywhere:
            logits[:, -1] = MASKED_LOGIT
        else:
            unclassified_spans = self._restrict_classes(reader, video_id, step_reader, step_scores)
        step_ranges = self._decode_step_ranges(
            step_scores.logits, _SWITCH_COST_SECONDS * step_reader.rate
        )
        spans, scores = self._classify_ranges(reader, video_id, step_reader, step_ranges, logits)
        if step_ranges and len(merged_ranges := _merge_ranges(step_ranges, scores)) < len(
            step_ranges
        ):
            spans, scores = self._classify_ranges(
                reader, video_id, step_reader, merged_ranges, logits
            )
        novelties = [
            float(np.median(step_scores.novelties[step_reader.get_label_steps(*span)]))
            for span in spans
        ]
        return TimelinePrediction(spans, scores, novelties, unclassified_spans)

    def _restrict_classes(
        self, reader: FeatureReader, video_id: str, step_reader: StepReader, scores: _StepScores
    ) -> dict[_GapReason, list[Span]]:
        """Mask each step's excluded classes in `scores.logits`, in place.

        Returns the value of `TimelinePrediction.unclassified`.
        """
        task = self._primary_task
        logits = scores.logits[task]
        limits = self._record.static_limits or StaticLimits()
        store = reader.requirements.thumbnail_store
        with store.open_thumbnails(reader.videos[video_id].frames.path) as thumbnails:
            static_spans = find_static_spans(thumbnails, limits.min_contrast)
        is_blank, is_frozen = map(step_reader.create_mask, static_spans)
        still_classes = limits.still_classes.get(task, ())
        can_be_still = torch.tensor([name in still_classes for name in self._record.classes[task]])
        # Format version 2 has this flag instead of `still_classes`.
        can_be_still |= bool(self._tensors.get("knows_stills", False))
        # With a fixed camera, in-distribution background steps can have frozen frames.
        is_idle = (logits.argmax(dim=1).numpy() == len(can_be_still)) & (scores.novelties <= 1)
        is_excluded = torch.from_numpy(is_blank | scores.is_unrecognized)[:, None]
        is_excluded = is_excluded | (torch.from_numpy(is_frozen)[:, None] & ~can_be_still)
        # Where novelty exceeds 1, the background logit is unreliable, so mask it.
        logits[torch.from_numpy((scores.novelties > 1) & ~is_frozen), -1] = MASKED_LOGIT
        logits[:, :-1].masked_fill_(is_excluded, MASKED_LOGIT)
        logits[is_excluded.all(dim=1), -1] = 0
        return {
            "blank": step_reader.list_spans(is_blank),
            "frozen": step_reader.list_spans(is_frozen & ~is_idle),
            "unrecognized": step_reader.list_spans(scores.is_unrecognized),
        }

    @torch.no_grad()
    def _score_steps(self, step_reader: StepReader) -> _StepScores:
        """Compute the logits and the novelty of every step that `step_reader` reads."""
        tensors = self._tensors
        step_count = len(step_reader.centre_times)
        logits = {
            task: tensors[f"{task}_biases"].repeat(step_count, 1) for task in self._record.run.tasks
        }
        errors = torch.empty(step_count)
        similarities = torch.ones(step_count)
        projected_features = torch.empty(1, step_count, self._network.narrow.out_features)
        channels = StepChannels.from_width(len(tensors["mean"]))
        for rows, block in step_reader.iter_blocks():
            errors[rows] = compute_reconstruction_error(block[:, 0, channels.appearance], tensors)
            if "centroids" in tensors:
                features = block[:, 0, channels.pooler]
                similarities[rows] = compute_class_similarity(features, tensors["centroids"])
            normalized_rows = normalize_steps(block, tensors["mean"], tensors["std"])
            for task, task_logits in logits.items():
                task_logits[rows] += normalized_rows @ tensors[task]
            projected_features[0, rows] = self._network.narrow(
                (block[:, 0] - tensors["mean"]) / tensors["std"]
            )
        # The linear classifier and the network make different errors, so they are averaged.
        logits[self._primary_task].add_(self._network(projected_features)[0]).div_(2)
        # Identical training videos give a limit of 0.
        novelties = median_filter(
            (errors / tensors["limit"].clamp(min=1e-6)).numpy(), _SMOOTHING_STEPS
        )
        min_similarity = float(tensors.get("min_similarity", 0))
        is_unrecognized = median_filter(similarities.numpy(), _SMOOTHING_STEPS) < min_similarity
        return _StepScores(logits, novelties, is_unrecognized & (novelties > 1))

    def _decode_step_ranges(
        self, logits: dict[Task, Tensor], switch_cost: float
    ) -> list[tuple[int, int]]:
        """Return each action's step range: a run of one verb, split where the noun changes.

        `switch_cost` is the cost of a switch of verb. A switch of noun costs twice as much.
        """
        primary_logits, *other_logits = (tensor.numpy() for tensor in logits.values())
        transitions = self._tensors["order"].numpy()
        labels = decode_viterbi(primary_logits, transitions, switch_cost)
        step_ranges = [
            (start, stop) for start, stop in find_runs(labels) if labels[start] < len(transitions)
        ]
        for scores in other_logits:
            uniform_transitions = np.zeros((scores.shape[1] - 1,) * 2, np.float32)
            step_ranges = [
                (start + run_start, start + run_stop)
                for start, stop in step_ranges
                for run_start, run_stop in find_runs(
                    decode_viterbi(scores[start:stop], uniform_transitions, 2 * switch_cost)
                )
            ]
        return step_ranges

    def _classify_ranges(
        self,
        reader: FeatureReader,
        video_id: str,
        step_reader: StepReader,
        step_ranges: list[tuple[int, int]],
        step_logits: Tensor,
    ) -> tuple[list[Span], dict[Head, NDArray[np.float32]]]:
        """Return the spans of `step_ranges`, and each head's log-probabilities (ranges, classes).

        The stack scores each range as one segment, and adds the mean of its `step_logits`.
        """
        if not step_ranges:
            return [], {}
        spans = [step_reader.to_span(*step_range) for step_range in step_ranges]
        segments = [Segment("", video_id, "", *span, None, None) for span in spans]
        mean_logits = torch.stack(
            [step_logits[start:stop, :-1].mean(dim=0) for start, stop in step_ranges]
        )
        batches = []
        for rows in (
            slice(start, start + _RUN_BATCH_SIZE)
            for start in range(0, len(step_ranges), _RUN_BATCH_SIZE)
        ):
            features = reader.read_branch_features(video_id, segments[rows], on_grid=True)
            batches.append(
                self._stack.predict_log_proba(
                    features, self._record, {self._primary_task: mean_logits[rows]}
                )
            )
        return spans, {
            head: np.concatenate([batch[head] for batch in batches]) for head in batches[0]
        }


def _merge_ranges(
    step_ranges: list[tuple[int, int]], scores: dict[Head, NDArray[np.float32]]
) -> list[tuple[int, int]]:
    """Merge the adjacent `step_ranges` that have the same top class in every head of `scores`."""
    top_classes = np.stack([values.argmax(axis=1) for values in scores.values()], axis=1).tolist()
    merged_ranges = step_ranges[:1]
    for index, (start, stop) in enumerate(step_ranges[1:], start=1):
        continues_action = (
            merged_ranges[-1][1] == start and top_classes[index] == top_classes[index - 1]
        )
        merged_ranges.append((merged_ranges.pop()[0] if continues_action else start, stop))
    return merged_ranges
