"""Grouped cross-validation folds."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.segments import UNKNOWN_LABEL, Segment
from epic_manifests.folds import make_folds

CLASSES = {"verb": tuple("abcd"), "noun": tuple("wxyz")}
ROWS = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 3), st.integers(0, 3)), min_size=4)


def make_segments(rows):
    """Return a segment for each (video, verb, noun) in `rows`, with two videos per participant."""
    return [
        Segment(str(index), f"v{video}", f"p{video // 2}", index, index + 1, verb, noun)
        for index, (video, verb, noun) in enumerate(rows)
    ]


@given(ROWS, st.sampled_from(["participant", "video"]), st.sampled_from([None, 2, 3]))
def test_each_segment_is_held_out_once_with_its_group(rows, grouping, fold_count):
    segments = make_segments(rows)
    group_field = "participant" if grouping == "participant" else "video_id"
    groups = {getattr(segment, group_field) for segment in segments}
    assume(len(groups) >= (fold_count or 2))
    folds = make_folds(CLASSES, segments, grouping, fold_count, {})
    assert len(folds) == (fold_count or min(len(groups), 10))
    assert sorted(np.concatenate([fold.val_indexes for fold in folds])) == list(
        range(len(segments))
    )
    for fold in folds:
        train = fold.dataset.get_split("train")
        val = fold.dataset.get_split("val")
        assert {getattr(segment, group_field) for segment in train} == groups - set(fold.held_out)
        assert {getattr(segment, group_field) for segment in val} == set(fold.held_out)
        assert len(train) + len(val) == len(segments)
        train_nouns = {CLASSES["noun"][segments[int(segment.id)].noun] for segment in train}
        assert fold.dataset.classes["noun"] == tuple(sorted(train_nouns))
        for segment in train + val:
            class_name = CLASSES["noun"][segments[int(segment.id)].noun]
            assert segment.noun == (
                sorted(train_nouns).index(class_name)
                if class_name in train_nouns
                else UNKNOWN_LABEL
            )


def test_groups_with_a_common_video_are_in_one_fold():
    segments = make_segments([(video, 0, 0) for video in (0, 2, 4, 6, 6)])
    content_ids = {"v0": "same", "v4": "same"}
    folds = make_folds(CLASSES, segments, "video", None, content_ids)
    assert [fold.held_out for fold in folds] == [["v0", "v4"], ["v2"], ["v6"]]
    segments[-1] = segments[-1]._replace(participant="p1")
    folds = make_folds(CLASSES, segments, "participant", None, content_ids)
    assert [fold.held_out for fold in folds] == [["p0", "p2"], ["p1", "p3"]]


def test_too_few_groups_error_suggests_option():
    segments = make_segments([(0, 0, 0), (1, 0, 0)])
    with pytest.raises(EpicError, match=r"1 participant .* --by video"):
        make_folds(CLASSES, segments, "participant", None, {})
    with pytest.raises(EpicError, match="Pass --folds 2"):
        make_folds(CLASSES, segments, "video", 3, {})
