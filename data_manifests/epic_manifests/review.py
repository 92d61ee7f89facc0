"""Exclusion of unreviewed predictions from all metrics."""

from epic_common.config import DataConfig
from epic_common.errors import (
    check_known_names,
    format_count,
    format_truncated_list,
)
from epic_common.video.ids import to_video_id
from epic_manifests.annotations import Annotation, Splits, flatten_splits


def apply_acceptance(config: DataConfig, splits: Splits) -> Splits:
    """Mark the labels of `data.accepted_videos` as reviewed."""
    if not config.accepted_videos:
        return splits
    accepted_ids = set(map(to_video_id, config.accepted_videos))
    known_ids = {to_video_id(row.video_id) for row in flatten_splits(splits)}
    check_known_names("data.accepted_videos", accepted_ids, known_ids, "no split has")
    return {
        split: [
            row._replace(is_unreviewed=False) if to_video_id(row.video_id) in accepted_ids else row
            for row in rows
        ]
        for split, rows in splits.items()
    }


def drop_superseded(splits: Splits, notes: list[str]) -> Splits:
    """Remove the unreviewed predictions of videos that also have reviewed labels."""
    labelled_videos = {
        row.video_id for row in flatten_splits(splits) if row.labels and not row.is_unreviewed
    }
    dropped_rows = [
        row
        for row in flatten_splits(splits)
        if row.is_unreviewed and row.video_id in labelled_videos
    ]
    if not dropped_rows:
        return splits
    notes.append(
        f"{_describe_predictions(dropped_rows)}: skipped, because these videos have other labels."
    )
    return {
        split: [row for row in rows if not (row.is_unreviewed and row.video_id in labelled_videos)]
        for split, rows in splits.items()
    }


def drop_unreviewed(splits: Splits, is_pooled: bool, notes: list[str]) -> Splits:
    """Remove the unreviewed predictions from `val`, or from all splits if `is_pooled`.

    A warning in `notes` gives the count in each split. Cross-validation pools the splits. The model
    that made the predictions was trained on every fold, so even training on them would leak
    held-out labels.
    """
    filtered_splits = {}
    for split, rows in splits.items():
        is_dropped = is_pooled or split == "val"
        filtered_splits[split] = [row for row in rows if not (is_dropped and row.is_unreviewed)]
        if unreviewed_rows := [row for row in rows if row.is_unreviewed]:
            effect = "skipped" if is_dropped else "usable for training, but excluded from metrics"
            notes.append(
                f"{split} has {_describe_predictions(unreviewed_rows)}: {effect}. Correct their "
                "files or, if a file is already correct, list its video in "
                "data.accepted_videos."
            )
    return filtered_splits


def _describe_predictions(rows: list[Annotation]) -> str:
    video_ids = sorted({row.video_id for row in rows})
    prediction_count_text = format_count(len(rows), "unedited prediction")
    return (
        f"{prediction_count_text} in {format_count(len(video_ids), 'video')} "
        f"({format_truncated_list(video_ids)})"
    )
