"""Label provenance: files, raters, participants and stated ranges."""

import gzip
import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.segments import Segment
from epic_common.spans import intersect_spans, invert_spans, merge_spans
from epic_common.video.sources import VideoSources
from epic_manifests.dataset import Dataset
from epic_manifests.holdout import choose_validation
from epic_manifests.isolation import isolate_splits
from epic_manifests.overlaps import describe_timeline_limits
from helpers.exports import (
    create_region,
    format_boris_project,
    format_cvat_task,
    format_cvat_track,
    format_cvat_xml,
    format_eaf,
    format_label_studio_json,
)
from helpers.labels import TIME_HEADER, list_rows, load_labels, write_file
from helpers.videos import steady, texture, write_video

FIRST_RATER_LABELS = [(1, 3, "dig"), (4, 6, "climb"), (7, 9, "dig")]
SECOND_RATER_LABELS = [(1.1, 3.1, "dig"), (3.9, 6, "climb"), (7, 8.8, "climb")]
SPANS = st.lists(
    st.tuples(st.integers(0, 30), st.integers(1, 6)).map(lambda pair: (pair[0], sum(pair)))
)


def load_files(directory, files, **settings):
    """Write `files`, by name, to a label directory, and load it as the `train` split."""
    for name, content in files.items():
        write_file(directory, f"labels/{name}", content)
    return load_labels(directory, splits={"train": "labels"}, **settings)


def format_table(labels, extra_headings=""):
    return f"{TIME_HEADER},action{extra_headings}\n" + "".join(
        f"v,{','.join(map(str, row))}\n" for row in labels
    )


def to_milliseconds(labels):
    return [(round(1000 * start), round(1000 * stop), text) for start, stop, text in labels]


def write_static_video(path, duration_seconds=10, seed=0):
    image = texture(16, 16, seed)
    write_video(path, steady(25, duration_seconds), lambda _: image)


@given(SPANS, SPANS)
def test_span_operations_match_set_operations(spans_a, spans_b):
    def to_set(spans):
        return {time for span in spans for time in range(*span)}

    merged_spans = merge_spans(spans_a)
    assert to_set(merged_spans) == to_set(spans_a)
    assert to_set(invert_spans(spans_a, (3, 20))) == set(range(3, 20)) - to_set(spans_a)
    for span in spans_b:
        assert to_set(intersect_spans(span, merged_spans)) == to_set([span]) & to_set(spans_a)


@pytest.mark.parametrize(
    "files",
    [
        {
            "a.csv": format_table(
                [(*row, "Ann") for row in FIRST_RATER_LABELS]
                + [(*row, "Bo") for row in SECOND_RATER_LABELS],
                ",coder",
            )
        },
        {
            "a.csv": format_table(
                [(*row, "Ann") for row in FIRST_RATER_LABELS]
                + [(*row, "Bo") for row in SECOND_RATER_LABELS],
                ",bewertet von",
            )
        },
        {
            "ann/a.csv": format_table(FIRST_RATER_LABELS),
            "bo/a.csv": format_table(SECOND_RATER_LABELS),
        },
        {
            "scores_Ann.csv": format_table(FIRST_RATER_LABELS),
            "scores_Bo.csv": format_table(SECOND_RATER_LABELS),
        },
        {
            "a.eaf": format_eaf(
                {
                    "action@Ann": to_milliseconds(FIRST_RATER_LABELS),
                    "action@Bo": to_milliseconds(SECOND_RATER_LABELS),
                }
            )
        },
    ],
)
def test_conflicting_raters_require_rater_setting(tmp_path, files):
    with pytest.raises(EpicError, match="label the same events") as error:
        load_files(tmp_path, files)
    suggested_rater = re.search(r'data\.rater = "(.*?)"', str(error.value))[1]
    for rater, expected in {suggested_rater: FIRST_RATER_LABELS, "bo": SECOND_RATER_LABELS}.items():
        assert [row[1:] for row in list_rows(load_files(tmp_path, files, rater=rater))] == expected
    assert len(list_rows(load_files(tmp_path, files, rater=["ann", "bo"]))) == 6
    with pytest.raises(EpicError, match="label the same events"):
        load_files(tmp_path, files, rater="labels")  # Both sources are in this directory.


def test_raters_with_disjoint_labels_are_pooled(tmp_path):
    text = format_table([(1, 2, "dig", "Ann"), (3, 4, "dig", "Bo")], ",rater")
    assert len(list_rows(load_labels(tmp_path, text))) == 2


