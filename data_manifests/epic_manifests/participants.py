"""Assignment of a participant to each label, with one spelling per participant."""

import functools
import re
from collections import Counter, defaultdict

from epic_common.errors import format_truncated_list
from epic_common.video.ids import to_video_id
from epic_manifests.annotations import Splits, flatten_splits
from epic_manifests.vocabulary import normalize_label


@functools.lru_cache(4096)
def normalize_name(participant: str) -> tuple[str, ...]:
    """Return a key that is equal for all spellings of `participant`, such as P01, p-01 and P1."""
    tokens = re.findall(r"\d+|[^\d\s_.-]+", normalize_label(participant))
    return tuple(token.lstrip("0") or "0" for token in tokens)


@functools.lru_cache(4096)
def infer_participant(video_id: str) -> str:
    """Return the file name of `video_id` up to its first underscore, or its first directory."""
    components = to_video_id(video_id).split("/")
    return components[-1].partition("_")[0] if "_" in components[-1] else components[0]


def assign_participants(splits: Splits, notes: list[str]) -> Splits:
    """Return `splits` with a participant on every label, in its most frequent spelling.

    A label without a participant takes one from other labels of its video, or else from the video
    id.
    """
    rows = list(flatten_splits(splits))
    names_by_video = defaultdict(set)
    for row in rows:
        if row.participant:
            names_by_video[row.video_id].add(row.participant)
    videos_without_participant = {row.video_id for row in rows if not row.participant}
    default_participants = {
        video_id: min(names_by_video.get(video_id) or [infer_participant(video_id)])
        for video_id in videos_without_participant
    }
    participant_counts = Counter(
        row.participant or default_participants[row.video_id] for row in rows
    )
    spellings = defaultdict(list)
    for name in sorted(participant_counts, key=lambda name: (-participant_counts[name], name)):
        spellings[normalize_name(name)].append(name)
    if variants := [" = ".join(names) for names in spellings.values() if len(names) > 1]:
        notes.append(
            f"These spellings are read as one participant: {format_truncated_list(variants)}."
        )
    known_keys = {normalize_name(name) for names in names_by_video.values() for name in names}
    unknown_videos = sorted(
        video_id
        for video_id in videos_without_participant
        if normalize_name(default_participants[video_id]) not in known_keys
    )
    if known_keys and unknown_videos:
        notes.append(
            f"The labels of {format_truncated_list(unknown_videos)} have no participant_id, unlike "
            "other labels. Each such video is assigned a new participant. Set participant_id for "
            "videos of existing participants."
        )
    assigned_splits: Splits = {split: [] for split in splits}
    for split, split_rows in splits.items():
        for row in split_rows:
            name = spellings[normalize_name(row.participant or default_participants[row.video_id])][
                0
            ]
            assigned_splits[split].append(
                row if name == row.participant else row._replace(participant=name)
            )
    return assigned_splits
