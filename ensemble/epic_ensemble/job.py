"""Entry points that fuse the members' scores and evaluate them or write a submission."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from epic_common.config import TASKS, Config, Prior
from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import compute_digest, remove_temporary_files, write_text
from epic_common.runtime.cluster import acquire_lock
from epic_ensemble.action_fusion import Actions, get_product_weight
from epic_ensemble.combiner import Combiner
from epic_ensemble.ensemble import Ensemble, check_both_tasks, get_weights
from epic_ensemble.intervals import bootstrap_intervals
from epic_ensemble.members import Members, gather_scores
from epic_ensemble.metrics import RANK_COUNT, compute_outcomes, measure_predictions
from epic_ensemble.predictions import write_predictions
from epic_ensemble.result import Evaluation
from epic_ensemble.submission import (
    ACTION_COUNT,
    SplitResults,
    get_challenge_name,
    write_detections,
    write_submission,
)
from epic_ensemble.supervision import get_supervision_levels
from epic_ensemble.timelines import JOINT_TIMELINES_HINT, TimelineSource
from epic_manifests.leaks import check_data_leakage
from epic_manifests.manifest import load_manifest
from epic_manifests.subsets import load_subsets


def evaluate(
    config: Config,
    split: str = "val",
    prior: Prior | None = None,
    scores: Sequence[Path] = (),
    runs: Mapping[str, float] = {},
) -> Evaluation:
    """Fuse the members' scores for one split, and write its predictions and metrics.

    The files are `{split}_predictions.csv` and `{split}_metrics.json`, in `ensemble/` under
    `data.work`.

    Args:
        config: The project's config, from `load_config`.
        split: The name of the split to evaluate.
        prior: The prior that re-weights actions: "frequency", "conditional", "fitted" or None.
        scores: The score files (.npz, .pt or .pkl) to use as members.
        runs: The finished runs to use as members, as a mapping from name to weight. If both
            `scores` and `runs` are empty, the config's members are used.

    Returns:
        The predictions and metrics. The metrics are empty if `split` has no labels.

    Raises:
        EpicError: If a member is missing, invalid or stale, or if a member or the prior was trained
            on video that overlaps `split`.
    """
    return write_evaluation(config, Ensemble(config, scores, runs), split, prior)


def write_evaluation(
    config: Config, ensemble: Ensemble, split: str, prior: Prior | None
) -> Evaluation:
    """Evaluate `ensemble` on `split`, and write the predictions CSV and the metrics JSON."""
    result = measure_ensemble(config, ensemble, split, prior)
    dataset = ensemble.dataset
    metrics_path = result.predictions.with_name(f"{split}_metrics.json")
    with acquire_lock(config.data.work, f"ensemble-{split}", wait=True):
        for path in (result.predictions, metrics_path):
            remove_temporary_files(path)
        # Delete first, so that a killed process cannot leave old metrics with new predictions.
        metrics_path.unlink(missing_ok=True)
        write_predictions(
            result.predictions, dataset.get_split(split), dataset.classes, result.final
        )
        write_text(metrics_path, json.dumps(result.as_dict(), indent=2) + "\n")
    return result


def measure_ensemble(
    config: Config, ensemble: Ensemble, split: str, prior: Prior | None
) -> Evaluation:
    """Evaluate `ensemble` on `split`, with and without `prior`, and write no result files."""
    segments = ensemble.dataset.get_split(split)
    prior = ensemble.resolve_prior(prior)
    ensemble.check_split_coverage([split], prior)
    members = ensemble.load_members(split)
    scores, actions = gather_scores(members, segments)
    weights = get_weights(members)
    final_predictions = unweighted_predictions = Combiner(weights).combine_scores(
        scores, RANK_COUNT, actions
    )
    if prior:
        if split in ensemble.training_splits:
            raise EpicError(
                f"The prior is estimated from {split!r}, so it cannot be evaluated on that split."
            )
        combiner = ensemble.create_combiner(weights, prior)
        if prior == "fitted" and split == "val":
            final_predictions = ensemble.predict_cross_validated(RANK_COUNT)
        else:
            fit_segments = ensemble.dataset.get_split("val") if prior == "fitted" else []
            check_data_leakage(
                segments, (segment.key for segment in fit_segments), (), "The fitted prior"
            )
            final_predictions = combiner.combine_scores(scores, RANK_COUNT, actions)
    subsets = load_subsets(config.data, split)
    is_anticipation = ensemble.anticipation is not None
    outcomes = compute_outcomes(
        final_predictions, unweighted_predictions if prior else None, segments
    )
    return Evaluation(
        split,
        len(segments),
        _get_weights_by_name(members, actions),
        prior,
        measure_predictions(unweighted_predictions, segments, subsets, is_anticipation),
        measure_predictions(final_predictions, segments, subsets, is_anticipation)
        if prior
        else None,
        config.data.work / "ensemble" / f"{split}_predictions.csv",
        bootstrap_intervals(outcomes, segments) if outcomes else None,
        ensemble.fitted_parameters if prior == "fitted" else None,
        unweighted=unweighted_predictions,
        final=final_predictions,
        anticipation=ensemble.anticipation,
        timeline=TimelineSource(config, ensemble, split, members).evaluate_timelines(segments),
    )


def _get_weights_by_name(members: Members, actions: Actions) -> dict[str, dict[str, float]]:
    """Return the member weights by task and name, and under "action" if any have `actions`."""
    weights: dict[str, dict[str, float]] = {
        task: {member.name: member.weight for member in group} for task, group in members.items()
    }
    if action_weights := {
        member.name: member.weight for member in members.get("verb", []) if member.actions
    }:
        weight = get_product_weight(get_weights(members), actions)
        weights["action"] = action_weights | ({"the others' verb × noun": weight} if weight else {})
    return weights


def submit(
    config: Config,
    path: Path,
    prior: Prior | None = None,
    scores: Sequence[Path] = (),
    runs: Mapping[str, float] = {},
) -> int:
    """Write the zip for the recognition or anticipation challenge, covering all test splits.

    Args:
        config: The project's config, from `load_config`, with `data.dataset` "ek55" or "ek100".
        path: The output path, which must end in .zip.
        prior: The prior that re-weights actions: "frequency", "conditional", "fitted" or None.
        scores: The score files (.npz, .pt or .pkl) to use as members.
        runs: The finished runs to use as members, as a mapping from name to weight. If both
            `scores` and `runs` are empty, the config's members are used.

    Returns:
        The number of segments in the submission.

    Raises:
        EpicError: If `data.dataset` or `path` is invalid, a verb or noun member is missing or
            stale, or the class counts, segment counts or anticipation violate the rules.
    """
    return create_submission(config, path, prior, scores, runs)[0]


def create_submission(
    config: Config,
    path: Path,
    prior: Prior | None,
    scores: Sequence[Path],
    runs: Mapping[str, float],
) -> tuple[int, Prior | None]:
    """Write the submission to `path`, and return its segment count and the prior it applied."""
    if config.data.dataset is None:
        raise EpicError('A submission requires data.dataset = "ek55" or "ek100".')
    _check_zip_suffix(path)
    ensemble = Ensemble(config, scores, runs)
    manifest = load_manifest(config.data.dataset)
    prior = ensemble.resolve_prior(prior)
    challenge = get_challenge_name(ensemble.anticipation)
    ensemble.check_split_coverage(list(manifest.submission.files), prior)
    results = {}
    for split in manifest.submission.files:
        members = ensemble.load_members(split)
        check_both_tasks(members, "A submission")
        combiner = ensemble.create_combiner(get_weights(members), prior)
        segments = ensemble.dataset.get_split(split)
        member_scores, actions = gather_scores(members, segments)
        predictions = combiner.combine_scores(member_scores, ACTION_COUNT, actions)
        assert predictions.actions is not None
        ids = [segment.id for segment in segments]
        results[split] = SplitResults(
            ids, predictions.fused["verb"], predictions.fused["noun"], predictions.actions
        )
    with _lock_submission(config, path):
        write_submission(
            path, manifest, results, get_supervision_levels(config, ensemble), challenge
        )
    return sum(len(split_results.ids) for split_results in results.values()), prior


def submit_detections(config: Config, path: Path, runs: Mapping[str, float] = {}) -> int:
    """Write the zip for EK-100's action detection challenge.

    It contains the timelines that `epic predict` produces for the test videos.

    Args:
        config: The project's config, from `load_config`, with `data.dataset` "ek100".
        path: The output path, which must end in .zip.
        runs: The finished runs to use as members, as a mapping from name to weight. If it is
            empty, the config's members are used.

    Returns:
        The number of detected actions in the submission.

    Raises:
        EpicError: If `data.dataset` or `path` is invalid, no member has a timeline model, verbs or
            nouns have no member, or the timeline of a test video is missing or stale.
    """
    if config.data.dataset != "ek100":
        raise EpicError('The detection challenge requires data.dataset = "ek100".')
    _check_zip_suffix(path)
    ensemble = Ensemble(config, runs=runs)
    manifest = load_manifest(config.data.dataset)
    (split,) = manifest.submission.files
    source = TimelineSource(config, ensemble, split)
    if not (source.timeline_member and tuple(source.classes) == TASKS):
        raise EpicError(
            "Detection requires a run with a timeline model for verbs and nouns, such as the one "
            "that `epic init --preset own-data` configures."
        )
    if (timelines := source.read_timelines()) is None:
        raise EpicError(f"The timelines of {split!r} are missing or stale. {JOINT_TIMELINES_HINT}")
    segments = ensemble.dataset.get_split(split)
    missing_ids = sorted({segment.video_id for segment in segments} - timelines.keys())
    if missing_ids or len(segments) != manifest.submission.counts[split]:
        raise EpicError(
            f"A submission requires the timeline of every video of {split!r}"
            f"{f' (missing: {format_truncated_list(missing_ids)})' if missing_ids else ''}. "
            "Use the complete official annotation files."
        )
    with _lock_submission(config, path):
        levels = get_supervision_levels(config, ensemble)
        write_detections(path, manifest, timelines, ensemble.classes, levels)
    return sum(len(timeline.actions) for timeline in timelines.values())


def _check_zip_suffix(path: Path) -> None:
    if path.suffix.lower() != ".zip":
        raise EpicError(f"{path}: the --submission path must end in .zip.")


@contextmanager
def _lock_submission(config: Config, path: Path) -> Iterator[None]:
    """Hold the write lock for `path`, and delete the temporary files of interrupted writes."""
    with acquire_lock(
        config.data.work, f"submission-{compute_digest(str(path.absolute()))}", wait=True
    ):
        remove_temporary_files(path)
        yield