def test_label_studio_rater_is_selected_by_id(tmp_path):
    annotations = [
        {"result": [create_region("action", 1, 24 * rater, "dig")], "completed_by": rater}
        for rater in (1, 2)
    ]
    files = {"a.json": format_label_studio_json(*annotations)}
    with pytest.raises(EpicError, match=r"data\.rater.*'1', '2'"):
        load_files(tmp_path, files, frame_rate=24)
    assert list_rows(load_files(tmp_path, files, frame_rate=24, rater=2)) == [
        ("day 1", 0, 2, "dig")
    ]


@pytest.mark.parametrize("directory_name", ["labels", "left and right"])
def test_per_hand_files_are_merged_and_deduplicated(tmp_path, caplog, directory_name):
    (directory := tmp_path / directory_name).mkdir()
    right_labels = [*FIRST_RATER_LABELS[:2], (7, 9, "climb")]
    dataset = load_files(
        directory,
        {"left.csv": format_table(FIRST_RATER_LABELS), "right.csv": format_table(right_labels)},
    )
    assert [row[1:] for row in list_rows(dataset)] == [*FIRST_RATER_LABELS, right_labels[2]]
    assert len({segment.id for segment in dataset.get_split("train")}) == 4
    assert "2 labels dropped as duplicates (same video, times and class)" in caplog.text
    assert re.search("1 label with the same times as another label.*right.csv line 4", caplog.text)


def test_timeline_limits_count_overlapping_repeated_and_short_labels():
    spans = [(0, 4, 0), (1, 2, 1), (4, 5, 0), (5, 6, 1), (8, 8.1, 1)]
    segments = [Segment("", "v", "", *fields, None) for fields in spans]
    (message,) = describe_timeline_limits(segments, 0.25)
    assert re.search(
        r"5 labels, 2 \(40%\) overlap.* 1 \(20%\) repeat.* 1 \(20%\) are short", message
    )
    assert not describe_timeline_limits(segments[2:])


def test_participant_spellings_are_normalized_across_files(tmp_path):
    participants = {"a": "P01", "b": "p01", "c": "P-1", "d": "P11", "e": "P01"}
    text = f"{TIME_HEADER},verb,subject" + "".join(
        f"\n{video},0,1,x,{name}" for video, name in participants.items()
    )
    files = {"named.csv": text, "unnamed.csv": f"{TIME_HEADER},verb\na,2,3,x\np1_f,0,1,x"}
    dataset = load_files(tmp_path, files, val_participants=["p1"])
    assert [segment.video_id for segment in dataset.get_split("train")] == ["d"]
    assert {segment.participant for segment in dataset.get_split("val")} == {"P01"}


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(0, 1)), min_size=1))
def test_validation_holds_out_entire_videos(samples):
    segments = [
        Segment("", f"v{video}", f"p{participant}", 0, 1, verb, None)
        for participant, video, verb in samples
    ]
    holdout_unit, names = choose_validation(segments)
    assignments = {
        (
            segment.video_id,
            (segment.participant if holdout_unit == "participants" else segment.video_id) in names,
        )
        for segment in segments
    }
    assert len(assignments) == len({segment.video_id for segment in segments})


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 4), st.booleans()), max_size=8))
def test_training_and_held_out_visible_spans_are_disjoint(samples):
    splits = {"train": [], "val": []}
    time = 0
    for gap, duration, is_training in samples:
        start = time + gap
        time = time + gap + duration
        splits["train" if is_training else "val"].append(Segment("", "v", "", start, time, 0, 0))
    isolated_splits = isolate_splits(Dataset(None, {}, splits), ["train"]).splits
    visible_spans = {
        name: merge_spans(segment.visible_span for segment in segments)
        for name, segments in isolated_splits.items()
    }
    assert not any(intersect_spans(span, visible_spans["val"]) for span in visible_spans["train"])
    assert all(
        segment.visible_span[0] <= segment.start and segment.stop <= segment.visible_span[1]
        for segments in isolated_splits.values()
        for segment in segments
    )


@pytest.mark.parametrize(
    ("file_name", "content", "expected_coverage"),
    [
        (
            "a.boris",
            format_boris_project(
                [(time, "", "dig", "") for time in (3, 5)],
                **{"time offset": 1, "observation time interval": [1, 6]},
            ),
            [(1, 6)],
        ),
        (
            "a.boris",
            format_boris_project(
                [(time, "", "dig", "") for time in (0, 4, 0.5, 0.75)],
                **{"observation time interval": [2, 0]},
            ),
            [(2, math.inf)],
        ),
        (
            "a.xml",
            format_cvat_xml(
                format_cvat_track("dig", [(50, {}), (100, None)]),
                format_cvat_task(start_frame=25, stop_frame=149),
            ),
            [(1, 6)],
        ),
        (
            "a.xml",
            format_cvat_xml(
                format_cvat_track("dig", [(50, {}), (100, None)]), format_cvat_task(stop_frame=249)
            ),
            None,
        ),
        (
            "a.eaf",
            format_eaf(
                {"action": [(500, 2500, "dig")]}, ['MEDIA_URL="day 1.mp4" TIME_ORIGIN="1500"']
            ),
            [(1.5, math.inf)],
        ),
    ],
)
def test_stated_range_sets_coverage_and_clips_labels(
    tmp_path, file_name, content, expected_coverage
):
    write_static_video(tmp_path / "videos/day 1.mp4")
    dataset = load_files(tmp_path, {file_name: content})
    assert (list_rows(dataset), dataset.coverage.get("day 1")) == (
        [("day 1", 2, 4, "dig")],
        expected_coverage,
    )


def test_scalar_frame_rate_overrides_only_one_format(tmp_path):
    write_static_video(tmp_path / "videos/day 1.mp4")
    files = {
        "a.json": format_label_studio_json({"result": [create_region("action", 1, 24, "dig")]}),
        "b.xml": format_cvat_xml(format_cvat_track("climb", [(50, {}), (100, None)])),
    }
    assert [row[1:3] for row in list_rows(load_files(tmp_path, files, frame_rate=24))] == [
        (0, 1),
        (2, 4),
    ]
    files["c.csv"] = "video,start_frame,stop_frame,label\nday 1,125,150,dig"
    with pytest.raises(EpicError, match="label-studio = 24, table = 24"):
        load_files(tmp_path, files, frame_rate=24)
    assert list_rows(load_files(tmp_path, files, frame_rate={"label-studio": 24}))[2][1:3] == (5, 6)
    assert list_rows(load_files(tmp_path, files, frame_rate=25))[2][1:3] == (5, 6)


def test_label_studio_clamps_negative_frames_and_ignores_boxes(tmp_path):
    box = {"from_name": "action", "value": {"sequence": [{"frame": 3}], "timelinelabels": ["dig"]}}
    result = [create_region("action", -2, 24, "dig"), create_region("action", 0, 48, "climb"), box]
    dataset = load_files(
        tmp_path, {"a.json": format_label_studio_json({"result": result})}, frame_rate=24
    )
    assert [row[1:] for row in list_rows(dataset)] == [(0, 1, "dig"), (0, 2, "climb")]


def test_elan_annotation_ids_are_optional(tmp_path):
    text = re.sub(
        r'ANNOTATION_ID="\w+"', "", format_eaf({"action": to_milliseconds(FIRST_RATER_LABELS)})
    )
    assert [
        row[1:] for row in list_rows(load_files(tmp_path, {"a.eaf": text}))
    ] == FIRST_RATER_LABELS


@pytest.mark.parametrize("suffix", [".mp4", ".MKV"])
def test_media_extension_selects_among_videos_with_same_stem(tmp_path, suffix):
    for seed, name in enumerate(["v.mp4", "v.MKV"]):
        write_static_video(tmp_path / "videos" / name, 1, seed)
    files = {
        "a.csv": f"video,start,stop,action\nv{suffix},0,0.5,dig",
        "a.eaf": format_eaf({"action": [(500, 900, "dig")]}, [f'MEDIA_URL="file:///D:/v{suffix}"']),
    }
    (video_id,) = load_files(tmp_path, files).group_by_video()
    assert VideoSources(tmp_path / "videos").find_path(video_id).name == f"v{suffix}"


@pytest.mark.parametrize("file_name", ["b.boris.gz", "b.xls", "b.ods", "b.mat", "b.h5"])
def test_unsupported_label_file_is_reported(tmp_path, file_name, caplog):
    files = {
        "a.csv": format_table(FIRST_RATER_LABELS),
        file_name: gzip.compress(json.dumps({}).encode()),
    }
    try:
        load_files(tmp_path, files)
        message = caplog.text
    except EpicError as error:
        message = str(error)
    assert file_name in message


@pytest.mark.parametrize(
    ("action_texts", "expects_verb_and_noun"),
    [
        (["Two Handed Placement", "Operator Tool Change", "Cobot Tool Change"], False),
        (["nest building", "social grooming"], False),
        (["cut onion", "Opening door"], True),
        (["nimm Tasse", "nimm Glas", "spüle Tasse", "spüle Glas"], True),
    ],
)
def test_action_is_split_only_if_verb_is_detected(
    tmp_path, caplog, action_texts, expects_verb_and_noun
):
    text = format_table((index, index + 1, name) for index, name in enumerate(action_texts))
    assert bool(load_labels(tmp_path, text).classes["noun"]) == expects_verb_and_noun
    assert ("data.actions" in caplog.text) != expects_verb_and_noun
